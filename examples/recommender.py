"""A recommender with sharded embedding tables. It resumes under any sharding plan and world size.

torchrun --standalone --nproc-per-node 2 examples/recommender.py runs/recommender --steps 20
torchrun --standalone --nproc-per-node 3 examples/recommender.py runs/recommender --steps 40 --plan column_wise
"""

import argparse

import stillframe
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

ROWS = {"user": 1000, "item": 400}
WIDTH = 32
BATCH = 64


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = [
            EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=rows, embedding_dim=WIDTH)
            for name, rows in ROWS.items()
        ]
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.score = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        pooled = self.tables(features)
        return self.score(torch.cat([pooled[name] for name in ROWS], dim=1)).squeeze(1)


def clicks() -> tuple[KeyedJaggedTensor, torch.Tensor]:
    """Made-up data, in which users click on items of their own parity."""
    users, items = (torch.randint(rows, (BATCH,)) for rows in ROWS.values())
    features = KeyedJaggedTensor.from_lengths_sync(
        list(ROWS), torch.cat([users, items]), torch.ones(2 * BATCH, dtype=torch.int64)
    )
    return features, (users % 2 == items % 2).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plan", choices=["table_wise", "column_wise"], default="table_wise")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())

    plain = Recommender()
    apply_optimizer_in_backward(RowWiseAdagrad, plain.tables.parameters(), {"lr": 0.1})
    constraints = {name: ParameterConstraints([arguments.plan], ["fused"], min_partition=WIDTH // 2) for name in ROWS}
    sharders = [EmbeddingBagCollectionSharder()]
    planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), "cpu"), constraints=constraints)
    model = DistributedModelParallel(
        plain, plan=planner.collective_plan(plain, sharders, dist.group.WORLD), sharders=sharders
    )
    dense = KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), torch.optim.Adam)
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])

    with stillframe.Checkpointer(
        arguments.folder, model=model, optimizer=optimizer, config={"save": {"every_steps": 10}}
    ) as checkpoints:
        for step in range(checkpoints.restore() + 1, arguments.steps + 1):
            features, clicked = clicks()
            loss = nn.functional.binary_cross_entropy_with_logits(model(features), clicked)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if checkpoints.maybe_save(step) and dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
