import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import as_under_torchrun, listing
from ranks import keepers, run_ranks

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("name", "inside", "kept"),
    [
        ("lightning", "", ["epoch=1-step=30.ckpt", "last.ckpt"]),
        ("transformers", "", ["checkpoint-20", "checkpoint-30"]),
        ("accelerate", "checkpoints", ["checkpoint_1", "checkpoint_2"]),
    ],
)
def test_an_example_trains_and_resumes(folder, name, inside, kept):
    def run(steps):
        as_under_torchrun()
        os.environ["PL_TRAINER_DEVICES"] = "2"
        sys.argv[1:] = [str(folder), steps]
        runpy.run_path(str(EXAMPLES / f"with_{name}.py"), run_name="__main__")

    run_ranks(2, run, "20")
    run_ranks(2, run, "30")
    assert listing(folder / inside) == kept
    assert any('"restored"' in log.read_text() for log in (folder / inside).glob("logs/*.jsonl"))
    assert keepers(folder) == []


SPAWNING = """
import sys, lightning, stillframe.lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from with_lightning import Summing

if __name__ == "__main__":
    saving = ModelCheckpoint(sys.argv[1], save_last=True)
    trainer = lightning.Trainer(max_epochs=2, callbacks=[saving], logger=False, devices=2, strategy="ddp_spawn")
    stillframe.lightning.attach(trainer)
    trainer.fit(model := Summing(), torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4))
    best = stillframe.lightning.load_from_checkpoint(Summing, saving.best_model_path)
    assert torch.equal(best.layer.weight, model.layer.weight)
"""


def test_lightning_can_spawn_its_own_ranks(folder):
    script = folder.with_name("spawning.py")
    script.write_text(SPAWNING)
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES)}
    result = subprocess.run([sys.executable, script, folder], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert listing(folder) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert keepers(folder) == []
