"""Lightning with stillframe. Run it with python or torchrun, kill it, and run it again."""

import sys

import lightning
import stillframe.lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader


class Summing(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.layer(batch) - batch.sum(-1, keepdim=True)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def main(folder: str = "runs/lightning", steps: str = "100") -> None:
    lightning.seed_everything(0)
    saving = ModelCheckpoint(folder, every_n_train_steps=10, save_last=True)
    trainer = lightning.Trainer(max_steps=int(steps), callbacks=[saving], logger=False)
    stillframe.lightning.attach(trainer)
    trainer.fit(Summing(), StatefulDataLoader(torch.randn(256, 8), batch_size=8), ckpt_path="last")


if __name__ == "__main__":
    main(*sys.argv[1:])
