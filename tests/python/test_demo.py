import subprocess
import sys
from pathlib import Path

from ranks import keepers

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_the_demo_resumes_bit_for_bit(folder):
    result = subprocess.run([sys.executable, DEMO, "--folder", folder, "--steps=30"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "All 20 resumed losses are equal" in result.stdout
    assert "persister" in result.stdout
    assert keepers(folder) == []


def test_another_torch_is_refused_with_the_fix():
    code = "import torch; torch.__version__ = '2.0.1+cpu'; import stillframe"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("ImportError: stillframe was built for torch")
    assert "this is 2.0.1." in error and "--no-build-isolation" in error
