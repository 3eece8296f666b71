"""A small model, the ways to wrap it, and the check that a run resumes bit for bit."""

import functools
from dataclasses import dataclass, field

import stillframe
import torch
import torch.distributed as dist
from ranks import rank, run_ranks, world_size
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

QUIET = {"log": {"level": "error"}, "timeout_seconds": 60}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 17)
        self.down = nn.Linear(17, 6)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(x)))


class Net(nn.Module):
    """Uneven shapes, tied weights, a layer of width 1, a buffer, and a child called `module`."""

    def __init__(self, blocks=2):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.module = nn.Linear(6, 1)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(6))

    def forward(self, tokens):
        x = nn.functional.dropout(self.embed(tokens), 0.1, self.training) * self.scale
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.module(x)).square().mean()


def fsdp2(model, **options):
    options.setdefault("mesh", init_device_mesh("cpu", (world_size(),)))
    for block in getattr(model, "blocks", ()):
        fully_shard(block, **options)
    return fully_shard(model, **options)


def fsdp1(model, **options):
    options.setdefault("auto_wrap_policy", ModuleWrapPolicy({Block}))
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def square_mesh():
    inner = 2 if world_size() % 2 == 0 else 1
    return init_device_mesh("cpu", (world_size() // inner, inner), mesh_dim_names=("outer", "inner"))


def tensor_parallel(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (world_size(),))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()})
    return model


def fsdp2_over_tp(model):
    mesh = square_mesh()
    return fsdp2(tensor_parallel(model, mesh["inner"]), mesh=mesh["outer"])


def fsdp1_hybrid(model):
    mesh = square_mesh()
    groups = (mesh.get_group("inner"), mesh.get_group("outer"))
    return fsdp1(model, sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=groups)


def compiled(model):
    return torch.compile(model, backend="eager")


def checkpointed_over_compiled(model):
    for i, block in enumerate(model.blocks):
        model.blocks[i] = checkpoint_wrapper(compiled(block))
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "zero": DistributedDataParallel,
    "fsdp2": fsdp2,
    "hsdp": lambda model: fsdp2(model, mesh=square_mesh()),
    "tp": tensor_parallel,
    "fsdp2_tp": fsdp2_over_tp,
    "fsdp1": fsdp1,
    "fsdp1_orig": functools.partial(fsdp1, use_orig_params=True),
    "fsdp1_grad_op": functools.partial(fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1_no_shard": functools.partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=True),
    "fsdp1_hybrid": fsdp1_hybrid,
    "ddp_checkpoint_compile": lambda model: DistributedDataParallel(checkpointed_over_compiled(model)),
    "fsdp1_compile": lambda model: fsdp1(
        checkpointed_over_compiled(model), use_orig_params=True, auto_wrap_policy=ModuleWrapPolicy({CheckpointWrapper})
    ),
}
# Layouts in which some ranks must see the same batch.
SAME_DATA = ("plain", "tp", "fsdp2_tp")


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


@dataclass
class Job:
    model: nn.Module
    optimizer: object = None
    extra: dict = field(default_factory=dict)
    per_rank: dict = field(default_factory=dict)
    same_data: bool = False

    def loss(self, step):
        if self.same_data:
            torch.manual_seed(step)
        return self.model(torch.randint(11, (4, 5)))

    def train(self, step):
        optimizers = self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]
        loss = self.loss(step)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        return loss.item()

    def checkpointer(self, folder, **config):
        return stillframe.Checkpointer(
            folder,
            model=self.model,
            optimizer=self.optimizer,
            extra=self.extra,
            per_rank=self.per_rank,
            config=QUIET | config,
        )


def job_under(layout, make_model=Net, make_optimizer=adamw):
    model = WRAPPERS[layout](make_model())
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = make_optimizer(model.parameters())
    return Job(model, optimizer, same_data=layout in SAME_DATA and world_size() > 1)


def seeded(make_job, seed):
    """Ranks build the same model, and then draw different numbers."""
    torch.manual_seed(seed)
    job = make_job()
    torch.manual_seed(seed * 100 + rank())
    return job


def local_bytes(job):
    model = nn.ModuleDict(job.model) if isinstance(job.model, dict) else job.model
    tensors = (p.to_local() if isinstance(p, DTensor) else p for p in (*model.parameters(), *model.buffers()))
    return [tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors]


def assert_resumes(folder, ranks, make_job, save_at=2, steps=5):
    """Trains, saves, restores in new processes that are built from another seed, and trains on."""

    def uninterrupted():
        job = seeded(make_job, 1)
        losses = []
        with job.checkpointer(folder) as checkpoints:
            for step in range(1, steps + 1):
                if step == save_at + 1:
                    checkpoints.save(save_at)
                losses.append(job.train(step))
        return losses[save_at:], local_bytes(job)

    def resumed():
        job = seeded(make_job, 2)
        with job.checkpointer(folder) as checkpoints:
            assert checkpoints.restore() == save_at
            losses = [job.train(step) for step in range(save_at + 1, steps + 1)]
        return losses, local_bytes(job)

    expected, actual = run_ranks(ranks, uninterrupted), run_ranks(ranks, resumed)
    assert [losses for losses, _ in actual] == [losses for losses, _ in expected]
    assert actual == expected


def assert_same(actual, expected, where="the state"):
    """Equal in type, structure, order of sequences, and bits."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        bits = [t.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8) for t in (actual, expected)]
        assert torch.equal(*bits), where
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), where
        for i, item in enumerate(expected):
            assert_same(actual[i], item, f"{where}[{i}]")
    else:
        assert (type(actual), repr(actual)) == (type(expected), repr(expected)), where


def barrier():
    if dist.is_initialized():
        dist.barrier()
