"""Every layout resumes, and a checkpoint from any layout loads under any other."""

import pytest
import stillframe
import torch
import torch.distributed.checkpoint as dcp
from ranks import rank, run_alone, run_ranks
from stillframe import StateDictOptions
from torch.distributed.checkpoint import state_dict as stock
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from training import WRAPPERS, Net, assert_resumes, assert_same, job_under, seeded

SIZES = {"plain": 0, "hsdp": 4, "fsdp2_tp": 4, "fsdp1_hybrid": 4, "ddp": 3, "zero": 3, "fsdp1": 3}
MATRIX = [layout for layout in WRAPPERS if "compile" not in layout]
EVERYWHERE = StateDictOptions(full_state_dict=True, cpu_offload=True, rank0_only=False, optimizer_keys="index")


@pytest.mark.parametrize("layout", WRAPPERS)
def test_resumes_bit_for_bit(folder, layout):
    assert_resumes(folder, SIZES.get(layout, 2), lambda: job_under(layout))


def trained_plain_job():
    job = seeded(lambda: job_under("plain"), 1)
    for step in range(2):
        job.train(step)
    return job


@pytest.fixture(scope="module")
def reference():
    """The state of an unwrapped model and optimizer, from torch's own methods."""

    def state():
        job = trained_plain_job()
        return job.model.state_dict(), job.optimizer.state_dict()

    return run_alone(state)


@pytest.fixture(scope="module")
def saved_under_each(tmp_path_factory, reference):
    root = tmp_path_factory.mktemp("layouts")

    def save(size):
        for layout in MATRIX:
            job = seeded(lambda layout=layout: job_under(layout), 5)
            stillframe.set_state_dict(
                job.model, job.optimizer, model_state_dict=reference[0], optim_state_dict=reference[1]
            )
            with job.checkpointer(root / f"{layout}-{size}") as checkpoints:
                checkpoints.save(7)

    for size in (1, 2, 3, 4):
        run_ranks(size, save, size)
    return sorted(root.iterdir())


def test_every_layout_writes_the_plain_models_state(saved_under_each, reference, tmp_path):
    """Read by stock DCP, so that a fault in saving cannot hide behind the same fault in loading."""

    def read():
        names = [name for name, _ in Net().named_parameters()]
        for run in saved_under_each:
            dcp_to_torch_save(run / "step-7", tmp_path / "whole.pt")
            whole = torch.load(tmp_path / "whole.pt", weights_only=False)
            assert_same(whole["model"], reference[0], run.name)
            assert_same(
                whole["optimizer"]["state"], {names[i]: state for i, state in reference[1]["state"].items()}, run.name
            )
            assert whole["optimizer"]["param_groups"] == [reference[1]["param_groups"][0] | {"params": names}]

    run_alone(read)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_checkpoint_loads_under_every_layout(saved_under_each, reference, folder, size):
    def restore():
        for i, layout in enumerate(MATRIX):
            job = seeded(lambda layout=layout: job_under(layout), 6)
            blank = stillframe.get_model_state_dict(job.model, options=EVERYWHERE)
            with job.checkpointer(folder) as checkpoints:
                # Each pair of layouts meets at every size, with the saver's size taking turns.
                for j in range(len(MATRIX)):
                    run = saved_under_each[4 * j + (i + j + size) % 4]
                    stillframe.set_model_state_dict(job.model, blank)
                    getattr(job.optimizer, "optim", job.optimizer).state.clear()
                    assert checkpoints.restore(run) == 7
                    state = stillframe.get_state_dict(job.model, job.optimizer, options=EVERYWHERE)
                    assert_same(state, reference, f"{run.name} under {layout}")
            job.train(8)

    run_ranks(size, restore, timeout=220)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp2_tp"])
def test_the_stock_recipe_loads_a_checkpoint(saved_under_each, reference, layout):
    def load():
        job = seeded(lambda: job_under(layout), 3)
        model, optimizer = stock.get_state_dict(job.model, job.optimizer)
        dcp.load(
            {"model": model, "optimizer": optimizer}, checkpoint_id=saved_under_each[0].parent / "fsdp1-3" / "step-7"
        )
        stock.set_state_dict(job.model, job.optimizer, model_state_dict=model, optim_state_dict=optimizer)
        assert_same(stillframe.get_state_dict(job.model, job.optimizer, options=EVERYWHERE), reference)

    run_ranks(2, load)


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1", "fsdp1_orig", "fsdp1_grad_op"])
def test_a_save_or_restore_may_follow_an_evaluation_pass(folder, layout):
    def run():
        job = seeded(lambda: job_under(layout), 1)
        job.train(1)

        def evaluate():
            torch.manual_seed(rank())
            with torch.no_grad():
                return job.loss(0).item()

        with job.checkpointer(folder) as checkpoints:
            at_save = evaluate()
            checkpoints.save(1)
            job.train(2)
            assert evaluate() != at_save
            checkpoints.restore()
            assert evaluate() == at_save
            job.loss(3)  # With gradients on, and no backward pass.
            checkpoints.restore()
            assert evaluate() == at_save

    run_ranks(2, run)


@pytest.mark.parametrize("layout", WRAPPERS)
def test_parameter_names_are_the_plain_models(layout):
    def names():
        model = job_under(layout).model
        before = [name for name, _ in model.named_parameters()]
        mapping = stillframe.parameter_names(model)
        assert list(mapping) == before == [name for name, _ in model.named_parameters()]
        plain = Net()
        assert sorted(name for group in mapping.values() for name in group) == sorted(
            dict(plain.named_parameters(remove_duplicate=False))
        )
        assert list(stillframe.get_model_state_dict(model)) == list(plain.state_dict())

    run_ranks(2, names)
