import pytest
import stillframe
import torch
from ranks import rank, run_alone, run_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from training import Block, Job, Net, adamw, assert_resumes, assert_same, fsdp2, job_under, seeded


class Factored(torch.optim.Optimizer):
    """Like Adafactor, it keeps one number for each row and one for each column."""

    def __init__(self, parameters):
        super().__init__([p for p in parameters if p.dim() == 2 and len(p) > 1], {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            for key, dim in (("rows", 1), ("columns", 0)):
                squares = parameter.grad.square().sum(dim, keepdim=True)
                if isinstance(squares, DTensor) and dim == 0:
                    squares = squares.redistribute(placements=[Replicate()])
                state[key] = state.get(key, 1) + squares
            parameter.sub_(parameter.grad / (state["rows"] * state["columns"]))


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.5),
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "tensor_lr": lambda p: torch.optim.Adam(p, lr=torch.tensor(0.01), amsgrad=True, foreach=False),
    "nadam": torch.optim.NAdam,
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
    "muon": lambda p: torch.optim.Muon([q for q in p if q.dim() == 2 and len(q) > 1]),
}


@pytest.mark.parametrize("layout", ["plain", "fsdp2"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_resumes(folder, name, layout):
    if (name, layout) == ("adafactor", "fsdp2"):  # torch's own cannot step on sharded matrices.
        name = "factored"
    assert_resumes(
        folder, 0 if layout == "plain" else 2, lambda: job_under(layout, Net, OPTIMIZERS.get(name, Factored))
    )


def test_lbfgs_resumes(folder):
    class WithClosure(Job):
        def train(self, step):
            def closure():
                self.optimizer.zero_grad()
                loss = self.loss(step)
                loss.backward()
                return loss

            return self.optimizer.step(closure).item()

    assert_resumes(
        folder, 0, lambda: WithClosure(net := Net(), torch.optim.LBFGS(net.parameters(), 0.1, 3), same_data=True)
    )


def test_sparse_adam_resumes(folder):
    class Table(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens).square().mean()

    assert_resumes(folder, 3, lambda: job_under("ddp", lambda: Table(11, 3, sparse=True), torch.optim.SparseAdam))


@pytest.mark.parametrize("layout", ["plain", "fsdp2", "zero", "fsdp1"])
def test_saving_before_the_first_step_changes_nothing(folder, layout):
    assert_resumes(folder, 2, lambda: job_under(layout), save_at=0, steps=2)


class LateBloomer(Job):
    def train(self, step):
        self.model.blocks[0].requires_grad_(step > 3)
        self.model.blocks[1].requires_grad_(step in (1, 5))
        return super().train(step)


def test_state_that_comes_late_stays_absent_and_frozen_state_is_kept(folder):
    def make():
        return LateBloomer(net := Net(), adamw(net.parameters()))

    assert_resumes(folder, 0, make)

    def check():
        job = make()
        for step in (4, 5):
            job.train(step)
        job.loss(0).backward()  # Gradients exist at the restore.
        with job.checkpointer(folder) as checkpoints:
            checkpoints.restore()
        assert job.model.blocks[0].up.weight not in job.optimizer.state
        assert job.optimizer.state[job.model.blocks[1].up.weight]["step"] == 1

    run_alone(check)


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.003})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["count"] = state.get("count", 0) + 1
            master = state.setdefault("master", parameter.float())
            parameter.copy_(master.sub_(parameter.grad.float() / state["count"], alpha=0.003))


class CountsOutsideItsState(MasterWeights):
    calls = 0

    def step(self):
        self.calls += 1
        for _ in range(self.calls):
            super().step()

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        super().load_state_dict(state)


@pytest.mark.parametrize("layout", ["plain", "fsdp2", "fsdp1"])
@pytest.mark.parametrize("kind", [MasterWeights, CountsOutsideItsState])
def test_master_weights_come_back_as_fp32(folder, kind, layout):
    assert_resumes(folder, 2, lambda: job_under(layout, lambda: Net().bfloat16(), kind))


class Scheduled(Job):
    def train(self, step):
        loss = super().train(step)
        self.extra["scheduler"].step()
        self.optimizer.param_groups[1].setdefault("seen", []).append(step)
        return loss, repr([{k: v for k, v in sorted(g.items()) if k != "params"} for g in self.optimizer.param_groups])


def test_group_keys_empty_groups_and_integer_keys_are_restored(folder):
    def make():
        net = Net()
        lr = torch.rand(()).item() / 10
        groups = [[], net.blocks.parameters(), [], [net.embed.weight], []]
        optimizer = adamw([{"params": group, "lr": lr * i} for i, group in enumerate(groups)])
        return Scheduled(net, optimizer, {"scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])})

    assert_resumes(folder, 0, make)


@pytest.mark.parametrize("overlap", [False, True])
def test_two_optimizers_each_have_their_own_state(folder, overlap):
    def make():
        net = fsdp2(Net())
        first = net.parameters() if overlap else net.embed.parameters()
        return Job(net, [adamw(first), torch.optim.Adam(net.blocks.parameters(), lr=0.1, betas=(0.5, 0.6))])

    assert_resumes(folder, 2, make)


def test_a_parameter_outside_the_model_resumes(folder):
    class Tempered(Job):
        def loss(self, step):
            return super().loss(step) * self.optimizer.param_groups[0]["params"][-1].exp()

    assert_resumes(folder, 0, lambda: Tempered(net := Net(), adamw([*net.parameters(), nn.Parameter(torch.rand(()))])))


def stages(numbers):
    return nn.ModuleDict({str(i): Block() for i in numbers})


def stage_job(numbers):
    """Each stage has its own optimizer, and its own learning rate."""
    parts = [stages([i]) for i in numbers]
    return Job(
        parts, [torch.optim.AdamW(part.parameters(), lr=0.1 * (i + 1)) for i, part in zip(numbers, parts, strict=True)]
    )


def stage_state(job):
    return {
        name: (parameter.detach(), optimizer.state[parameter], optimizer.param_groups[0]["lr"])
        for part, optimizer in zip(job.model, job.optimizer, strict=True)
        for name, parameter in part.named_parameters()
    }


def test_pipeline_stages_keep_their_groups_under_any_split(folder):
    def save():
        job = stage_job([[0], [1, 2]][rank()])
        for part, optimizer in zip(job.model, job.optimizer, strict=True):
            sum(block(torch.rand(6)).sum() for block in part.values()).backward()
            optimizer.step()
        with job.checkpointer(folder) as checkpoints:
            checkpoints.save(1)
        return stage_state(job)

    def restore(split):
        job = stage_job(split[rank()])
        for optimizer in job.optimizer:
            optimizer.param_groups[0]["lr"] = 7.0
        with job.checkpointer(folder) as checkpoints:
            checkpoints.restore()
        return stage_state(job)

    def merged(results):
        return {name: state for result in results for name, state in result.items()}

    saved = merged(run_ranks(2, save))
    for split in ([[0], [1, 2]], [[2, 1], [0]], [[0], [1], [2]], [[0, 1, 2]]):
        assert_same(merged(run_ranks(len(split), restore, split)), saved)

    def into_one_group():
        job = Job(model := stages([0, 1, 2]), adamw(model.parameters()))
        with job.checkpointer(folder) as checkpoints, pytest.raises(stillframe.CheckpointError, match="differ in lr"):
            checkpoints.restore()

    run_alone(into_one_group)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1_orig"])
def test_state_of_a_flat_parameter_resumes_only_under_its_layout(folder, layout):
    def under(name):
        return job_under(name, make_optimizer=torch.optim.Adafactor)

    assert_resumes(folder, 2, lambda: under(layout))

    def elsewhere(name):
        refusal = pytest.raises(stillframe.CheckpointError, match=r"state of embed\.weight belongs to a flat parameter")
        with seeded(lambda: under(name), 1).checkpointer(folder) as checkpoints, refusal:
            checkpoints.restore()

    run_ranks(3, elsewhere, layout)
    run_ranks(2, elsewhere, "ddp")


def test_factors_move_between_plain_and_fsdp2(folder):
    full = stillframe.StateDictOptions(full_state_dict=True)

    def run(layout):
        job = job_under(layout, Block, Factored)
        with job.checkpointer(folder) as checkpoints:
            step = checkpoints.restore()
            before = stillframe.get_optimizer_state_dict(job.model, job.optimizer, options=full)
            before = {
                name: {key: value.clone() for key, value in state.items()} for name, state in before["state"].items()
            }
            for parameter in job.model.parameters():
                parameter.grad = parameter.detach().cos()
            job.optimizer.step()
            checkpoints.save(step + 1)
        return before, stillframe.get_optimizer_state_dict(job.model, job.optimizer, options=full)["state"]

    plain, sharded, again = run_alone(run, "plain"), run_ranks(2, run, "fsdp2")[0], run_alone(run, "plain")
    assert plain[1]["up.weight"]["rows"].shape == (17, 1)
    assert_same(sharded[0], plain[1])
    assert_same(again[0], sharded[1])
