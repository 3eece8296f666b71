"""A captured snapshot outlives its trainers."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from counting import Counting
from ranks import KILLED, die, keepers, rank, run_alone, run_ranks, wait_until
from stillframe import CheckpointError
from training import barrier

BIG = 20_000_000
EVERY_STEP = {"snapshot": {"every_steps": 1}}


def restart(folder, size=3000, **config):
    job = Counting(folder, size, **config)
    with job.checkpoints as checkpoints:
        return job.restore(), checkpoints.last_restore and checkpoints.last_restore.origin


def save_and_die(folder, step=5, size=BIG, **config):
    job = Counting(folder, size, **config)
    job.save(step).wait_captured()
    job.train(step + 1)
    barrier()
    die()


def test_a_captured_save_is_committed_with_no_trainer_alive(folder):
    assert run_ranks(2, lambda: save_and_die(folder, memory={"linger_seconds": 0.5})) == [KILLED] * 2
    wait_until(lambda: not keepers(folder))
    assert run_ranks(2, restart, folder, BIG) == [(5, "storage")] * 2


def test_a_save_is_committed_if_rank_0_dies_with_the_store_and_rank_1_lives_on(folder):
    def run():
        job = Counting(folder, BIG)
        handle = job.save(5)
        barrier()
        if rank() == 0:
            die()
        with contextlib.suppress(CheckpointError):
            handle.wait()
        wait_until((folder / "step-5").exists)

    run_ranks(2, run)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_restart_reads_the_keepers_memory_even_while_it_writes(folder, ranks):
    run_ranks(2, save_and_die, folder)
    assert run_ranks(ranks, restart, folder, BIG) == [(5, "memory")] * ranks
    assert keepers(folder) == []


def test_a_save_that_one_rank_did_not_capture_is_never_committed(folder):
    def run():
        job = Counting(folder)
        job.save(1).wait()
        if rank() == 0:
            job.save(2).wait_captured()
        barrier()
        die()

    run_ranks(2, run)
    assert [step for step, _ in run_ranks(2, restart, folder)] == [1, 1]
    assert list((folder / ".stillframe" / "pending").iterdir()) == []


def test_a_deleted_run_does_not_come_back_from_memory(folder):
    run_ranks(2, lambda: save_and_die(folder, size=3000))
    wait_until((folder / "step-5").exists)
    time.sleep(0.1)
    shutil.rmtree(folder)
    assert run_ranks(2, restart, folder) == [(0, None)] * 2
    wait_until(lambda: not keepers(folder))


@pytest.mark.parametrize("lead", [0, 1, 2])
def test_snapshots_are_written_only_at_a_death_and_at_the_newest_common_step(folder, lead):
    def run():
        job = Counting(folder, **EVERY_STEP)
        for step in range(1, 8 + lead * rank()):
            job.train(step)
            job.checkpoints.maybe_save(step).wait_captured()
        assert job.checkpoints.steps() == []
        barrier()
        die()

    run_ranks(2, run)
    assert run_ranks(2, restart, folder) == [(7, "memory")] * 2
    assert [path.name for path in folder.glob("step-*")] == ["step-7"]


def test_a_clean_close_writes_no_snapshot_and_an_exception_does(folder):
    def run(error):
        job = Counting(folder, **EVERY_STEP)
        with job.checkpoints as checkpoints:
            job.train(1)
            checkpoints.maybe_save(1).wait()
            if error:
                raise error

    def fail():
        with pytest.raises(ZeroDivisionError):
            run(ZeroDivisionError())

    run_ranks(2, run, None)
    assert not list(folder.glob("step-*"))
    run_ranks(2, fail)
    wait_until((folder / "step-1").exists)


def test_a_handle_does_not_claim_a_commit_that_it_never_saw(folder):
    def run():
        job = Counting(folder)
        if rank() == 0:
            with contextlib.suppress(ZeroDivisionError), job.checkpoints:
                handle = job.save(1)
                raise ZeroDivisionError
            handle.wait_captured()
            with pytest.raises(CheckpointError, match="ended before the save of step 1 did"):
                handle.wait()
        barrier()

    run_ranks(2, run)


def test_a_crash_loop_does_not_evict_good_checkpoints(folder):
    def run(saves):
        job = Counting(folder, keep={"last": 2}, **EVERY_STEP)
        step = job.restore()
        for _ in range(saves):
            job.save(step := step + 1).wait()
        job.train(step + 1)
        job.checkpoints.maybe_save(step + 1).wait()
        die()

    for saves in (2, 0, 0, 0):
        run_alone(run, saves)
    assert run_alone(restart, folder)[0] == 6
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-1", "step-2", "step-5", "step-6"]


def test_a_keeper_that_is_told_to_terminate_finishes_its_writes(folder):
    def run():
        job = Counting(folder, BIG)
        with job.checkpoints:
            handle = job.save(1)
            barrier()
            (first,) = keepers(folder)
            os.kill(first, signal.SIGTERM)
            handle.wait()
            wait_until(lambda: first not in keepers(folder))
            job.save(2).wait()
            assert job.checkpoints.steps() == [1, 2]

    run_ranks(2, run)


def test_a_killed_keeper_fails_its_save_and_is_replaced(folder):
    def run():
        job = Counting(folder)
        with job.checkpoints:
            job.save(1).wait()
            barrier()
            (keeper,) = keepers(folder)
            os.kill(keeper, signal.SIGSTOP)
            barrier()
            handle = job.save(2)
            barrier()
            if rank() == 0:
                os.kill(keeper, signal.SIGKILL)
            with pytest.raises(
                CheckpointError, match=r"step 2 was not saved: .*keeper process died.* Step 1 is intact"
            ):
                handle.wait()
            job.save(3).wait()
            assert (job.checkpoints.steps(), job.restore()) == ([1, 3], 3)

    run_ranks(2, run)


def test_no_process_or_shared_memory_is_left_after_lingering(folder):
    def shared():
        found = set()
        for link in Path("/proc").glob("[0-9]*/fd/*"):
            with contextlib.suppress(OSError):
                if "memfd:stillframe" in os.readlink(link):
                    found.add(link.stat().st_ino)
        return found

    before = shared()
    run_ranks(2, lambda: save_and_die(folder, size=3000, memory={"linger_seconds": 2}))
    assert len(shared() - before) == 2
    wait_until(lambda: not keepers(folder) and not shared() - before)


def test_a_rank_that_fails_while_its_save_is_written_does_not_take_the_save_along(folder):
    def run():
        job = Counting(folder)
        (keeper,) = keepers(folder)
        barrier()
        os.kill(keeper, signal.SIGSTOP)
        (handle := job.save(1)).wait_captured()
        if rank() == 1:
            job.checkpoints.__exit__(ValueError, ValueError(), None)
        barrier()
        time.sleep(0.3)  # Long enough for any word of a failure to reach rank 0.
        os.kill(keeper, signal.SIGCONT)
        if rank() == 0:
            handle.wait()
            return job.checkpoints.steps()

    assert run_ranks(2, run)[0] == [1]
