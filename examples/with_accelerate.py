"""Accelerate with stillframe. Run it with python or torchrun, kill it, and run it again."""

import contextlib
import sys

import stillframe.accelerate
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from torch.utils.data import DataLoader


def main(folder: str = "runs/accelerate", steps: str = "100") -> None:
    set_seed(0)
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),
        project_config=ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2),
        dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True),
    )
    stillframe.accelerate.attach(accelerator)

    model = torch.nn.Linear(8, 1)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), 0.01), DataLoader(torch.randn(256, 8), 8, shuffle=True)
    )
    progress = Progress()
    accelerator.register_for_checkpointing(progress)
    with contextlib.suppress(FileNotFoundError):
        accelerator.load_state()

    while progress.step < int(steps):
        for batch in loader:
            accelerator.backward((model(batch) - batch.sum(-1, keepdim=True)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            progress.step += 1
            if progress.step % 10 == 0:
                accelerator.save_state()
            if progress.step == int(steps):
                break
    accelerator.end_training()


class Progress:
    step = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


if __name__ == "__main__":
    main(*sys.argv[1:])
