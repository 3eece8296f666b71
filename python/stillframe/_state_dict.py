"""Drop-in replacements for torch.distributed.checkpoint.state_dict."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.optim import Optimizer

from stillframe._getting import Getter
from stillframe._options import StateDictOptions
from stillframe._setting import set_state

StateDict = dict[str, Any]
Optimizers = Optimizer | Iterable[Optimizer]


def _listed(optimizers: Optimizers) -> list[Any]:
    return [optimizers] if hasattr(optimizers, "param_groups") else list(optimizers)  # type: ignore[arg-type]


def get_model_state_dict(
    model: nn.Module, *, submodules: set[nn.Module] | None = None, options: Any = None
) -> StateDict:
    """The model's state under the plain model's names."""
    return Getter(model, [], StateDictOptions.of(options)).get(True, submodules)[0]


def get_optimizer_state_dict(
    model: nn.Module, optimizers: Optimizers, *, submodules: set[nn.Module] | None = None, options: Any = None
) -> StateDict:
    """The optimizers' state under the plain model's names. Before the first step there is none, and none is made."""
    return Getter(model, _listed(optimizers), StateDictOptions.of(options)).get(False, submodules)[1]


def get_state_dict(
    model: nn.Module, optimizers: Optimizers, *, submodules: set[nn.Module] | None = None, options: Any = None
) -> tuple[StateDict, StateDict]:
    """The model's state dict and the optimizers'."""
    return Getter(model, _listed(optimizers), StateDictOptions.of(options)).get(True, submodules)


def set_model_state_dict(model: nn.Module, model_state_dict: StateDict, *, options: Any = None) -> _IncompatibleKeys:
    """Loads a full or sharded state dict, and returns its missing and unexpected keys."""
    return set_state(model, [], model_state_dict, None, StateDictOptions.of(options))


def set_optimizer_state_dict(
    model: nn.Module, optimizers: Optimizers, optim_state_dict: StateDict, *, options: Any = None
) -> None:
    """Loads a full or sharded state dict that is keyed by names, or by positions as `Optimizer.state_dict` keys it."""
    set_state(model, _listed(optimizers), None, optim_state_dict, StateDictOptions.of(options))


def set_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    model_state_dict: StateDict,
    optim_state_dict: StateDict,
    options: Any = None,
) -> _IncompatibleKeys:
    """Loads both state dicts, or neither if one does not match."""
    return set_state(model, _listed(optimizers), model_state_dict, optim_state_dict, StateDictOptions.of(options))
