import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torchrec", reason="torchrec runs under the oldest supported torch: see `make test-oldest`")

import stillframe
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from ranks import run_alone, run_ranks, world_size
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim.named_optimizer import _NamedOptimizer
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage
from training import Job, assert_resumes, assert_same, seeded

TABLES = {"a": 13, "b": 7, "small": 5}
FULL = stillframe.StateDictOptions(full_state_dict=True, cpu_offload=True, rank0_only=False)


class Model(nn.Module):
    def __init__(self, device="meta"):
        super().__init__()
        configs = [
            EmbeddingBagConfig(name=n, feature_names=[n], num_embeddings=rows, embedding_dim=16)
            for n, rows in TABLES.items()
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device(device))
        self.dense = nn.Linear(48, 3)

    def forward(self, tokens):
        ids = torch.cat([tokens[:, i] % rows for i, rows in enumerate(TABLES.values())])
        pooled = self.tables(KeyedJaggedTensor.from_lengths_sync(list(TABLES), ids, torch.ones_like(ids)))
        return self.dense(pooled.values()).square().mean()


class DenseUnderFsdp(DataParallelWrapper):
    def wrap(self, dmp, env, device):
        dmp.module.dense = FullyShardedDataParallel(dmp.module.dense, device_id=device)


def job(plan, fused=EmbOptimType.EXACT_ADAGRAD, dense="ddp", kernel="fused"):
    model, last = Model(), world_size() - 1
    sharded = {
        "table": lambda: plans.table_wise(last, compute_kernel=kernel),
        "column": lambda: plans.column_wise([0, last, 0, last], compute_kernel=kernel),
    }[plan]
    sharder = EmbeddingBagCollectionSharder(fused_params={"optimizer": fused, "learning_rate": 0.1})
    by_table = {"a": sharded(), "b": sharded(), "small": plans.data_parallel()}
    tables = plans.construct_module_sharding_plan(model.tables, by_table, sharder, world_size(), world_size(), "cpu")
    wrapper = DenseUnderFsdp() if dense == "fsdp" else None
    model = DistributedModelParallel(
        model, plan=ShardingPlan({"tables": tables}), sharders=[sharder], data_parallel_wrapper=wrapper
    )
    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    if dense == "named":
        named = _NamedOptimizer(parameters, torch.optim.Adam)
        named.zero_grad = named._optimizer.zero_grad  # The inherited one fails.
        return Job(model, [model.fused_optimizer, named])
    combined = CombinedOptimizer([model.fused_optimizer, KeyedOptimizerWrapper(parameters, torch.optim.Adam)])
    return Job(
        model, WarmupOptimizer(combined, [WarmupStage(WarmupPolicy.LINEAR, 9, 0.1)]) if dense == "warmup" else combined
    )


@pytest.mark.parametrize(
    "options",
    [
        {"plan": "table"},
        {"plan": "table", "dense": "fsdp", "fused": EmbOptimType.EXACT_SGD},
        {"plan": "table", "dense": "named"},
        {"plan": "column", "dense": "warmup"},
        {"plan": "column", "fused": EmbOptimType.EXACT_ROWWISE_ADAGRAD},
        {"plan": "column", "kernel": "dense"},
    ],
    ids=str,
)
def test_tables_and_their_state_resume(folder, options):
    assert_resumes(folder, 2, lambda: job(**options))


def train_and_save(folder, options):
    trained = seeded(lambda: job(**options), 1)
    for step in range(3):
        trained.train(step)
    with trained.checkpointer(folder) as checkpoints:
        checkpoints.save(3)
    return stillframe.get_state_dict(trained.model, trained.optimizer, options=FULL)


def restore(folder, options):
    fresh = seeded(lambda: job(**options), 2)
    with fresh.checkpointer(folder) as checkpoints:
        checkpoints.restore()
    state = stillframe.get_state_dict(fresh.model, fresh.optimizer, options=FULL)
    fresh.train(4)
    return state


@pytest.mark.parametrize("kernel", ["fused", "dense"])
@pytest.mark.parametrize(("saved", "loaded"), [("table", "column"), ("column", "table")])
def test_tables_move_between_plans_and_world_sizes(folder, saved, loaded, kernel):
    model, optimizer = run_ranks(2, train_and_save, folder, {"plan": saved, "kernel": kernel})[0]
    assert any(
        value.any() for value in optimizer["state"]["tables.embedding_bags.a.weight"].values() if torch.is_tensor(value)
    )
    for other_model, other_optimizer in run_ranks(
        3, restore, folder, {"plan": loaded, "kernel": kernel, "dense": "fsdp"}
    ):
        assert_same(other_model, model)
        assert_same(other_optimizer["state"], optimizer["state"])

    def into_the_plain_model():
        with Job(plain := Model("cpu")).checkpointer(folder) as checkpoints:
            checkpoints.restore()
        assert_same(model, plain.state_dict())

    run_alone(into_the_plain_model)


def test_row_wise_state_is_averaged_over_column_shards(folder):
    def momentum(results):
        return results[0][1]["state"]["tables.embedding_bags.a.weight"]["a.momentum1"]

    options = {"fused": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    by_shard = momentum(run_ranks(2, train_and_save, folder, options | {"plan": "column"})).view(4, 13)
    assert by_shard.any()
    assert_same(momentum(run_ranks(2, restore, folder, options | {"plan": "table"})), by_shard.mean(0))


@pytest.mark.parametrize("full", [False, True])
def test_state_dicts_go_out_and_in(folder, full):
    def run():
        options = stillframe.StateDictOptions(full_state_dict=full, cpu_offload=True, rank0_only=False)
        source, target = seeded(lambda: job("table"), 1), seeded(lambda: job("column" if full else "table"), 2)
        source.train(1)
        model, optimizer = stillframe.get_state_dict(source.model, source.optimizer, options=options)
        stillframe.set_state_dict(
            target.model, target.optimizer, model_state_dict=model, optim_state_dict=optimizer, options=options
        )
        expected, actual = (
            stillframe.get_state_dict(each.model, each.optimizer, options=FULL) for each in (source, target)
        )
        assert_same((actual[0], actual[1]["state"]), (expected[0], expected[1]["state"]))
        assert stillframe.parameter_names(source.model) == {name: [name] for name, _ in source.model.named_parameters()}

    run_ranks(2, run)


def test_the_example_resumes_under_another_plan(folder):
    script = Path(__file__).parents[2] / "examples" / "recommender.py"
    for ranks, arguments in ((2, ["--steps", "10"]), (1, ["--steps", "20", "--plan", "column_wise"])):
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={ranks}",
            script,
            folder,
            *arguments,
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=110)
        assert result.returncode == 0, result.stderr
    assert "restored step 10" in result.stderr
    assert (folder / "step-20").exists()
