"""torchrec's sharded embedding tables, and the optimizers that are fused into their kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from stillframe._errors import CheckpointError, private
from stillframe._pieces import Region, Window
from stillframe.adapters import subclasses
from stillframe.adapters.fsdp1 import Flattened, Member
from stillframe.adapters.optimizers import Plain, State

CHILD = "_dmp_wrapped_module"


def is_a(kind: type, name: str) -> bool:
    """Recognises torchrec's classes without importing it."""
    return any(base.__name__ == name and base.__module__.startswith("torchrec.") for base in kind.__mro__)


def expose(module: Any, flattened: dict[int, Flattened], aliases: dict[int, torch.Tensor]) -> None:
    """Relates the objects that optimizers hold to the tables in a sharded module's state dict."""
    tables = getattr(module, "_model_parallel_name_to_sharded_tensor", {}) | getattr(
        module, "_model_parallel_name_to_dtensor", {}
    )
    if not tables:
        return
    container = "embedding_bags" if "embedding_bags" in module._modules else "embeddings"
    fused = module.fused_optimizer.params
    for name, table in tables.items():
        if (weight := fused.get(f"{container}.{name}.weight")) is not None:
            aliases[id(weight)] = table
        # The module's own parameter is the rank's shards, one after another.
        regions, start = [], 0
        for local, region in subclasses.pieces(table):
            if type(local) not in (torch.Tensor, torch.nn.Parameter) or region is None:
                raise CheckpointError(f"the table {name} is not in memory. Key-value and SSD tables are not supported")
            size = tuple(local.shape)
            regions.append(Region(region.shape, region.offset, window=Window(start, size, (*size[1:], 1))))
            start += local.numel()
        parameter = private(module, container)[name].weight
        flattened[id(parameter)] = Flattened([Member(table, regions, regions, start, None)], flat=True)


class Fused(Plain):
    """Its state lives in the table's kernel, which updates it during the backward pass."""

    partitioned = True
    fills_in_place = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._kernel = getattr(optimizer, "_emb_module", None)

    def read(self) -> tuple[Mapping[int, State], dict[Any, Any]]:
        # Adam's bias correction counts steps in the kernel, outside the optimizer's state.
        counter = getattr(self._kernel, "iter_cpu", getattr(self._kernel, "iter", None))
        steps = {} if counter is None else {"kernel_steps": int(counter)}
        return {id(table): values | steps for table, values in self.optimizer.state.items()}, {}

    def write(
        self, state: list[tuple[torch.Tensor, State]], settings: list[dict[str, Any]], other: dict[Any, Any]
    ) -> None:
        super().write([], settings, {})
        if self._kernel is None:
            return
        self._kernel.set_learning_rate(self.groups[0]["lr"])
        for counter in (getattr(self._kernel, name, None) for name in ("iter", "iter_cpu")):
            if counter is not None:
                counter.fill_(max(values.get("kernel_steps", 0) for _, values in state))

    def can_fence(self) -> bool:
        return False

    def regroup(
        self, table: torch.Tensor, saved: tuple[int, ...], live: tuple[int, ...]
    ) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Row-wise state has one mean of squares for each row of each column shard. Under another plan,
        every shard gets the mean of those."""
        rows = table.shape[0]
        if len(saved) != 1 or len(live) != 1 or saved[0] % rows or live[0] % rows:
            return None
        return lambda state: state.view(-1, rows).mean(0).repeat(live[0] // rows)


class WrapperState(Plain):
    """What a wrapper such as WarmupOptimizer keeps under names that are not parameters."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.groups = []
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        self._keys = {name: key for name, key in optimizer.params.items() if id(key) not in stepped}

    def read(self) -> tuple[Mapping[int, State], dict[Any, Any]]:
        state = self.optimizer.state
        return {}, {name: state[key] for name, key in self._keys.items() if key in state}

    def write(
        self, state: list[tuple[torch.Tensor, State]], settings: list[dict[str, Any]], other: dict[Any, Any]
    ) -> None:
        for name, key in self._keys.items():
            self.optimizer.state.pop(key, None)
            if name in other:
                self.optimizer.state[key] = other[name]
        self.optimizer.post_load_state_dict()

    def can_fence(self) -> bool:
        return False


def adapt(optimizer: Any, adapt_inner: Callable[[Any], list[Plain]]) -> list[Plain]:
    """For any KeyedOptimizer. Its keys depend on the sharding plan, so they are not used."""
    kind = type(optimizer)
    if is_a(kind, "CombinedOptimizer"):
        return [adapter for _, inner in optimizer.optimizers for adapter in adapt_inner(inner)]
    if is_a(kind, "FusedOptimizer"):
        return [Fused(optimizer)]
    if is_a(kind, "OptimizerWrapper"):
        return [*adapt_inner(private(optimizer, "_optimizer")), WrapperState(optimizer)]
    return adapt_inner(private(optimizer, "_optimizer")) if is_a(kind, "KeyedOptimizerWrapper") else [Plain(optimizer)]
