"""Runs a function on real ranks: processes that are forked from the test's and joined by gloo."""

import contextlib
import datetime
import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch.distributed as dist

KILLED = "killed"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(rank, world_size, port, results, timeout, function, args):
    faulthandler.dump_traceback_later(timeout - 1, file=sys.__stderr__)
    os.setpgid(0, 0)
    os.environ["LOCAL_WORLD_SIZE"] = str(max(world_size, 1))
    try:
        if world_size:
            dist.init_process_group(
                "gloo", f"tcp://127.0.0.1:{port}", datetime.timedelta(seconds=60), world_size=world_size, rank=rank
            )
        result = ("returned", function(*args))
    except BaseException:
        result = ("raised", traceback.format_exc())
    sys.stdout.flush()
    sys.stderr.flush()
    (results / f"{rank}.partial").write_bytes(pickle.dumps(result))
    (results / f"{rank}.partial").rename(results / str(rank))
    while True:  # Rank 0 serves the store, which others may still need.
        signal.pause()


def run_ranks(world_size, function, *args, timeout=90, ignore=()):
    """Returns each rank's result, or KILLED. A world size of 0 is one process with no process group.

    Ranks in `ignore` are not waited for. All are killed at the end, which is a crash for whatever they left open.
    """
    with tempfile.TemporaryDirectory() as folder:
        results, port = Path(folder), free_port()
        context = multiprocessing.get_context("fork")
        ranks = range(max(world_size, 1))
        processes = [
            context.Process(target=_rank_main, args=(r, world_size, port, results, timeout, function, args))
            for r in ranks
        ]
        for process in processes:
            process.start()
        outcomes = {}
        try:
            deadline = time.monotonic() + timeout
            while any(rank not in outcomes and rank not in ignore for rank in ranks):
                for rank, process in enumerate(processes):
                    alive = process.is_alive()
                    if (results / str(rank)).exists():
                        kind, value = outcomes[rank] = outcomes.get(rank) or pickle.loads(
                            (results / str(rank)).read_bytes()
                        )
                        assert kind == "returned", f"rank {rank} raised:\n{value}"
                    elif not alive:
                        assert process.exitcode in (-signal.SIGKILL, -signal.SIGTERM), (
                            f"rank {rank} ended with {process.exitcode}"
                        )
                        outcomes[rank] = ("killed", KILLED)
                assert time.monotonic() < deadline, f"only ranks {sorted(outcomes)} ended within {timeout} s"
                time.sleep(0.005)
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
        return [outcomes.get(rank, (None, KILLED))[1] for rank in ranks]


def run_alone(function, *args):
    return run_ranks(0, function, *args)[0]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def keepers(folder):
    """The pids of the keepers of a folder and of the folders in it."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = path.read_bytes().split(b"\0")
            if words[1:2] == [b"keeper"] and any(
                (word + b"/").startswith(os.fsencode(folder) + b"/") for word in words
            ):
                found.append(int(path.parent.name))
    return found


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
