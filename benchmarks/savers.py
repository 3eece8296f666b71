"""stillframe and tuned DCP behind one interface, and the training time that each loses."""

import logging
import statistics
import time
from pathlib import Path
from typing import Any, Protocol

import stillframe
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measuring import on_all_ranks, slowest, timed
from torch.distributed.checkpoint import state_dict as stock
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from workloads import Workload

# DCP's writer process imports this file too, and would report every save.
logging.disable(logging.INFO)

CONFIG = {"log": {"level": "warning"}, "keep": {"last": 8}}


class Saver(Protocol):
    def start(self) -> None: ...
    def before_update(self) -> None: ...
    def done(self) -> bool: ...
    def wait(self) -> None: ...


class Stillframe:
    def __init__(self, work: Workload, folder: Path, **config: Any) -> None:
        self.checkpoints = stillframe.Checkpointer(
            folder, model=work.model, optimizer=work.optimizer, config=CONFIG | config
        )
        self._folder, self._step = folder, 0

    @property
    def path(self) -> Path:
        return self._folder / f"step-{self._step}"

    def start(self) -> None:
        self._step += 1
        self._handle = self.checkpoints.save(self._step)

    def before_update(self) -> None:
        """The optimizer's hook does this."""

    def done(self) -> bool:
        return self._handle.done()

    def wait(self) -> None:
        self._handle.wait()


class TunedDcp:
    """async_save with a reused stager, cached plans, a writer process and four threads."""

    def __init__(self, work: Workload, folder: Path) -> None:
        self._work, self._folder, self._step = work, folder, 0
        self._group = dist.new_group(backend="gloo")
        on_gpu = work.batch.is_cuda
        self._stager = DefaultStager(StagingOptions(on_gpu, True, True, on_gpu))
        # Some releases close the stager after its first save, and then fail.
        self._stager.close = self._stager._state_dict_stager.close = lambda: None

    @property
    def path(self) -> Path:
        return self._folder / f"step-{self._step}"

    def start(self) -> None:
        self._step += 1
        model, optimizer = stock.get_state_dict(self._work.model, self._work.optimizer)
        self._response = dcp.async_save(
            {"model": model, "optimizer": optimizer},
            storage_writer=dcp.FileSystemWriter(self.path, thread_count=4),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
            process_group=self._group,
            async_stager=self._stager,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        )

    def before_update(self) -> None:
        self._response.staging_completion.result()

    def done(self) -> bool:
        return self._response.upload_completion.done()

    def wait(self) -> None:
        self._response.upload_completion.result()

    def restore(self) -> None:
        work = self._work
        model, optimizer = stock.get_state_dict(work.model, work.optimizer)
        dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=self.path)
        stock.set_state_dict(work.model, work.optimizer, model_state_dict=model, optim_state_dict=optimizer)


def call_to_commit(saver: Saver) -> float:
    return timed(lambda: (saver.start(), saver.wait()))


def lost_time(work: Workload, saver: Saver) -> float:
    """The steps from the call until the commit, less as many undisturbed steps from before and after."""

    def undisturbed() -> list[float]:
        return [timed(work.step) for _ in range(2)]

    usual = undisturbed()
    dist.barrier()
    steps, seconds = 0, 0.0
    while steps == 0 or not on_all_ranks(saver.done()):
        start = time.perf_counter()
        if steps == 0:
            saver.start()
        work.forward_and_backward()
        saver.before_update()
        work.update()
        seconds += slowest(time.perf_counter() - start)
        steps += 1
    saver.wait()
    return seconds - steps * statistics.median(usual + undisturbed())
