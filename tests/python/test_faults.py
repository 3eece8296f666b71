"""Each fault raises on every rank and names its cause. Earlier checkpoints stay, and the next save works."""

import contextlib
import errno
import os
import platform
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
from counting import Counting
from ranks import die, keepers, rank, run_alone, run_ranks, wait_until
from stillframe import Checkpointer, CheckpointError
from system import fail_system_calls, mounted, needs_root
from training import barrier


def on_rank_0(action):
    barrier()
    if rank() == 0:
        action()
    barrier()


def assert_fault(job, cause, cure, message):
    with job.checkpoints:
        job.save(1).wait()
        on_rank_0(cause)
        with pytest.raises(CheckpointError, match=f"step 2 was not saved: .*{message}.* Step 1 is intact"):
            job.save(2).wait()
        assert job.restore() == 1
        on_rank_0(cure)
        job.save(3).wait()
        assert (job.checkpoints.steps(), job.restore()) == ([1, 3], 3)


@pytest.fixture
def small_disk(folder, tmp_path):
    image = tmp_path / "disk"
    subprocess.run(["mkfs.ext4", "-q", "-m0", image, "64M"], check=True, capture_output=True)
    with mounted(folder, "ext4", "loop", image):
        yield folder


@needs_root
def test_a_full_disk(small_disk):
    filler = small_disk / "filler"

    def fill():
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        os.truncate(filler, filler.stat().st_size - 3_000_000)
        os.sync()

    def free():
        filler.unlink()
        os.sync()

    run_ranks(2, lambda: assert_fault(Counting(small_disk, 2_000_000), fill, free, r"no space left in .* MB free\)"))
    assert list((small_disk / ".stillframe" / "pending").iterdir()) == []


@needs_root
def test_a_read_only_folder(small_disk):
    pending = small_disk / ".stillframe" / "pending"

    def protect(path):
        subprocess.run(["mount", "--bind", "-o", "ro", path, path], check=True)

    def at_start():
        with pytest.raises(CheckpointError, match="Read-only file system"):
            Counting(small_disk)

    def lift():
        subprocess.run(["umount", pending], check=True)

    run_ranks(2, lambda: assert_fault(Counting(small_disk), lambda: protect(pending), lift, "Read-only file system"))
    protect(small_disk)
    try:
        run_ranks(2, at_start)
    finally:
        subprocess.run(["umount", "--lazy", small_disk], check=True)


def test_an_io_error_in_a_write_or_a_read_is_not_damage(folder):
    fdatasync, pread = {"x86_64": (75, 17), "aarch64": (83, 67)}[platform.machine()]

    def save(step):
        job = Counting(folder)
        with job.checkpoints:
            job.restore()
            job.save(step)

    def failing_writes():
        fail_system_calls([fdatasync], errno.EIO)
        with pytest.raises(CheckpointError, match=r"step 2 was not saved: .*cannot write .*Input/output error"):
            save(2)

    def failing_reads():
        with Counting(folder).checkpoints as checkpoints:
            if rank() == 1:
                fail_system_calls([pread], errno.EIO)
            with pytest.raises(CheckpointError, match=r"rank 1: cannot read .*Input/output error"):
                checkpoints.restore()

    for run in (lambda: save(1), failing_writes, failing_reads, lambda: save(3)):
        run_ranks(2, run)
    assert sorted(path.name for path in folder.glob("*step-*")) == ["step-1", "step-3"]


def test_too_little_host_memory_is_refused_before_it_is_taken(folder):
    def run():
        state = {}
        with Checkpointer(folder, per_rank={"state": state}, config={"log": {"level": "error"}}) as checkpoints:
            if rank() == 1:
                state["huge"] = torch.zeros(1).expand(2**39)
            with pytest.raises(CheckpointError, match=r"rank 1: too little host memory .* needs 2\.20 TB"):
                checkpoints.save(1).wait()
            state.clear()
            checkpoints.save(2).wait()

    run_ranks(2, run)


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL])
def test_a_stopped_or_dead_rank_is_named(folder, how, absent):
    def run():
        job = Counting(folder, timeout_seconds=2 if how == signal.SIGSTOP else 60)
        job.save(1).wait()
        barrier()
        if rank() == absent:
            os.kill(os.getpid(), how)
        time.sleep(0.1)
        with pytest.raises(CheckpointError, match=f"step 2 was not saved: .*rank {absent} "):
            job.save(2).wait()

    run_ranks(3, run, ignore=[absent], timeout=40)
    assert run_alone(lambda: Counting(folder).restore()) == 1


def test_a_rank_that_never_joins_or_restores_is_named(folder):
    def run():
        if rank() == 0:
            with pytest.raises(CheckpointError, match="rank 1 did not join"):
                Counting(folder, timeout_seconds=0.5)
        barrier()
        job = Counting(folder, timeout_seconds=2)
        if rank() == 0:
            with pytest.raises(CheckpointError, match="rank 1 did not answer"):
                job.restore()
        barrier()

    run_ranks(2, run)


def test_ranks_that_save_different_steps(folder):
    def run():
        with Checkpointer(folder, config={"log": {"level": "error"}}) as checkpoints:
            with pytest.raises(CheckpointError, match="rank 0 saved step 1 and rank 1 saved step 2"):
                checkpoints.save(1 + rank()).wait()
            checkpoints.save(3).wait()
            if rank() == 0:
                with pytest.raises(CheckpointError, match="rank 1 has closed"):
                    checkpoints.save(4).wait()
        assert checkpoints.steps() == [3]

    run_ranks(2, run)


@pytest.mark.parametrize("later_call", ["save", "maybe_save", "restore", "close"])
def test_a_failure_that_nobody_reads_raises_from_the_same_later_call_on_every_rank(folder, later_call):
    def run():
        own = {"bad": object() if rank() == 1 else 1}
        state = {}
        checkpoints = Checkpointer(
            folder, per_rank={"state": state}, config={"save": {"every_steps": 10**9}, "log": {"level": "error"}}
        )
        state.update(own)
        checkpoints.save(1)
        state.clear()
        with pytest.raises(CheckpointError, match=r"step 1 was not saved: rank 1: .*state\.bad"):
            for step in range(2, 10**6):
                barrier()
                getattr(checkpoints, later_call)(*([step] if "save" in later_call else []))
        checkpoints.close()
        assert checkpoints.steps() == ([2] if later_call == "save" else [])
        return step

    first, second = run_ranks(2, run)
    assert first == second


def test_a_second_job_on_the_folder_is_refused_and_the_first_goes_on(folder):
    def run():
        job = Counting(folder)
        with job.checkpoints:
            with pytest.raises(CheckpointError, match=r"another job on this machine is using"):
                Counting(folder)
            job.save(1).wait()
        assert keepers(folder) == []

    run_ranks(2, run)


def keeper_socket(folder):
    """The name that the folder's live keeper listens at."""
    (keeper,) = keepers(folder)
    inode = Path(f"/proc/{keeper}/fd/3").stat().st_ino
    return next(
        "\0" + line.split()[-1][1:] for line in Path("/proc/net/unix").read_text().splitlines() if f" {inode} " in line
    )


def test_a_keeper_of_another_version_is_named(folder):
    def run():
        with Counting(folder).checkpoints:
            name = keeper_socket(folder)
        with socket.socket(socket.AF_UNIX) as older:
            older.bind(name)
            older.listen()
            if os.fork() == 0:
                connection, greeting = older.accept()[0], b"stillframe 0.0.1, protocol 0"
                connection.sendall(len(greeting).to_bytes(8, "little") + greeting)
                connection.recv(1)
                os._exit(0)
            with pytest.raises(CheckpointError, match=r"another version \(stillframe 0\.0\.1"):
                Counting(folder)
        os.wait()
        Counting(folder).save(1).wait()

    run_alone(run)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to act as another user")
def test_another_user_cannot_reach_the_keeper_or_its_memory(folder):
    def first_bytes(name):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(name)
            return connection.recv(100)

    def as_nobody(name, keeper):
        os.seteuid(65534)
        assert first_bytes(name) == b""
        with pytest.raises(PermissionError):
            os.listdir(f"/proc/{keeper}/fd")
        os.seteuid(0)

    def leave_a_snapshot():
        job = Counting(folder)
        job.save(1).wait()
        die()

    run_alone(leave_a_snapshot)
    wait_until(lambda: keepers(folder))
    name = keeper_socket(folder)
    assert b"stillframe" in first_bytes(name)
    run_alone(as_nobody, name, keepers(folder)[0])
