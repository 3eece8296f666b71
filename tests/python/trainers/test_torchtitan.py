from pathlib import Path

import pytest

import titan_on_cpu  # isort: skip  # It must come before the rest of torchtitan.
from jobs import QUIET, die_together, freeze_keeper, keeper_frozen_at_first, listing, tail
from ranks import KILLED, run_alone, run_ranks, wait_until
from stillframe import CheckpointError
from stillframe.torchtitan import CheckpointManager
from torchtitan.components.checkpointer import CheckpointManager as Stock
from torchtitan.components.optim import EMA
from torchtitan.config import ConfigLoader
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def build(folder, attach=True, parallelism=None, ema=False, **saving):
    config = llama3_debugmodel(8, parallelism=ParallelismConfig(**parallelism or {}))
    config.model.layers = config.model.layers[:2]
    config.training.steps = 8
    config.optim.ema = EMA.Config(decays=[0.5]) if ema else None
    saving = {"interval": 2} | saving
    config.checkpointer = CheckpointManager.Config(stillframe=QUIET, **saving) if attach else Stock.Config(**saving)
    return titan_on_cpu.build(config, folder)


def train(folder, before=None, **options):
    trainer, losses = build(folder, **options), {}
    engine, step = trainer.engine, trainer.train_step

    def recorded(batches):
        (before or {}).get(engine.num_completed_steps + 1, lambda: None)()
        step(batches)
        losses[engine.num_completed_steps] = engine.loss.item()

    trainer.train_step = recorded
    trainer.train()
    if engine.optim.ema:
        losses[99] = sum(each.to_local().sum().item() for each in engine.optim.ema.state_dict().values())
    trainer.close()
    return losses


def checksums(engine):
    """Of whole tensors, so that they are the same under any layout."""
    (model,), (optimizer,) = engine.model_parts, engine.optim.optimizers
    tensors = [*model.parameters(), *(optimizer.state[each]["exp_avg"] for each in model.parameters())]
    return [getattr(each, "full_tensor", each.detach)().double().sum().item() for each in tensors]


@pytest.mark.parametrize(
    "options",
    [{"ema": True}, {"parallelism": {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}, "ema": True}],
    ids=["FSDP2", "pipeline"],
)
def test_killed_while_the_keeper_writes_it_resumes_with_the_same_losses(folder, options):
    saved = folder / "checkpoint"

    def freeze():
        wait_until((saved / "step-4").exists)
        freeze_keeper(folder)

    expected = run_ranks(2, lambda: train(folder.with_name("stock"), attach=False, keep_latest_k=2, **options))
    assert run_ranks(2, lambda: train(folder, {6: freeze, 8: die_together}, keep_latest_k=2, **options)) == [KILLED] * 2
    assert listing(saved) == ["step-2", "step-4"], "they stay until the new one is whole"
    with keeper_frozen_at_first(folder):
        assert run_ranks(2, lambda: train(folder, keep_latest_k=2, **options)) == [tail(each, 7) for each in expected]
    assert listing(saved) == listing(folder.with_name("stock") / "checkpoint")


def test_it_resumes_at_another_world_size(folder):
    def save():
        trainer = build(folder, last_save_model_only=False, interval=2, keep_latest_k=2)
        trainer.train()
        trainer.close()
        return checksums(trainer.engine)

    def resume(**options):
        engine = build(folder, **options).engine
        engine.load_checkpoint()
        engine.close()
        return engine.num_completed_steps, checksums(engine)

    def alone():
        with pytest.raises(CheckpointError, match=r"data-parallel degree.*exclude_from_loading"):
            resume()
        return resume(exclude_from_loading=["dataloader"])

    expected = run_ranks(2, save)[0]
    assert listing(folder / "checkpoint") == ["step-6", "step-8"]
    assert run_ranks(1, alone) == [(8, expected)]


def test_it_resumes_from_torchtitans_own_checkpoint_and_then_keeps_its_data_order_on_more_ranks(folder):
    expected = run_ranks(1, lambda: train(folder, attach=False))[0]
    assert run_ranks(1, lambda: train(folder, load_step=4))[0] == tail(expected, 5)
    assert (folder / "checkpoint/step-6/manifest.json").exists()
    split = {"tensor_parallel_degree": 2}
    resumed = run_ranks(2, lambda: train(folder, load_step=6, parallelism=split))[0]
    assert resumed == pytest.approx(tail(expected, 7), rel=1e-4)


def test_what_is_not_supported_is_refused(folder):
    def run():
        for config, match in (
            (CheckpointManager.Config(folder="gs://bucket/run"), "is a URL"),
            (CheckpointManager.Config(stillframe={"save": {"every_steps": 1}}), "the trainer decides"),
        ):
            with pytest.raises(CheckpointError, match=match):
                config.build(base_folder=str(folder))

    run_alone(run)


def test_the_example_trains(folder, monkeypatch):
    def run():
        trainer = titan_on_cpu.build(ConfigLoader().load(["--module=with_torchtitan", "--config=llama3_debug"]), folder)
        trainer.train()
        trainer.close()

    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    run_ranks(2, run)
    assert (folder / "checkpoint/step-8/manifest.json").exists()
