"""The drop-in functions, beside torch's own."""

import copy
import io
import pickle
import weakref

import numpy as np
import pytest
import stillframe
import torch
import torch.distributed.checkpoint as dcp
from ranks import keepers, rank, run_alone, run_ranks
from stillframe import CheckpointError, StateDictOptions
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint import state_dict as stock
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from training import Job, Net, adamw, assert_same, fsdp2, job_under, local_bytes, seeded

FULL = StateDictOptions(full_state_dict=True, cpu_offload=True, rank0_only=False)
LAYOUTS = ["ddp", "zero", "fsdp2", "fsdp1", "fsdp1_orig"]


def trained(layout, seed=1):
    job = seeded(lambda: job_under(layout), seed)
    job.train(1)
    return job


def whole(job):
    return stillframe.get_state_dict(job.model, job.optimizer, options=FULL)


def set_both(job, state, options=None):
    return stillframe.set_state_dict(
        job.model, job.optimizer, model_state_dict=state[0], optim_state_dict=state[1], options=options
    )


def localised(value):
    if isinstance(value, dict):
        return {key: localised(item) for key, item in value.items()}
    return value.to_local() if isinstance(value, DTensor) else value


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp2_tp"])
def test_getters_agree_with_torchs(layout):
    def run():
        job = trained(layout)
        for flags in (
            {},
            {"full_state_dict": True},
            {"cpu_offload": True},
            {"full_state_dict": True, "cpu_offload": True},
            {"flatten_optimizer_state_dict": True},
        ):
            options = stock.StateDictOptions(**flags)
            ours, theirs = (
                api.get_state_dict(job.model, job.optimizer, options=options) for api in (stillframe, stock)
            )
            assert_same(tuple(map(localised, ours)), tuple(map(localised, theirs)), str(flags))

    run_ranks(2, run)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rank0_only_overrides_either_way_and_offloading_copies(layout):
    def run():
        job = trained(layout)
        for offload, only, expected in (
            (True, None, rank() == 0),
            (False, None, True),
            (True, False, True),
            (False, True, rank() == 0),
        ):
            options = StateDictOptions(full_state_dict=True, cpu_offload=offload, rank0_only=only)
            assert [bool(part) for part in stillframe.get_state_dict(job.model, job.optimizer, options=options)] == [
                expected
            ] * 2
        for options in (FULL, StateDictOptions(cpu_offload=True)):
            state = stillframe.get_state_dict(job.model, job.optimizer, options=options)
            before = copy.deepcopy(tuple(map(localised, state)))
            job.train(2)
            assert_same(tuple(map(localised, state)), before)

    run_ranks(2, run)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"flatten_optimizer_state_dict": True},
        {"full_state_dict": True},
        {"full_state_dict": True, "broadcast_from_rank0": True, "cpu_offload": True},
    ],
    ids=str,
)
def test_what_is_got_can_be_set(layout, flags):
    def run():
        source, target, options = trained(layout), seeded(lambda: job_under(layout), 2), StateDictOptions(**flags)
        state = stillframe.get_state_dict(source.model, source.optimizer, options=options)
        expected, given = whole(source), copy.deepcopy(tuple(map(localised, state)))
        assert tuple(set_both(target, state, options)) == ([], [])
        assert_same(whole(target), expected)
        target.train(2)
        assert_same(tuple(map(localised, state)), given)  # The caller's dict is unchanged, and not shared.

    run_ranks(3, run)


def test_the_optimizers_dict_does_not_keep_the_models_alive():
    def run():
        model, optimizer = whole(trained("fsdp2"))
        weight = weakref.ref(model["embed.weight"])
        del model
        assert weight() is None
        assert optimizer["state"]

    run_ranks(2, run)


def test_a_zero_state_dict_loads_into_a_plain_optimizer():
    def run():
        job = trained("zero")
        state = stillframe.get_optimizer_state_dict(
            job.model, job.optimizer, options=StateDictOptions(True, True, optimizer_keys="index")
        )
        job.optimizer.consolidate_state_dict()
        if rank() == 0:
            torch.save(state, stream := io.BytesIO())
            plain = adamw(Net().parameters())
            plain.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
            assert_same(plain.state_dict()["state"], job.optimizer.state_dict()["state"])

    run_ranks(3, run)


@pytest.mark.parametrize("wrap", [lambda model: model, fsdp2])
def test_a_meta_model_takes_rank_0s_dict(wrap):
    def run():
        source = trained("ddp")
        with torch.device("meta"):
            net = Net()
        job = Job(net := wrap(net), adamw(net.parameters()))
        expected = whole(source)
        set_both(
            job,
            expected if rank() == 0 else ({}, {}),
            StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
        )
        assert_same(whole(job), expected)
        assert net.head.weight is net.embed.weight
        job.train(2)

    run_ranks(2, run)


def test_a_mismatch_raises_on_every_rank_and_changes_nothing():
    def run():
        job, (model, optimizer) = trained("fsdp2"), whole(trained("ddp", 2))
        before = local_bytes(job)
        if rank() == 1:
            optimizer["state"]["module.weight"]["exp_avg"] = torch.zeros(2, 6)
        with pytest.raises(CheckpointError, match=r"module\.weight\.exp_avg .*\[2, 6\]"):
            set_both(job, (model, optimizer))
        model["surplus"] = model.pop("scale")
        with pytest.raises(CheckpointError, match=r"lacks model\.scale; it has, unexpectedly, model\.surplus"):
            stillframe.set_model_state_dict(job.model, model)
        assert local_bytes(job) == before
        assert tuple(stillframe.set_model_state_dict(job.model, model, options=StateDictOptions(strict=False))) == (
            ["scale"],
            ["surplus"],
        )

    run_ranks(2, run)


def test_frozen_parameters_and_submodules_can_be_left_out():
    def run():
        net, options = Net(), StateDictOptions(ignore_frozen_params=True)
        net.blocks.requires_grad_(False)
        state = stillframe.get_model_state_dict(net, options=options)
        assert (
            state.keys()
            == stock.get_model_state_dict(net, options=stock.StateDictOptions(ignore_frozen_params=True)).keys()
        )
        assert tuple(stillframe.set_model_state_dict(net, state, options=options)) == ([], [])
        part = stillframe.get_model_state_dict(
            net, submodules={net.module}, options=StateDictOptions(keep_submodule_prefixes=False)
        )
        assert list(part) == ["weight", "bias"]

    run_alone(run)


def test_a_model_that_overrides_named_parameters_keeps_its_state_dicts_names(folder):
    class Renaming(Net):
        def named_parameters(self, *args, **kwargs):
            return ((name.upper(), parameter) for name, parameter in super().named_parameters(*args, **kwargs))

    def run():
        job = job_under("plain", Renaming)
        job.train(1)
        assert stillframe.parameter_names(job.model)["EMBED.WEIGHT"] == ["embed.weight", "head.weight"]
        assert "module.bias" in whole(job)[1]["state"]

    run_alone(run)


class AppState:
    """The stock recipe."""

    def __init__(self, job, api, **flags):
        self.job, self.api, self.options = job, api, stock.StateDictOptions(**flags)

    def state_dict(self):
        return dict(
            zip(
                ("model", "optim"),
                self.api.get_state_dict(self.job.model, self.job.optimizer, options=self.options),
                strict=True,
            )
        )

    def load_state_dict(self, state):
        self.api.set_state_dict(
            self.job.model,
            self.job.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
            options=self.options,
        )


@pytest.mark.parametrize(
    ("writer", "saved", "reader", "loaded", "flat"),
    [
        ("ours", "fsdp2", "ours", "zero", False),
        ("ours", "zero", "ours", "fsdp1", False),
        ("ours", "fsdp1_orig", "ours", "fsdp2", True),
        ("ours", "fsdp1", "stock", "fsdp2", False),
        ("stock", "fsdp2_tp", "ours", "fsdp2", False),
        ("stock", "ddp", "ours", "fsdp1_orig", True),
    ],
)
def test_changing_the_import_is_the_whole_migration(folder, writer, saved, reader, loaded, flat):
    apis = {"ours": (stillframe, stillframe), "stock": (dcp, stock)}

    def save():
        job = trained(saved)
        state, expected = (
            {"app": AppState(job, apis[writer][1], flatten_optimizer_state_dict=flat), "step": 7},
            whole(job),
        )
        future = apis[writer][0].async_save(state, checkpoint_id=folder)
        job.train(2) if writer == "ours" else None
        future.result()
        return expected

    def load():
        job = seeded(lambda: job_under(loaded), 2)
        state = {"app": AppState(job, apis[reader][1], flatten_optimizer_state_dict=flat), "step": 0}
        apis[reader][0].load(state, checkpoint_id=folder)
        assert state["step"] == 7
        return whole(job)

    expected = run_ranks(2, save)[0]
    assert_same(run_ranks(3, load)[2], expected)
    assert keepers(folder) == []
    assert not any(path.is_dir() for path in folder.iterdir())


def test_restore_reads_stock_dcp_with_its_strides_and_values(folder, tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        return {
            "t": torch.rand(1500, 1001).T,
            "n": {3: np.arange(seed, 9)[::2], "b": b"\xff" * seed, "s": {seed}, "p": (torch.rand(2), seed)},
        }

    def run():
        job = trained("fsdp2")
        model, optimizer = stock.get_state_dict(job.model, job.optimizer)
        dcp.save({"model": model, "optimizer": optimizer, "more": state(1)}, checkpoint_id=tmp_path / "stock")
        fresh = seeded(lambda: job_under("zero"), 2)
        fresh.extra = {"more": state(2)}
        with fresh.checkpointer(folder) as checkpoints:
            assert checkpoints.restore(tmp_path / "stock") == 0
        assert_same(whole(fresh), whole(job))
        assert_same(fresh.extra["more"], state(1))

    run_ranks(2, run)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_stock_checkpoint_runs_no_code_and_stays_in_its_folder(folder, tmp_path):
    def run():
        dcp.save({"x": Touches(tmp_path / "touched"), "t": torch.ones(2)}, checkpoint_id=folder)
        with pytest.raises(CheckpointError, match=r"io\.open would run code"):
            stillframe.load({"x": None}, checkpoint_id=folder)
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        for place in metadata.storage_data.values():
            place.relative_path = "../run/" + place.relative_path
        for content, message in ((metadata, "outside its folder"), (Touches(tmp_path / "touched"), "lacks the field")):
            (folder / ".metadata").write_bytes(pickle.dumps(content))
            with pytest.raises(CheckpointError, match=message):
                stillframe.load({"t": torch.ones(2)}, checkpoint_id=folder)

    run_alone(run)
    assert not (tmp_path / "touched").exists()


def test_save_replaces_a_checkpoint_and_load_checks_before_it_writes(folder):
    def run():
        dcp.save({"old": torch.ones(2)}, checkpoint_id=folder)
        stillframe.save({"a": torch.ones(2), "b": torch.ones(2)}, storage_writer=dcp.FileSystemWriter(folder))
        stillframe.save({"a": torch.full((2,), 5.0), "counts": {1: rank()}}, checkpoint_id=folder)
        state = {"a": torch.zeros(2), "b": torch.zeros(2), "counts": {}}
        with pytest.raises(CheckpointError, match="lacks b"):
            stillframe.load(state, checkpoint_id=folder)
        assert state["a"].tolist() == [0, 0]
        stillframe.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        assert (state["a"].tolist(), state["counts"]) == ([5, 5], {1: rank()})

    run_ranks(2, run)
    assert len({path.name.partition("-")[0] for path in folder.glob("*.distcp")}) == 1


class Rows(torch.Tensor):
    """Row `rank` of a 2 x 4 tensor, by DCP's protocol."""

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size([rank(), 0]), torch.Size([1, 4]))]

    def __create_write_items__(self, name, value):
        data = TensorWriteData(self.__create_chunk_list__()[0], TensorProperties(self.dtype), torch.Size([2, 4]))
        return [WriteItem(MetadataIndex(name), WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor)


def test_sharded_tensors_and_protocol_subclasses_load_as_each_other(folder):
    expected = torch.arange(8.0).view(2, 4)

    def kinds(source):
        by_columns = sharded_tensor.zeros(ChunkShardingSpec(1, ["rank:0/cpu", "rank:1/cpu"]), 2, 4)
        by_columns.local_tensor().copy_(source.chunk(2, 1)[rank()])
        padded = torch.cat([torch.zeros(1, 4), source[rank()][None]])
        padded.global_shape, padded.global_offsets, padded.local_offsets, padded.local_sizes = (
            (2, 4),
            ((rank(), 0),),
            ((1, 0),),
            ((1, 4),),
        )
        return [by_columns, source[rank()][None].clone().as_subclass(Rows), padded]

    def run():
        for saved in kinds(expected):
            stillframe.save({"x": saved}, checkpoint_id=folder)
            for live in (targets := [*kinds(torch.zeros(2, 4)), torch.zeros(2, 4)]):
                stillframe.load({"x": live}, checkpoint_id=folder)
            assert targets[0].local_tensor().tolist() == expected.chunk(2, 1)[rank()].tolist()
            assert targets[1][0].tolist() == targets[2][1].tolist() == expected[rank()].tolist()
            assert_same(targets[3], expected)
        with pytest.raises(CheckpointError, match="'x' has the placement Partial"):
            stillframe.save(
                {"x": DTensor.from_local(expected, init_device_mesh("cpu", (2,)), [Partial()])}, checkpoint_id=folder
            )

    run_ranks(2, run)


def test_a_tensor_larger_than_a_bucket_is_assembled_by_offsets():
    def run():
        expected = torch.arange(2501 * 4001, dtype=torch.int32).view(2501, 4001)
        module = nn.Module()
        module.register_buffer("x", distribute_tensor(expected, init_device_mesh("cpu", (3,)), [Shard(1)]))
        assert torch.equal(stillframe.get_model_state_dict(module, options=FULL)["x"], expected)

    run_ranks(3, run)
