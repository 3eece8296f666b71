import contextlib
import os
import signal

# Before torch is imported: ranks are forked, and a thread pool does not survive that.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# c10d asks the name server about every address that it connects to, loopback included.
os.environ["RES_OPTIONS"] = "attempts:0"

import pytest
import torch._dynamo  # noqa: F401  # Every rank would otherwise import it at its first optimizer step.
from hypothesis import settings
from ranks import keepers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "run"
    for pid in keepers(tmp_path):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
