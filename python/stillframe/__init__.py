"""Checkpoints for distributed PyTorch that do not stop training."""

import torch  # noqa: F401  # It loads the libraries that the native module needs.

from stillframe._checkpointer import Checkpointer, SaveHandle
from stillframe._dcp import async_save, load, save
from stillframe._errors import CheckpointError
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

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "RestoreReport",
    "SaveHandle",
    "StateDictOptions",
    "async_save",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "load",
    "parameter_names",
    "save",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]
