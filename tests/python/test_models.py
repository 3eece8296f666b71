from collections import OrderedDict

import pytest
import stillframe
import torch
import torch.distributed.checkpoint as dcp
from ranks import rank, run_alone, run_ranks
from stillframe import Checkpointer, CheckpointError
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import MixedPrecision
from torch.nn.parallel import DistributedDataParallel
from training import (
    QUIET,
    Block,
    Job,
    Net,
    adamw,
    assert_resumes,
    assert_same,
    fsdp1,
    fsdp2,
    job_under,
    local_bytes,
    seeded,
)

FULL = stillframe.StateDictOptions(full_state_dict=True)


def save(folder, step=1, **state):
    with Checkpointer(folder, config=QUIET, **state) as checkpoints:
        checkpoints.save(step)


def restore(folder, options=None, **state):
    with Checkpointer(folder, config=QUIET, **state) as checkpoints:
        checkpoints.restore(**options or {})
        return checkpoints.last_restore


def data_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.distcp"))


def test_every_dtype_and_kind_of_stride(folder, tmp_path):
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")}

    def tensors(seed):
        torch.manual_seed(seed)
        raw = {
            str(d): torch.randint(2 if d is torch.bool else 256, (3, 4 * d.itemsize), dtype=torch.uint8).view(d)
            for d in dtypes
        }
        return raw | {
            "scalar": torch.rand(()),
            "empty": torch.empty(0, 3),
            "transposed": torch.rand(300, 500).T,
            "sliced": torch.rand(9, 8)[1::2, ::3],
            "expanded": torch.rand(1, 4).expand(3, 4),
            "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "conjugated": torch.rand(3, dtype=torch.complex64).conj(),
        }

    def run():
        saved, live = tensors(1), tensors(2)
        before = {name: (tensor, tensor.stride()) for name, tensor in live.items()}
        save(folder, extra={"all": saved})
        restore(folder, extra={"all": live})
        assert_same(live, saved)
        assert all(live[name] is tensor and tensor.stride() == strides for name, (tensor, strides) in before.items())
        # Stock torch cannot copy the dtypes that are narrower than a byte.
        copyable = {
            n: t
            for n, t in saved.items()
            if not (n.startswith(("torch.int", "torch.uint")) and n[-1] < "8" and n[-2] == "t")
        }
        by_dcp = {"all": {name: torch.empty(t.shape, dtype=t.dtype) for name, t in copyable.items()}}
        dcp.load(by_dcp, checkpoint_id=folder / "step-1", no_dist=True)
        assert_same(by_dcp["all"], copyable)

    run_alone(run)


def test_a_tensor_over_4_gib(folder):
    def run():
        tensor = torch.empty(2, 2**29 + 2**20, dtype=torch.int32)
        marks = tensor.view(-1)[:: 2**18 + 1]
        expected = torch.arange(len(marks), dtype=torch.int32)
        marks.copy_(expected)
        save(folder, extra={"big": tensor})
        for load in (
            lambda: restore(folder, extra={"big": tensor}),
            lambda: dcp.load({"big": tensor}, checkpoint_id=folder / "step-1"),
        ):
            marks.fill_(-1)
            load()
            assert torch.equal(marks, expected)

    try:
        run_ranks(1, run, timeout=220)
    finally:
        for path in folder.rglob("*.distcp"):
            path.unlink()


@pytest.mark.parametrize("layout", ["plain", "ddp", "zero", "fsdp2", "fsdp1", "fsdp1_orig"])
def test_tied_weights_are_stored_once_and_load_under_either_name(folder, layout):
    def tied(first, second):
        model = nn.Sequential(OrderedDict((name, nn.Linear(300, 300, bias=False)) for name in (first, second) if name))
        model[-1].weight = model[0].weight
        return model

    def run():
        plain = seeded(lambda: job_under("plain", lambda: tied("a", "b")), 1)
        plain.model.a.weight.grad = torch.ones(300, 300)
        plain.optimizer.step()
        save(folder, model=plain.model, optimizer=plain.optimizer)
        assert 3 * 300 * 300 * 4 < data_bytes(folder) < 3.3 * 300 * 300 * 4
        for names in (("b", "a"), ("b", None)):
            job = seeded(lambda names=names: job_under(layout, lambda: tied(*names)), 2)
            restore(folder, model=job.model, optimizer=job.optimizer)
            model, optimizer = stillframe.get_state_dict(job.model, job.optimizer, options=FULL)
            assert all(tensor is model["b.weight"] for tensor in model.values())
            assert_same(model["b.weight"], plain.model.a.weight)
            assert_same(optimizer["state"], {"b.weight": plain.optimizer.state[plain.model.a.weight]})

    run_ranks(2, run)


def test_weights_that_were_separate_are_not_silently_tied(folder):
    def run():
        net = Net()
        net.head.weight = nn.Parameter(torch.rand(11, 6))
        save(folder, model=net)
        with pytest.raises(CheckpointError, match=r"model\.embed\.weight and model\.head\.weight are tied here"):
            restore(folder, model=Net())

    run_alone(run)


def test_replicas_are_split_evenly_between_ranks(folder):
    def run():
        torch.manual_seed(0)
        job = job_under("ddp", lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(12))))
        with job.checkpointer(folder) as checkpoints:
            job.model(torch.ones(256)).sum().backward()
            job.optimizer.step()
            checkpoints.save(1)

    run_ranks(3, run)
    share = 4 * 3 * 257 * 256 * 4
    for r in range(3):
        assert share < sum(path.stat().st_size for path in folder.rglob(f"*rank{r}-*.distcp")) < 1.05 * share


class Hooked(nn.Module):
    def __init__(self, value=None):
        super().__init__()
        self.twice = self.once = nn.Linear(2, 2)
        self.norm = nn.BatchNorm1d(2)
        self.value, self.total = value, None
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.register_state_dict_post_hook(self._rename)
        self.register_load_state_dict_pre_hook(self._rename_back)

    @staticmethod
    def _rename(module, state, prefix, metadata):
        state[prefix + "gamma"] = state.pop(prefix + "norm.weight")
        state[prefix + "total"] = module.once.weight.detach().sum()

    @staticmethod
    def _rename_back(module, state, prefix, *rest):
        state[prefix + "norm.weight"] = state.pop(prefix + "gamma")
        module.total = state.pop(prefix + "total").item()

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, state):
        self.value = state


@pytest.mark.parametrize("value", [None, torch.arange(5), {"scales": [torch.ones(2)], 3: ()}])
def test_hooks_and_extra_state_pass_through_wrappers(folder, tmp_path, value):
    def run():
        saved, live = Hooked(value), Hooked(torch.zeros(2))
        nn.init.normal_(saved.norm.weight)
        save(folder, model=DistributedDataParallel(torch.compile(saved, backend="eager")))
        report = restore(folder, model=nn.DataParallel(live))
        assert_same(live.state_dict(), saved.state_dict())
        assert live.total == saved.once.weight.sum().item()
        assert report.untouched == ["model.cache"]
        dcp_to_torch_save(folder / "step-1", tmp_path / "whole.pt")
        assert torch.load(tmp_path / "whole.pt", weights_only=False)["model"].keys() == saved.state_dict().keys()

    run_ranks(1, run)


def test_buffers_that_differ_stay_with_their_rank_or_come_from_the_lowest(folder):
    def run(saving):
        torch.manual_seed(0)
        model = nn.BatchNorm1d(2)
        model.running_mean.fill_(rank() + 5 if saving else -1)
        (save if saving else restore)(folder, model=model)
        return model.running_mean[0].item()

    assert run_ranks(2, run, True) == run_ranks(2, run, False) == [5, 6]
    assert run_ranks(3, run, False) == [5, 5, 5]


@pytest.mark.parametrize("wrap", [lambda model: model, fsdp2])
def test_a_meta_model_is_materialised_with_its_ties_and_its_optimizer(folder, wrap):
    def make():
        with torch.device("meta" if (folder / "step-2").exists() else "cpu"):
            net = Net()
        net = wrap(net)
        return Job(net, adamw(net.parameters()), same_data=True)

    assert_resumes(folder, 2, make)


def test_fsdp1_with_mixed_precision_and_channels_last_resumes_and_exports(folder):
    class Conv(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(3, 5, (2, 3)), nn.Conv2d(5, 7, 2))
            self.to(memory_format=torch.channels_last)

        def forward(self, tokens):
            return super().forward(tokens.expand(1, 3, 4, 5).to(self[0].weight.dtype)).square().mean()

    def make():
        return Job(model := fsdp1(Conv(), mixed_precision=MixedPrecision(torch.bfloat16)), adamw(model.parameters()))

    assert_resumes(folder, 3, make)

    def export():
        expected, job = seeded(Conv, 1).state_dict(), seeded(make, 1)
        assert_same(stillframe.get_model_state_dict(job.model, options=FULL), expected)

    run_ranks(3, export)


@pytest.mark.parametrize(
    ("blocks", "field", "words"), [(1, "unexpected", "has, unexpectedly,"), (3, "missing", "lacks")]
)
def test_other_layers_are_an_error_on_every_rank_or_a_report(folder, blocks, field, words):
    def run():
        save(folder, model=seeded(lambda: fsdp2(Net()), 1))
        job = seeded(lambda: Job(fsdp2(Net(blocks))), 2)
        before, name = local_bytes(job), f"model.blocks.{max(blocks - 1, 1)}.up.weight"
        with pytest.raises(CheckpointError, match=f"{words} {name}"):
            restore(folder, model=job.model)
        assert local_bytes(job) == before
        assert name in getattr(restore(folder, {"strict": False}, model=job.model), field)
        assert local_bytes(job) != before

    run_ranks(2, run)


def test_a_mismatch_on_one_rank_leaves_all_untouched(folder):
    def run():
        save(folder, model=seeded(Block, 1), per_rank={"x": torch.ones(3)})
        job = Job(seeded(Block, 2))
        before = local_bytes(job)
        with pytest.raises(CheckpointError, match=r"x has shape \[4\] here, but was saved with \[3\]"):
            restore(folder, {"strict": False}, model=job.model, per_rank={"x": torch.ones(3 + rank())})
        assert local_bytes(job) == before

    run_ranks(2, run)


def test_another_dtype_needs_cast(folder):
    def run():
        save(folder, extra={"n": torch.tensor([2**40 + 5]), "x": torch.tensor([1.5])})
        live = {"n": torch.zeros(1, dtype=torch.int32), "x": torch.zeros(1, dtype=torch.bfloat16)}
        with pytest.raises(CheckpointError, match=r"n is torch\.int32 here, but was saved as torch\.int64"):
            restore(folder, extra=live)
        restore(folder, {"cast": True}, extra=live)
        assert (live["n"].item(), live["x"].item()) == (5, 1.5)

    run_alone(run)


def test_several_models_and_a_sharded_ema_copy_resume(folder):
    class Pair(Job):
        def loss(self, step):
            with torch.no_grad():
                for average, parameter in zip(
                    self.extra["ema"].parameters(), self.model["a"].parameters(), strict=True
                ):
                    average.lerp_(parameter, 0.5)
                bias = sum(parameter.to_local().sum() for parameter in self.extra["ema"].parameters())
            return sum(model(torch.randint(11, (4, 5))) for model in self.model.values()) + bias

    def make():
        models = {"a": fsdp2(Net()), "b": DistributedDataParallel(Net(1))}
        return Pair(models, [adamw(model.parameters()) for model in models.values()], {"ema": fsdp2(Net())})

    assert_resumes(folder, 2, make)


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"extra": {"t": Opaque()}}, "'t' is a test_models.Opaque, a tensor type that is not supported"),
        (lambda: {"extra": {"t": torch.eye(2).to_sparse()}}, "'t' is a sparse"),
        (lambda: {"model": nn.LazyLinear(3)}, "'model.weight' belongs to a lazy module"),
        (
            lambda: {"model": type("Engine", (nn.Module,), {"__module__": "deepspeed.runtime"})()},
            "deepspeed.runtime.Engine is not",
        ),
        (lambda: {"model": [nn.Linear(1, 1), nn.Linear(1, 1)]}, "two modules in the list both have"),
        (lambda: {"extra": {"model": {}}}, "reserved"),
        (lambda: {"extra": {"epoch": 3}}, "cannot be restored in place"),
        (lambda: {"model": nn.Linear(1, 1).state_dict()}, "model must be a module"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(folder, make, message):
    def run():
        with pytest.raises(CheckpointError, match=message):
            Checkpointer(folder, **make())

    run_alone(run)
    assert not folder.exists()
