"""Wrappers that only add a level to names: DDP, DataParallel, torch.compile and activation checkpointing."""

import sys

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper


def child_name(kind: type) -> str | None:
    """The name under which a wrapper of this type holds the module that it wraps."""
    if issubclass(kind, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    if issubclass(kind, ActivationWrapper):
        return "_checkpoint_wrapped_module"
    # Importing Dynamo takes a second, and nothing is compiled until something has imported it.
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if dynamo and issubclass(kind, dynamo.OptimizedModule) else None


_UNSUPPORTED_PACKAGES = (
    "deepspeed.",
    "fairscale.",
    "megatron.",
    "colossalai.",
    "apex.contrib.optimizers.",
    "torch_xla.",
)


def is_unsupported(kind: type) -> bool:
    """Modules and optimizers that shard plain tensors in ways that stillframe cannot see."""
    return any(base.__module__.startswith(_UNSUPPORTED_PACKAGES) for base in kind.__mro__)
