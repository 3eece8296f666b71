"""Unchanged data is shared between checkpoints, and checkpoints under names of their own."""

import shutil

import pytest
import stillframe
import torch
from commands import report
from counting import Counting
from ranks import KILLED, die, rank, run_alone, run_ranks
from stillframe import CheckpointError
from system import fail_system_calls
from test_damage import flip
from torch import nn
from training import WRAPPERS, Job, adamw, barrier, job_under, local_bytes, seeded


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Embedding(2000, 1500).requires_grad_(False)
        self.adapter = nn.Linear(1500, 20)

    def forward(self, tokens):
        return self.adapter(self.base(tokens)).square().mean()


def frozen_job(layout="plain"):
    model = WRAPPERS[layout](Adapted())
    return Job(model, adamw([p for p in model.parameters() if p.requires_grad]))


def train(folder, steps, layout="plain", seed=1, **config):
    job = seeded(lambda: frozen_job(layout), seed)
    handles = []
    with job.checkpointer(folder, **config) as checkpoints:
        checkpoints.restore()
        for step in steps:
            job.train(step)
            handles.append(checkpoints.save(step))
    return [handle.stats.written_bytes < handle.stats.bytes / 4 for handle in handles], local_bytes(job)


def base_file(checkpoint):
    return max(checkpoint.glob("*.distcp"), key=lambda path: path.stat().st_size)


def copies(folder):
    return {int(path.name[5:]): base_file(path).stat().st_ino for path in folder.glob("step-*")}


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_from_the_third_save_on_only_changes_are_written(folder, tmp_path, layout):
    (shared, _), _ = run_ranks(2, train, folder, [1, 2, 3], layout)
    assert shared == [False, False, True]
    after_a_restart = run_ranks(2, train, folder, [4], layout, 2)
    assert after_a_restart[0][0] == [True]
    own = sum(path.stat().st_size for path in (folder / "step-4").iterdir() if path.stat().st_nlink == 1)
    indexes = sum(path.stat().st_size for path in (folder / "step-4").iterdir() if path.suffix != ".distcp")
    random_state = 2 * 12_000
    assert own <= 1.1 * (3 * 4 * 1501 * 20 + random_state) + indexes

    shutil.copytree(folder / "step-4", tmp_path / "elsewhere" / "step-4")
    shutil.rmtree(folder)
    restored = run_ranks(2, train, tmp_path / "elsewhere", [], layout, 3)
    assert [state for _, state in restored] == [state for _, state in after_a_restart]


def test_one_bad_sector_spares_every_other_checkpoint_and_is_not_passed_on(folder):
    run_alone(train, folder, [1, 2, 3, 4])
    flip(base_file(folder / "step-4"), 5_000_000)
    assert [report("verify", folder / f"step-{n}", status=1 - n % 2)["ok"] for n in (1, 2, 3, 4)] == [True, False] * 2
    run_alone(train, folder, [4, 5, 6])
    assert all(report("verify", folder / f"step-{n}")["ok"] for n in (4, 5, 6))


@pytest.mark.parametrize("keep", [{"last": 1}, {"last": 2}, {"last": 1, "every_steps": 2}])
def test_under_any_retention_neighbours_have_copies_of_their_own(folder, keep):
    shared, _ = run_alone(lambda: train(folder, range(1, 9), keep=keep))
    assert shared.count(False) <= 2
    kept = [copy for _, copy in sorted(copies(folder).items())]
    assert all(a != b for a, b in zip(kept, kept[1:], strict=False))  # noqa: RUF007


def test_the_only_copy_is_checked_before_it_is_shared(folder):
    def run():
        with frozen_job().checkpointer(folder, keep={"last": 1}) as checkpoints:
            checkpoints.save(1).wait()
            flip(base_file(folder / "step-1"), 5_000_000)
            checkpoints.save(2)

    run_alone(run)
    assert report("verify", folder / "step-2")["ok"]


def test_one_changed_element_is_seen_and_spoils_only_its_own_shelf(folder):
    def run():
        job = frozen_job()
        job.extra = {"ema": Adapted().requires_grad_(False), "table": torch.rand(2_000_000)}
        with job.checkpointer(folder) as checkpoints:
            for step in (1, 2, 3):
                job.extra["ema"].base.weight[400, 7] = step
                (handle := checkpoints.save(step)).wait()
            job.extra["ema"].base.weight.zero_()
            checkpoints.restore()
        assert job.extra["ema"].base.weight[400, 7] == 3
        assert 12e6 < handle.stats.written_bytes < 13e6 < 32e6 < handle.stats.bytes

    run_alone(run)


def test_a_file_system_without_hard_links_gets_whole_files(folder):
    def run():
        link, linkat, not_permitted = 86, 265, 1
        fail_system_calls([link, linkat], not_permitted)
        return train(folder, [1, 2, 3])[0]

    assert run_alone(run) == [False] * 3
    assert report("verify", folder)["ok"]


def test_a_named_checkpoint_appears_whole_even_after_a_kill(folder):
    def crash():
        job = Counting(folder, keep={"last": 1})
        job.train(5)
        job.checkpoints.save_as("epoch=0 step=5.ckpt", 5, {"state.json": f"rank {rank()}"}).wait_captured()
        barrier()
        die()

    def restart():
        job = Counting(folder, keep={"last": 1})
        with job.checkpoints as checkpoints:
            assert (checkpoints.steps(), job.restore()) == ([], 0)
            job.save(1), job.save(2)
            return job.restore(folder / "epoch=0 step=5.ckpt")

    assert run_ranks(2, crash) == [KILLED] * 2
    assert run_ranks(3, restart) == [5] * 3
    assert (folder / "epoch=0 step=5.ckpt" / "state.json").read_text() == "rank 0"


def test_a_name_replaces_a_file_a_link_or_a_checkpoint_and_bad_names_are_refused(folder):
    folder.mkdir()
    (folder / "file").write_text("old")
    (folder / "link").symlink_to("first")

    def run():
        job = Counting(folder)
        with job.checkpoints as checkpoints:
            for step, name in enumerate(["first", "file", "link", "file"], 1):
                job.train(step)
                checkpoints.save_as(name, step, {"note": str(step)})
            for name in ("", "..", "a/b", "step-3", "logs", ".stillframe"):
                with pytest.raises(CheckpointError, match="cannot name a checkpoint"):
                    checkpoints.save_as(name, 9)
            with pytest.raises(CheckpointError, match="cannot name a file"):
                checkpoints.save_as("fine", 9, {"manifest.json": ""})
            return [
                (job.restore(folder / name), (folder / name / "note").read_text()) for name in ("first", "link", "file")
            ]

    assert run_ranks(2, run) == [[(1, "1"), (3, "3"), (4, "4")]] * 2


@pytest.mark.parametrize("kept", [1, 2])
def test_named_checkpoints_share_too(folder, kept):
    def run():
        written = []
        with stillframe.Checkpointer(folder, model=Adapted(), config={"log": {"level": "error"}}) as checkpoints:
            for step in range(5):
                (handle := checkpoints.save_as(f"checkpoint-{step}", step)).wait()
                written.append(handle.stats.written_bytes < 1e6)
                shutil.rmtree(folder / f"checkpoint-{step - kept}", ignore_errors=True)
        return written

    assert run_alone(run) == [False, False, True, True, True]
    assert len({base_file(path).stat().st_ino for path in folder.glob("checkpoint-*")}) == kept


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp2", "hsdp"])
def test_a_restore_under_the_same_layout_parses_no_other_ranks_index(folder, layout):
    def run(seed):
        job = seeded(lambda: job_under(layout), seed)
        with job.checkpointer(folder) as checkpoints:
            if seed == 1:
                job.train(1)
                checkpoints.save(1).wait()
                return local_bytes(job)
            # Each rank spoils the start of the others' indexes, as only it sees them.
            mine = folder.parent / f"view-{rank()}"
            shutil.copytree(folder / "step-1", mine)
            for index in mine.glob("*-rank[0-9].index"):
                if not index.name.endswith(f"rank{rank()}.index"):
                    flip(index, 20)
            assert checkpoints.restore(mine) == 1
        return local_bytes(job)

    assert run_ranks(4, run, 1) == run_ranks(4, run, 2)
