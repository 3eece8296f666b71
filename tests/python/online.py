"""Processes that may use the name server, which conftest.py switches off for the tests' own."""

import os
import subprocess
import sys

_DOWNLOAD = """
import huggingface_hub, sys
wanted = ["*.json", "*.txt", "model.safetensors"]
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=wanted, ignore_patterns="*/*"))
"""


def environment():
    return {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}


def download(model):
    """Returns its folder in Hugging Face's cache."""
    return subprocess.check_output([sys.executable, "-c", _DOWNLOAD, model], env=environment(), text=True).strip()
