"""The wheel and an install from git, each in a fresh environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import online
import pytest
import torch

pytestmark = [pytest.mark.package, pytest.mark.timeout(1500)]
ROOT = Path(__file__).parents[2]
TORCH = torch.__version__.partition("+")[0]


def call(*words, cwd):
    variables = online.environment() if words[0].endswith("pip") else dict(os.environ)
    variables.pop("PYTHONPATH", None)
    done = subprocess.run(words, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def home(tmp_path):
    """A folder with an environment that has only torch, and the training script."""
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    call("env/bin/pip", "install", "--quiet", "--no-compile", f"torch=={TORCH}", cwd=tmp_path)
    for name in ("train_gpt.py", "stillframe.yaml"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    yield tmp_path
    shutil.rmtree(tmp_path / "env")


def assert_it_trains_and_resumes(home):
    train = [
        "env/bin/torchrun",
        "--standalone",
        "--nproc-per-node=2",
        "train_gpt.py",
        "run",
        "--config=stillframe.yaml",
    ]
    assert call(*train, "--steps=20", cwd=home).startswith("step 1 ")
    assert call(*train, "--steps=21", cwd=home).startswith("step 21 ")
    assert "step-20 is whole" in call("env/bin/stillframe", "verify", "run/step-20", cwd=home)
    assert call("env/bin/python", "-c", "import torch; print(torch.__version__)", cwd=home).strip() == torch.__version__


def test_the_wheel_brings_its_libraries_and_its_type_hints(home):
    (wheel,) = (ROOT / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"stillframe/py.typed", "stillframe/_native.pyi"} <= set(names)
    assert not [name for name in names if "libtorch" in name or "libc10" in name]
    call("env/bin/pip", "install", "--quiet", wheel, cwd=home)
    (package,) = home.glob("env/lib/*/site-packages/stillframe")
    for binary in (package / "stillframe", *package.glob("_native*.so")):
        linked = call("ldd", binary, cwd=home).splitlines()
        ours = [
            line
            for line in linked
            if any(name in line for name in ("caf", "curl", "uring", "spdlog", "xxhash", "pugi"))
        ]
        assert len(ours) >= 6 and all("stillframe.libs" in line for line in ours)
    assert_it_trains_and_resumes(home)


def test_an_install_from_git_keeps_the_torch_that_is_there(home):
    call("env/bin/pip", "install", "--quiet", f"git+file://{ROOT}", cwd=home)
    assert_it_trains_and_resumes(home)
