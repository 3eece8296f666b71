"""Where optimizers keep their state: torch.optim's way, behind their own methods, or sharded by ZeRO."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from stillframe._errors import CheckpointError, private
from stillframe.adapters.wrappers import is_unsupported

State = dict[Any, Any]


class Plain:
    """State lives in `optimizer.state`, and is set directly: `load_state_dict` would cast it."""

    # Other ranks have state that this one lacks.
    partitioned = False
    # Its state exists from the start and cannot be replaced.
    fills_in_place = False

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.groups: Sequence[dict[str, Any]] = optimizer.param_groups

    def read(self) -> tuple[Mapping[int, State], dict[Any, Any]]:
        """Each parameter's state by its id, and whatever else the optimizer saves."""
        return _split(self.optimizer.state)

    def owns(self, parameter: torch.Tensor) -> bool:
        return True

    def write(
        self, state: list[tuple[torch.Tensor, State]], settings: list[dict[str, Any]], other: dict[Any, Any]
    ) -> None:
        _set_state(self.optimizer, state)
        self.optimizer.state.update(other.get("state", {}))
        _set_settings(self.groups, settings)

    def can_fence(self) -> bool:
        """Whether every step runs the hooks. A step in a CUDA graph does not."""
        return hasattr(self.optimizer, "_optimizer_step_pre_hooks") and not any(
            group.get("capturable") for group in self.groups
        )

    def regroup(
        self, table: torch.Tensor, saved: tuple[int, ...], live: tuple[int, ...]
    ) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Converts whole state of one shape to another, where the layout decides that shape."""
        return None

    def expected_state(self) -> int:
        """How many tensors of its size each parameter is likely to gain at the first step."""
        if not self.groups or self.read()[0]:
            return 0
        group = self.groups[0]
        return (
            2 + bool(group.get("amsgrad"))
            if "betas" in group
            else int(bool(group.get("momentum"))) + ("alpha" in group)
        )


class Customised(Plain):
    """The class or a hook changes what is saved, so its own methods are called."""

    def read(self) -> tuple[Mapping[int, State], dict[Any, Any]]:
        saved = dict(self.optimizer.state_dict())
        if "state" not in saved or "param_groups" not in saved:
            return {}, {"whole": saved}
        keys = self._keys(saved.pop("param_groups"))
        state = {keys.get(key, key): value for key, value in saved.pop("state").items()}
        by_id = {id(key): value for key, value in state.items() if isinstance(key, torch.Tensor)}
        loose = {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}
        return by_id, saved | ({"state": loose} if loose else {})

    def _keys(self, packed: Sequence[dict[str, Any]]) -> dict[Any, torch.Tensor]:
        return {
            key: parameter
            for packed_group, group in zip(packed, self.groups, strict=True)
            for key, parameter in zip(packed_group["params"], group["params"], strict=True)
        }

    def write(
        self, state: list[tuple[torch.Tensor, State]], settings: list[dict[str, Any]], other: dict[Any, Any]
    ) -> None:
        if "whole" in other:
            self.optimizer.load_state_dict(other["whole"])
            return
        packed = self.optimizer.state_dict()["param_groups"]
        keys = {id(parameter): key for key, parameter in self._keys(packed).items()}
        by_key = {keys[id(parameter)]: dict(values) for parameter, values in state if values}
        groups = [group | saved for group, saved in zip(packed, settings, strict=True)]
        self.optimizer.load_state_dict(other | {"state": by_key | other.get("state", {}), "param_groups": groups})
        # torch's part of that call casts state to the parameter's dtype, master weights included.
        for parameter, values in state:
            loaded = getattr(self.optimizer, "state", {}).get(parameter, {})
            for key, value in values.items():
                now = loaded.get(key)
                if (
                    isinstance(now, torch.Tensor)
                    and isinstance(value, torch.Tensor)
                    and now.dtype == parameter.dtype != value.dtype
                ):
                    loaded[key] = value


class Zero(Plain):
    """ZeroRedundancyOptimizer: whole tensors, on the rank that owns the parameter."""

    partitioned = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        if private(optimizer, "_overlap_with_ddp"):
            raise CheckpointError("ZeroRedundancyOptimizer with overlap_with_ddp is not supported")
        self._local = adapt(private(optimizer, "optim"))
        self._owned = {id(parameter) for group in self._local.groups for parameter in group["params"]}

    def read(self) -> tuple[Mapping[int, State], dict[Any, Any]]:
        return self._local.read()

    def owns(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._owned

    def write(
        self, state: list[tuple[torch.Tensor, State]], settings: list[dict[str, Any]], other: dict[Any, Any]
    ) -> None:
        self._local.write([item for item in state if self.owns(item[0])], settings, other)
        _set_settings(self.groups, settings)


def _split(state: Mapping[Any, State]) -> tuple[Mapping[int, State], dict[Any, Any]]:
    by_id = {id(key): value for key, value in state.items() if isinstance(key, torch.Tensor)}
    if len(by_id) == len(state):
        return by_id, {}
    return by_id, {"state": {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}}


def _set_state(optimizer: Any, state: list[tuple[torch.Tensor, State]]) -> None:
    for parameter, values in state:
        if values:
            optimizer.state[parameter] = values
        else:
            optimizer.state.pop(parameter, None)


def _set_settings(groups: Sequence[dict[str, Any]], settings: list[dict[str, Any]]) -> None:
    for group, saved in zip(groups, settings, strict=True):
        for key, value in saved.items():
            live = group.get(key)
            if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor) and live.shape == value.shape:
                live.copy_(value)  # A CUDA graph or a scheduler holds this very tensor.
            else:
                group[key] = value.clone() if isinstance(value, torch.Tensor) else value


def _is_named(kind: type, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith("torch") for base in kind.__mro__)


def adapt(optimizer: Any) -> Plain:
    kind = type(optimizer)
    if is_unsupported(kind) or not hasattr(optimizer, "param_groups"):
        raise CheckpointError(f"{kind.__module__}.{kind.__qualname__} is not a supported optimizer")
    if _is_named(kind, "ZeroRedundancyOptimizer"):
        return Zero(optimizer)
    if _is_named(kind, "_NamedOptimizer"):
        return adapt(private(optimizer, "_optimizer"))
    hooks = (
        f"_optimizer_{call}_{when}_hooks" for call in ("state_dict", "load_state_dict") for when in ("pre", "post")
    )
    stock = kind.state_dict is Optimizer.state_dict and kind.load_state_dict is Optimizer.load_state_dict  # type: ignore[attr-defined]
    return (
        Plain(optimizer)
        if stock and not any(getattr(optimizer, name, None) for name in hooks)
        else Customised(optimizer)
    )


def has_parameter_shaped_state(optimizer: Any) -> bool:
    """Whether every item of its state is known to be a scalar or to have the parameter's shape."""
    return type(optimizer).__module__.startswith("torch.optim.") and is_elementwise(optimizer)


def is_elementwise(optimizer: Any) -> bool:
    """Whether state of a parameter's shape keeps its meaning when the parameter is cut another way."""
    return not any(name in type(optimizer).__name__ for name in ("Adafactor", "LBFGS", "Muon", "Shampoo"))
