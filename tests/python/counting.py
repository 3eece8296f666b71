"""A job whose state is a function of its step, so that any checkpoint can be checked.

As a script it runs under torchrun: counting.py FOLDER CONFIG_JSON LAST_STEP
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from stillframe import Checkpointer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


class Counting:
    def __init__(self, folder, size=3000, **config):
        self._base = torch.arange(size, dtype=torch.int32)
        self.progress = {"step": 0}
        self.tensor = self._base.clone()
        if dist.is_initialized():
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            self.tensor = distribute_tensor(self.tensor, mesh, [Shard(0)], src_data_rank=None)
            self._base = self.local.clone()
        config = {"log": {"level": "error"}, "timeout_seconds": 60} | config
        self.checkpoints = Checkpointer(folder, extra={"x": self.tensor, "progress": self.progress}, config=config)

    @property
    def local(self):
        return self.tensor.to_local() if dist.is_initialized() else self.tensor

    def train(self, step):
        self.local.add_(step - self.progress["step"])
        self.progress["step"] = step

    def save(self, step):
        self.train(step)
        return self.checkpoints.save(step)

    def restore(self, *source):
        step = self.checkpoints.restore(*source)
        assert self.progress["step"] == step
        assert torch.equal(self.local, self._base + step)
        return step


def main():
    folder, config, last_step = Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo")

    def report(event, step):
        with (folder.parent / "events").open("a") as events:
            events.write(json.dumps([event, step, dist.get_rank(), dist.get_world_size(), os.getpid()]) + "\n")

    job = Counting(folder, 2_000_000, **config)
    with job.checkpoints as checkpoints:
        start = job.restore()
        report(f"restored from {checkpoints.last_restore.origin}" if start else "started", start)
        for step, _ in zip(
            range(start + 1, last_step + 1), torch.utils.data.DataLoader(range(10**6), num_workers=1), strict=False
        ):
            time.sleep(0.01)
            dist.barrier()
            job.train(step)
            checkpoints.maybe_save(step)
            report("step", step)
            if checkpoints.should_stop:
                report("stopped", step)
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
