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
