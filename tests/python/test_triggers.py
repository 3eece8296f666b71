"""Saves that only some ranks know to be due: signals and the clock."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist
from counting import Counting
from ranks import KILLED, die, rank, run_alone, run_ranks
from stillframe import CheckpointError
from training import barrier


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_to_one_rank_stops_all_at_one_saved_step(folder, name):
    def run():
        heard = []
        if name == "SIGUSR1":
            signal.signal(signal.SIGUSR1, lambda *_: heard.append("earlier handler"))
        before = signal.getsignal(signal.Signals[name])
        job = Counting(folder, save={"on_signals": [name]})
        with job.checkpoints as checkpoints:
            for step in range(1, 10**6):
                barrier()
                if (step, rank()) == (5, 1):
                    os.kill(os.getpid(), signal.Signals[name])
                job.train(step)
                checkpoints.maybe_save(step)
                if checkpoints.should_stop:
                    break
            assert checkpoints.steps() == [step]
            assert job.restore() == step
        assert signal.getsignal(signal.Signals[name]) is before
        assert heard == (["earlier handler"] if (name, rank()) == ("SIGUSR1", 1) else [])
        return step

    assert run_ranks(3, run) in ([5] * 3, [6] * 3)


def test_every_minutes_saves_at_the_same_steps_on_ranks_that_never_wait_for_each_other(folder):
    def run():
        job = Counting(folder, save={"every_minutes": 0.002})
        saved, step = [], 0
        with job.checkpoints as checkpoints:
            while len(saved) < 3:
                job.train(step := step + 1)
                time.sleep(0.002 * (1 + rank()))
                saved += [step] if checkpoints.maybe_save(step) else []
        assert checkpoints.steps() == saved
        return saved

    first, second = run_ranks(2, run)
    assert first == second


def test_an_ordinary_step_does_not_wait_for_other_ranks(folder):
    def run():
        job = Counting(folder, save={"every_minutes": 60, "on_signals": ["SIGTERM"]})
        with job.checkpoints as checkpoints:
            for turn in range(2):
                if turn == rank():
                    assert not any(checkpoints.maybe_save(step) for step in range(1000))
                barrier()

    run_ranks(2, run)


def test_a_signal_after_a_peers_death_raises_at_the_next_call(folder):
    def run():
        job = Counting(folder, save={"on_signals": ["SIGTERM"]})
        barrier()
        if rank() == 1:
            die()
        with pytest.raises(RuntimeError):
            dist.barrier()
        os.kill(os.getpid(), signal.SIGTERM)
        with pytest.raises(CheckpointError, match="rank 1 has died"), job.checkpoints:
            job.checkpoints.maybe_save(1)

    run_ranks(2, run)


def test_sigterm_still_ends_a_trainer_that_is_stuck_waiting_for_a_dead_peer(folder):
    def run():
        job = Counting(folder, save={"on_signals": ["SIGTERM"]})
        barrier()
        os.kill(os.getpid(), signal.SIGKILL if rank() == 1 else signal.SIGTERM)
        with job.checkpoints:
            time.sleep(100)

    assert run_ranks(2, run, timeout=40) == [KILLED] * 2


def test_ctrl_c_ends_a_wait_and_the_save_goes_on(folder):
    def run():
        job = Counting(folder)
        with job.checkpoints:
            if rank() == 0:
                handle = job.save(1)
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                with pytest.raises(KeyboardInterrupt):
                    handle.wait()
            barrier()
            (handle if rank() == 0 else job.save(1)).wait()

    run_ranks(2, run)
    assert run_alone(lambda: Counting(folder).restore()) == 1
