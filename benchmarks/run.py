"""Times stillframe beside stock PyTorch and the raw disk, in one run. Start it with torchrun."""

import argparse
import contextlib
import os
import shutil
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import stillframe
import torch
import torch.distributed as dist
from measuring import RawDisk, evict, host_memory, report, size_of, timed
from savers import CONFIG, Stillframe, TunedDcp, call_to_commit, lost_time
from torch.distributed.checkpoint import state_dict as stock
from workloads import MODELS, WRAPPERS, Workload, build


class Benchmark:
    def __init__(self, model: str, folder: Path, device: torch.device, repeats: int) -> None:
        self._model, self._folder, self._device, self._repeats = model, folder, device, repeats

    def _workload(self, wrapper: str = "fsdp2") -> Workload:
        work = build(self._model, wrapper, self._device)
        work.step()
        return work

    def _samples(self, measure: Callable[[], float], slow: bool = False) -> list[float]:
        return [measure() for _ in range(min(self._repeats, 3) if slow else self._repeats)]

    def _report(self, what: str, ours: list[float], peer: str, theirs: list[float]) -> None:
        report(f"{self._model}: {what}", ours, peer, theirs)

    def saving(self) -> None:
        work = self._workload()
        work.step()
        before = host_memory(self._folder / "ours")
        ours, theirs = Stillframe(work, self._folder / "ours"), TunedDcp(work, self._folder / "dcp")
        time.sleep(5)  # As long as a job might train before its first save.
        first = lost_time(work, ours)
        lost = self._samples(lambda: lost_time(work, ours))
        size, extra = size_of(ours.path), host_memory(self._folder / "ours") - before
        if dist.get_rank() == 0:
            print(
                f"| {self._model}: extra host memory | {extra / 1e6:.0f} MB | one checkpoint | {size / 1e6:.0f} MB | |"
            )
        self._report("lost at the first save", [first], "tuned `dcp.async_save`", [lost_time(work, theirs)])
        self._report(
            "lost per save", lost, "tuned `dcp.async_save`", self._samples(lambda: lost_time(work, theirs), slow=True)
        )

        disk = RawDisk(self._folder, size)
        self._report(
            "lost per save", lost, "`O_DIRECT` write alone", self._samples(lambda: lost_time(work, disk), slow=True)
        )
        commits, raw = zip(*((call_to_commit(ours), call_to_commit(disk)) for _ in range(self._repeats)), strict=True)
        self._report(
            "call to commit",
            list(commits),
            "tuned `dcp.async_save`",
            self._samples(lambda: call_to_commit(theirs), slow=True),
        )
        self._report("call to commit", list(commits), "`O_DIRECT` write", list(raw))

        def cold(path: Path, restore: Callable[[], object]) -> float:
            evict(path)
            return timed(restore)

        expected = self._checksum(work)
        work.step()
        restores, raw = zip(
            *((cold(ours.path, ours.checkpoints.restore), disk.read()) for _ in range(self._repeats)), strict=True
        )
        assert self._checksum(work) == expected, "stillframe restored other values"
        work.step()
        self._report(
            "cold restore",
            list(restores),
            "`dcp.load`",
            self._samples(lambda: cold(theirs.path, theirs.restore), slow=True),
        )
        assert self._checksum(work) == expected, "DCP restored other values"
        self._report("cold restore", list(restores), "`O_DIRECT` read", list(raw))
        ours.checkpoints.close()
        cached = self._samples(lambda: timed(theirs.restore), slow=True)
        self._report(
            "restore from memory", self._samples(lambda: self._restore_from_memory(work)), "`dcp.load`, cached", cached
        )

    @staticmethod
    def _checksum(work: Workload) -> float:
        tensors = (*work.model.parameters(), *(state["exp_avg"] for state in work.optimizer.state.values()))
        return sum(tensor.to_local().sum().item() for tensor in tensors)

    def _restore_from_memory(self, work: Workload) -> float:
        def checkpointer() -> stillframe.Checkpointer:
            return stillframe.Checkpointer(
                self._folder / "memory", model=work.model, optimizer=work.optimizer, config=CONFIG
            )

        with contextlib.suppress(InterruptedError), checkpointer() as dying:
            dying.restore()
            dying.save(1).wait()
            raise InterruptedError
        dist.barrier()
        with checkpointer() as restarted:
            seconds = timed(restarted.restore)
            assert restarted.last_restore.origin == "memory"
        return seconds

    def state_dicts(self) -> None:
        work = self._workload()
        options = stock.StateDictOptions(full_state_dict=True, cpu_offload=True)
        ours, theirs = (
            self._samples(
                lambda api=api: timed(lambda: api.get_state_dict(work.model, work.optimizer, options=options)),
                slow=api is stock,
            )
            for api in (stillframe, stock)
        )
        self._report("full state dict on the CPU", ours, "`get_state_dict`", theirs)
        work = self._workload("zero")
        ours = self._samples(
            lambda: timed(lambda: stillframe.get_optimizer_state_dict(work.model, work.optimizer, options=options))
        )
        self._report(
            "full ZeRO state dict", ours, "`consolidate_state_dict`", [timed(work.optimizer.consolidate_state_dict)]
        )

    def wrappers(self) -> None:
        lost, restores = {}, {}
        for wrapper in WRAPPERS if self._device.type == "cpu" else WRAPPERS[:-1]:
            work = self._workload(wrapper)
            saver = Stillframe(work, self._folder / wrapper, keep={})
            lost_time(work, saver)
            lost[wrapper] = self._samples(lambda work=work, saver=saver: lost_time(work, saver))
            saver.checkpoints.close()
            if wrapper != "fsdp2":
                self._report(f"lost per save, {wrapper}", lost[wrapper], "stillframe, FSDP2", lost["fsdp2"])
        work = self._workload()
        with Stillframe(work, self._folder / "resharded").checkpoints as checkpoints:
            for wrapper in ("fsdp2", "zero", "fsdp1"):
                source = self._folder / wrapper
                restores[wrapper] = self._samples(lambda source=source: timed(lambda: checkpoints.restore(source)))
        worst = max(("zero", "fsdp1"), key=lambda wrapper: statistics.median(restores[wrapper]))
        self._report(f"restore, {worst} to FSDP2", restores[worst], "stillframe, same layout", restores["fsdp2"])


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parts = ["saving", "state_dicts", "wrappers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="a folder on the disk to measure")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["transformer"] if on_gpu else ["large", "many"])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    warnings.simplefilter("ignore")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    if dist.get_rank() == 0:
        print(f"torch {torch.__version__}, {dist.get_world_size()} ranks on {device.type}, {os.cpu_count()} cores\n")
        print("| Case | stillframe | Compared with | Its time | Its time ÷ ours |\n| --- | --- | --- | --- | --- |")
    folder = arguments.folder / "stillframe-benchmark"
    for model in arguments.models:
        for part in arguments.parts:
            if dist.get_rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
            dist.barrier()
            getattr(Benchmark(model, folder, device, arguments.repeats), part)()
            dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
