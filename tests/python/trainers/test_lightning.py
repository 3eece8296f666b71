import os
import shutil
import subprocess

import lightning.pytorch as pl
import pytest
import stillframe.lightning
import torch
from jobs import (
    QUIET,
    as_under_torchrun,
    die_together,
    freeze_keeper,
    keeper_frozen_at_first,
    listing,
    loss_of,
    mean_of_ranks,
    network,
    samples,
    tail,
)
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from ranks import KILLED, rank, run_alone, run_ranks, wait_until, world_size
from stillframe import CheckpointError
from stillframe import _trainers_chores as chores
from stillframe._runtime import KEEPER
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader


class Module(pl.LightningModule):
    def __init__(self, dropout=0.2, zero=False):
        super().__init__()
        self.save_hyperparameters()
        self.layers = network(dropout)
        self.losses, self.before = {}, {}

    def configure_model(self):
        if self._trainer and isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, _):
        self.before.get(self.global_step + 1, lambda: None)()
        loss = loss_of(self.layers, batch)
        self.losses[self.global_step + 1] = mean_of_ranks(loss)
        return loss

    def validation_step(self, batch, _):
        self.log("loss", loss_of(self.layers, batch), sync_dist=True)

    def configure_optimizers(self):
        if self.hparams.zero:
            optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class FsdpOnCpu(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


STRATEGIES = {
    "ddp": DDPStrategy,
    "fsdp1": FsdpOnCpu,
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=world_size(), tensor_parallel_size=1),
}


def make(callbacks, attach=True, strategy="ddp", package=pl, redistribute=None, **arguments):
    as_under_torchrun()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = package.Trainer(
        accelerator="cpu",
        devices=world_size(),
        strategy=STRATEGIES[strategy]() if world_size() > 1 else "auto",
        callbacks=callbacks,
        **quiet | {"max_epochs": 3} | arguments,
    )
    if attach:
        stillframe.lightning.attach(trainer, config=QUIET, redistribute=redistribute)
    return trainer


def loader(kind=StatefulDataLoader, shuffle=True, **options):
    """Four steps an epoch, at any world size."""
    sampler = DistributedSampler(samples(32), world_size(), rank(), shuffle)
    return kind(samples(32), 8 // world_size(), sampler=sampler, **options)


def fit(folder, resume=None, before=None, module=Module, data=loader, validate=False, saving=None, **options):
    model = module()
    model.before = before or {}
    trainer = make([ModelCheckpoint(folder, **saving or {})], **options)
    trainer.fit(model, data(), loader(DataLoader, False) if validate else None, ckpt_path=resume)
    return model.losses


@pytest.mark.parametrize(
    ("every", "options"),
    [
        (3, {}),
        (4, {}),
        (None, {"validate": True, "data": lambda: loader(DataLoader)}),
        (3, {"data": lambda: loader(num_workers=2), "module": lambda: Module(zero=True)}),
        (3, {"strategy": "fsdp1"}),
        (3, {"strategy": "fsdp2"}),
    ],
    ids=["mid-epoch", "last batch", "after validation", "workers and ZeRO", "fsdp1", "fsdp2"],
)
def test_killed_while_the_keeper_writes_it_resumes_with_the_same_losses(folder, every, options):
    saving, every = {"every_n_train_steps": every, "save_last": True, "filename": "{step}"}, every or 4

    def freeze():
        wait_until((folder / "last.ckpt").exists)
        freeze_keeper(folder)

    expected = run_ranks(2, lambda: fit(folder, attach=False, saving={"save_top_k": 0}, **options))[0]
    before = {2 * every: freeze, 2 * every + 2: die_together}
    assert run_ranks(2, lambda: fit(folder, None, before, saving=saving, **options)) == [KILLED] * 2
    assert listing(folder) == ["last.ckpt", f"step={every}.ckpt"], "they stay until the new ones are whole"
    with keeper_frozen_at_first(folder):
        assert run_ranks(2, lambda: fit(folder, "last", saving=saving, **options))[0] == tail(expected, 2 * every + 1)
    assert listing(folder) == ["last.ckpt", "step=12.ckpt"]
    subprocess.run([KEEPER, "verify", folder / "last.ckpt"], check=True)
    assert [name for name in os.listdir(folder) if name.startswith(".")] == [".stillframe"]


class Counting:
    """A loader whose position means the same at any world size."""

    done = 0

    def __len__(self):
        return 4

    def __iter__(self):
        for batch in samples(32).view(4, 8, 8)[self.done % 4 :]:
            self.done += 1
            yield batch[rank() :: world_size()]

    def state_dict(self):
        return {"done": self.done, "rank": rank()}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize(("strategy", "ranks"), [("fsdp2", 0), ("ddp", 4)])
def test_it_resumes_at_another_world_size(folder, strategy, ranks):
    def first_ranks(name, states):
        assert (name, [state["rank"] for state in states]) == ("loader", [0, 1])
        return states[0]

    def resume():
        with pytest.raises(CheckpointError, match=r"'loader' was saved by 2 ranks.*redistribute=f"):
            fit(folder.with_name("other"), folder / "step=6.ckpt", **options)
        return fit(folder.with_name("other"), folder / "step=6.ckpt", redistribute=first_ranks, **options)

    options = {"module": lambda: Module(dropout=0), "data": Counting}
    saving = {"every_n_train_steps": 6, "save_top_k": -1, "filename": "{step}"}
    expected = run_ranks(2, lambda: fit(folder, saving=saving, strategy=strategy, **options))[0]
    assert run_ranks(ranks, resume)[0] == pytest.approx(tail(expected, 7), rel=1e-4)


def test_four_ranks_sum_in_the_same_order_after_a_resume(folder):
    saving = {"every_n_train_steps": 3, "save_top_k": -1, "filename": "{step}"}
    expected = run_ranks(4, lambda: fit(folder, saving=saving))[0]
    assert run_ranks(4, lambda: fit(folder, folder / "step=3.ckpt", saving=saving))[0] == tail(expected, 4)


def test_it_resumes_from_lightnings_own_checkpoint(folder):
    options = {"module": lambda: Module(dropout=0), "data": lambda: loader(DataLoader, False)}
    saving = {"save_last": True}
    expected = run_ranks(2, lambda: fit(folder.with_name("whole"), attach=False, **options))[0]
    run_ranks(2, lambda: fit(folder, saving=saving, attach=False, max_epochs=1, **options))
    assert (folder / "last.ckpt").is_file()
    assert run_ranks(2, lambda: fit(folder, "last", saving=saving, **options))[0] == tail(expected, 5)
    assert listing(folder) == ["epoch=2-step=12.ckpt", "last.ckpt"]
    assert stillframe.lightning.read_checkpoint(folder / "last.ckpt")["global_step"] == 12


@pytest.mark.parametrize("last", [True, "link"])
def test_top_k_last_and_best_are_as_in_lightning(folder, last):
    def run(where, attach):
        # The highest losses are the first, so the best checkpoints must outlive newer ones.
        best = ModelCheckpoint(where / "best", monitor="loss", mode="max", save_top_k=2, save_last=last)
        weights = ModelCheckpoint(where / "weights", "same", save_weights_only=True, save_top_k=-1, every_n_epochs=2)
        newest = ModelCheckpoint(where / "newest")
        trainer = make([best, newest, weights], attach, max_epochs=4)
        trainer.fit(Module(), loader(), loader(DataLoader, False))
        steps = {
            str(path.relative_to(where)): (stillframe.lightning.read_checkpoint if attach else torch.load)(path)
            for path in where.glob("*/*.ckpt")
        }
        found = {
            name: (saved["global_step"], {key: value.tolist() for key, value in saved["state_dict"].items()})
            for name, saved in steps.items()
        }
        return found, trainer.validate(dataloaders=loader(DataLoader, False), ckpt_path="best", verbose=False)

    ours = run_ranks(2, run, folder, True)
    assert ours == run_ranks(2, run, folder.with_name("stock"), False)
    assert len(ours[0][0]) == 5


class Editing(Module):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["layers.0.bias"]
        checkpoint["note"] = {"table": torch.arange(5000.0), "text": "kept"}

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["note"]["table"].sum() == 4999 * 2500 and checkpoint["note"]["text"] == "kept"
        assert "layers.0.bias" not in checkpoint["state_dict"]
        checkpoint["state_dict"]["layers.0.bias"] = torch.ones(40)


def test_hooks_and_weight_averaging_see_the_same_dict_as_in_lightning(folder):
    def run(where, attach):
        for epochs, resume in ((1, None), (2, "last")):
            model = Editing(dropout=0) if not averaged else Module(dropout=0)
            callbacks = [ModelCheckpoint(where, save_last=True), *([WeightAveraging()] if averaged else [])]
            make(callbacks, attach, max_epochs=epochs).fit(model, loader(DataLoader, False), ckpt_path=resume)
        loaded = stillframe.lightning.load_from_checkpoint(type(model), where / "last.ckpt")
        return model.losses, dict(loaded.hparams), [parameter.tolist() for parameter in loaded.parameters()]

    for averaged in (False, True):
        ours = run_ranks(2, run, folder / f"ours-{averaged}", True)
        assert ours == run_ranks(2, run, folder / f"stock-{averaged}", False)
        assert list(ours[0][0]) == [5, 6, 7, 8]


def test_direct_saves_the_tuner_and_the_other_package_name(folder):
    import pytorch_lightning

    def run():
        trainer, model = make([], enable_checkpointing=False, default_root_dir=folder), Module()
        model.lr, weights = 0.01, model.layers[0].weight.clone()
        pl.tuner.Tuner(trainer).lr_find(model, loader(DataLoader), num_training=5, update_attr=False)
        assert torch.equal(model.layers[0].weight, weights) and listing(folder) == []

        def save(*_):
            if trainer.global_step == 6:
                trainer.save_checkpoint(folder / "during.ckpt")
                assert (folder / "during.ckpt/manifest.json").exists()

        trainer.callbacks.append(pl.callbacks.LambdaCallback(on_train_batch_end=save))
        trainer.fit(model, loader())
        trainer.save_checkpoint(folder / "after.ckpt")
        loaded = stillframe.lightning.load_from_checkpoint(Module, folder / "after.ckpt")
        assert torch.equal(loaded.layers[0].weight, model.layers[0].weight)

        class Other(pytorch_lightning.LightningModule):
            training_step, configure_optimizers = Module.training_step, Module.configure_optimizers

        other = Other()
        other.layers, other.losses, other.before, other.hparams.zero = network(), {}, {}, False
        callbacks = [pytorch_lightning.callbacks.ModelCheckpoint(folder / "other")]
        make(callbacks, package=pytorch_lightning).fit(other, loader(), ckpt_path=folder / "during.ckpt")
        return list(other.losses), listing(folder / "other")

    assert run_alone(run) == ([7, 8, 9, 10, 11, 12], ["epoch=2-step=12.ckpt"])


def test_a_damaged_or_foreign_checkpoint_is_named(folder):
    def run():
        fit(folder, max_epochs=1, saving={"filename": "a"})
        stillframe.save({"weight": torch.ones(1)}, checkpoint_id=folder / "foreign.ckpt")
        with pytest.raises(CheckpointError, match="not Lightning's"):
            fit(folder, folder / "foreign.ckpt")
        for pattern in ("*.distcp", "lightning.pt"):
            damaged = shutil.copytree(folder / "a.ckpt", folder / "damaged.ckpt", dirs_exist_ok=True)
            for data in damaged.glob(pattern):
                data.write_bytes(b"\1" * data.stat().st_size)
            with pytest.raises(CheckpointError, match="is damaged"):
                fit(folder, damaged)

    run_alone(run)


def test_a_note_from_another_folder_deletes_nothing_outside_the_run(folder):
    def run():
        fit(folder, max_epochs=1, saving={"filename": "a"})
        (outside := folder.with_name("outside")).touch()
        (inside := folder / "inside").touch()
        proof = folder / "a.ckpt/lightning.pt"
        for path in (outside, inside):
            chores.write_down(chores.removal(path), proof, proof.read_bytes())
        fit(folder, folder / "a.ckpt", max_epochs=1)
        return outside.exists(), inside.exists()

    assert run_alone(run) == (True, False)


def test_what_is_not_supported_is_refused_at_attach(folder):
    class OwnFiles(TorchCheckpointIO):
        pass

    def run():
        deepspeed = make([], False)
        deepspeed._accelerator_connector.strategy = object.__new__(DeepSpeedStrategy)  # DeepSpeed is not installed.
        for trainer, match in (
            (Module(), "takes a Lightning Trainer"),
            (make([]), "already attached"),
            (deepspeed, "DeepSpeedStrategy is not supported"),
            (make([], False, plugins=[OwnFiles()]), "OwnFiles would be bypassed"),
            (make([ModelCheckpoint("memory://run")], False), "is a URL"),
        ):
            with pytest.raises(CheckpointError, match=match):
                stillframe.lightning.attach(trainer)

    run_alone(run)
