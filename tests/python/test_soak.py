"""Random kills during saves, and long runs. `make soak` runs the long versions."""

import contextlib
import os
import random
import signal
import threading
from pathlib import Path

import pytest
from counting import Counting
from ranks import keepers, rank, run_ranks
from stillframe import CheckpointError
from training import job_under, seeded

CONFIG = {"save": {"every_steps": 3}, "snapshot": {"every_steps": 1}, "keep": {"last": 2}, "timeout_seconds": 30}


def training_job(seed):
    job = seeded(lambda: job_under("fsdp2"), seed)
    job.optimizer.param_groups[0]["lr"] = 1e-4
    return job


def note(path, text):
    with path.open("a") as file:
        file.write(f"{text}\n")


def train_until_killed(folder, notes, attempt):
    choose = random.Random(attempt)
    victims = choose.choice([{0}, {1}, {0, 1}, {"keeper"}, {0, 1, "keeper"}])
    fuse_step, delay = choose.randrange(1, 7), choose.uniform(0, 0.012)

    def kill():
        for keeper in keepers(folder) if "keeper" in victims and rank() == 0 else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(keeper, signal.SIGKILL)
        if rank() in victims:
            os.kill(os.getpid(), signal.SIGKILL)

    job, fuse = training_job(2 + attempt), threading.Timer(delay, kill)
    with job.checkpointer(folder, **CONFIG) as checkpoints:
        start = checkpoints.restore()
        note(notes / "restored", start)
        for step in range(start + 1, start + fuse_step + 4):
            note(notes / f"losses-{rank()}", f"{step} {job.train(step)!r}")
            if step == start + fuse_step:
                fuse.start()
            handle = checkpoints.maybe_save(step)
            if step % 6 == 0:
                handle.wait()
                note(notes / "committed", step)
        fuse.join()


@pytest.mark.parametrize("kills", [15, pytest.param(1000, marks=[pytest.mark.soak, pytest.mark.timeout(0)])])
def test_random_kills_lose_no_commit_and_resume_bit_for_bit(folder, tmp_path, kills):
    def first_save():
        with training_job(1).checkpointer(folder, **CONFIG) as checkpoints:
            checkpoints.save(1)

    def attempt(number):
        try:
            train_until_killed(folder, tmp_path, number)
        except CheckpointError as error:
            assert any(cause in str(error) for cause in ("has died", "keeper process died", "store is lost")), error
        except RuntimeError as error:
            assert "gloo" in str(error).lower(), error

    def numbers(name):
        return [int(line) for line in (tmp_path / name).read_text().split()] if (tmp_path / name).exists() else []

    run_ranks(2, first_save)
    for number in range(kills):
        committed, restarts = max(numbers("committed"), default=1), len(numbers("restored"))
        run_ranks(2, attempt, number)
        restored = numbers("restored")[restarts:]
        assert restored and len(set(restored)) == 1 and restored[0] >= committed, f"attempt {number}"

    def compare():
        seen = [line.split() for line in (tmp_path / f"losses-{rank()}").read_text().splitlines()]
        last = max(
            int(line.split()[0]) for own in (0, 1) for line in (tmp_path / f"losses-{own}").read_text().splitlines()
        )
        job = training_job(1)
        expected = {str(step): repr(job.train(step)) for step in range(2, last + 1)}
        assert [loss for _, loss in seen] == [expected[step] for step, _ in seen]
        return last

    assert run_ranks(2, compare, timeout=600)[0] > kills
    assert not list(folder.glob("damaged-*"))


@pytest.mark.parametrize("saves", [200, pytest.param(2000, marks=pytest.mark.soak)])
def test_a_long_run_holds_memory_and_descriptors_flat(folder, saves):
    def usage(pid):
        status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return int(status["RssAnon"].split()[0]), len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"])

    def run():
        job = Counting(folder, keep={"last": 2})
        with job.checkpoints:
            samples = []
            for first in (1, saves // 2 + 1):
                for step in range(first, first + saves // 2):
                    job.save(step).wait()
                samples.append([usage(pid) for pid in (os.getpid(), *keepers(folder))])
        for (memory, descriptors, threads), (later_memory, later_descriptors, later_threads) in zip(
            *samples, strict=True
        ):
            assert later_memory - memory < 512  # kB
            assert later_descriptors - descriptors <= 3  # The keeper may be emptying its trash.
            assert later_threads == threads

    run_ranks(2, run)
