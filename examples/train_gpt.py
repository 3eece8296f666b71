"""Trains a small GPT under FSDP2, and resumes where it left off.

    torchrun --standalone --nproc-per-node 2 examples/train_gpt.py runs/gpt --config examples/stillframe.yaml

The text is the reference manual that comes with Python.
"""

import argparse
import os
from pydoc_data.topics import topics

import stillframe
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH, LAYERS, CONTEXT, BATCH = 128, 4, 64, 8


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True) for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        x = self.embed(text[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), text[:, 1:].flatten())


class Batches:
    """Each rank reads its own passages, so this is per-rank state."""

    def __init__(self) -> None:
        self._text = torch.tensor(list("".join(topics.values()).encode()))
        self._generator = torch.Generator().manual_seed(dist.get_rank())

    def next(self) -> torch.Tensor:
        starts = torch.randint(len(self._text) - CONTEXT, (BATCH, 1), generator=self._generator)
        return self._text[starts + torch.arange(CONTEXT + 1)]

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"generator": self._generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(state["generator"])


def join_ranks() -> torch.device:
    """On GPUs and NCCL if there is a GPU for each rank."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--config", help="a YAML file")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    device = join_ranks()

    torch.manual_seed(0)
    model = Gpt().to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=40)
    batches = Batches()
    torch.manual_seed(1 + dist.get_rank())

    with stillframe.Checkpointer(
        arguments.folder,
        model=model,
        optimizer=optimizer,
        extra={"scheduler": scheduler},
        per_rank={"batches": batches},
        config=arguments.config,
    ) as checkpoints:
        for step in range(checkpoints.restore() + 1, arguments.steps + 1):
            loss = model(batches.next().to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            checkpoints.maybe_save(step)
            if dist.get_rank() == 0:
                print(f"step {step} loss {loss.item()!r}", flush=True)
            if checkpoints.should_stop:
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
