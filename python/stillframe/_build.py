"""Refuses a torch whose binary interface the native module was not built for, before it is loaded."""

import shlex
import sys

import torch

from stillframe._built_for import TORCH

if (_running := torch.__version__.partition("+")[0]) != TORCH:
    _pip = f"{shlex.quote(sys.executable)} -m pip install"
    raise ImportError(
        f"stillframe was built for torch {TORCH}, and this is {_running}. Build it again: {_pip} scikit-build-core && "
        f"{_pip} --force-reinstall --no-deps --no-build-isolation --no-cache-dir <stillframe's folder or git URL>"
    )
