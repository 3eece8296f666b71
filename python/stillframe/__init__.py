"""Checkpoints for distributed PyTorch that do not stop training."""

import importlib

from stillframe import _build  # noqa: F401  # It loads and checks the torch that the native module needs.
from stillframe._checkpointer import Checkpointer
from stillframe._dcp import async_save, load, save
from stillframe._errors import CheckpointError
from stillframe._handle import SaveHandle, SaveStats
from stillframe._modules import parameter_names
from stillframe._options import StateDictOptions
from stillframe._restore import RestoreReport
from stillframe._state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from stillframe._weights import load_weights

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "RestoreReport",
    "SaveHandle",
    "SaveStats",
    "StateDictOptions",
    "async_save",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "load",
    "load_weights",
    "parameter_names",
    "save",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]


def __getattr__(name: str) -> object:
    """Each integration imports its trainer, so it is loaded only when it is first used."""
    if name in ("accelerate", "lightning", "torchtitan", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
