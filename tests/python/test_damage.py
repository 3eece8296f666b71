import json
import os
import random
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from counting import Counting
from ranks import run_alone, run_ranks
from stillframe import CheckpointError
from training import Job, Net, adamw, assert_same


def save_steps(folder, steps, size=700_000):
    job = Counting(folder, size)
    with job.checkpoints:
        job.restore()
        for step in steps:
            job.save(step)


def restore(folder, *source, size=700_000):
    job = Counting(folder, size)
    with job.checkpoints:
        return job.restore(*source)


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def from_the_first_step(path):
    shutil.copy(path.parents[1] / "step-1" / path.name.replace("-3-rank", "-1-rank"), path)


DAMAGE = {
    "flipped": lambda path: flip(path, path.stat().st_size // 2),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 7),
    "missing": Path.unlink,
    "from another step": from_the_first_step,
}


@pytest.mark.parametrize("pattern", ["*rank1-0.distcp", "*rank0.index", "manifest.json"])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_restore_goes_on_to_the_parent(folder, kind, pattern, capfd):
    run_ranks(2, save_steps, folder, [1, 2, 3])
    (victim,) = (folder / "step-3").glob(pattern)
    DAMAGE[kind](victim)

    def explicitly():
        with pytest.raises(CheckpointError, match=f"damaged: .*{victim.name}"):
            restore(folder, 3)

    if (kind, pattern) != ("from another step", "manifest.json"):  # That one names files that are missing.
        run_ranks(2, explicitly)
    assert run_ranks(2, restore, folder) == [2, 2]
    assert victim.name in next(line for line in capfd.readouterr().err.splitlines() if "step 3 is damaged" in line)
    assert len(list(folder.glob("damaged-step-3-*"))) == 1


def test_any_flipped_bit_is_found(folder):
    def run():
        save_steps(folder, [1], size=100)
        job, choose = Counting(folder, 100), random.Random(0)
        files = [path for path in sorted((folder / "step-1").iterdir()) if path.suffix in (".distcp", ".index")]
        for path in files * 20:
            position = choose.randrange(path.stat().st_size)
            flip(path, position)
            with pytest.raises(CheckpointError, match=path.name):
                job.restore(1)
            flip(path, position)
        assert job.restore(1) == 1

    run_alone(run)


def test_the_parent_is_the_checkpoint_that_training_went_on_from(folder):
    def branch():
        job = Counting(folder, 700_000)
        with job.checkpoints:
            job.restore(10)
            job.save(15)

    run_alone(save_steps, folder, [10, 20])
    run_alone(branch)
    flip(next((folder / "step-15").glob("*-0.distcp")), 2_000_000)
    assert [run_alone(restore, folder) for _ in range(2)] == [10, 10]


def test_with_nothing_whole_it_raises_now_and_at_the_next_start(folder):
    def refused(message):
        with pytest.raises(CheckpointError, match=message):
            restore(folder)

    run_ranks(2, save_steps, folder, [1])
    flip(next((folder / "step-1").glob("*rank1-0.distcp")), 1000)
    run_ranks(2, refused, r"wrong hash .* which holds 'x'.* partly overwritten.* no whole checkpoint")
    run_ranks(2, refused, "no whole checkpoint")


def test_a_folder_that_another_tool_wrote_is_neither_skipped_nor_moved(folder):
    (folder / "step-9").mkdir(parents=True)
    (folder / "step-9" / "model.pt").touch()

    def run():
        job = Counting(folder)
        with pytest.raises(CheckpointError, match="step-9 was not written by stillframe"):
            job.restore()
        with pytest.raises(CheckpointError, match="not this run's to replace"):
            job.save(9).wait()

    run_alone(run)
    assert [path.name for path in (folder / "step-9").iterdir()] == ["model.pt"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("[" * 10**6), "nests deeper"),
        (lambda path: os.truncate(path, 2**40), "over the limit"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
        (lambda path: (path.rename(outside := path.parents[2] / "outside"), path.symlink_to(outside)), "symbolic link"),
    ],
)
def test_a_hostile_manifest_is_refused_quickly(folder, spoil, message):
    def run():
        save_steps(folder, [1])
        spoil(folder / "step-1" / "manifest.json")
        with pytest.raises(CheckpointError, match=message):
            restore(folder, 1)

    run_ranks(0, run, timeout=20)


def test_a_manifest_that_an_editor_saved_again_still_opens(folder):
    run_alone(save_steps, folder, [1])
    path = folder / "step-1" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), encoding="utf-8-sig", newline="\r\n")
    assert run_alone(restore, folder) == 1


@pytest.mark.parametrize(
    "archive", sorted((Path(__file__).parent / "formats").glob("*.tar.gz")), ids=lambda path: path.name
)
def test_every_released_format_opens_whole(folder, tmp_path, archive):
    """Each archive has a checkpoint of two FSDP2 ranks, and torch.save's copy of the same state."""
    with tarfile.open(archive) as contents:
        contents.extractall(tmp_path, filter="data")

    def run():
        job = Job(net := Net(), adamw(net.parameters()), {"progress": {}})
        with job.checkpointer(folder) as checkpoints:
            assert checkpoints.restore(tmp_path / "step-2") == 2
        expected = torch.load(tmp_path / "expected.pt")
        assert_same((net.state_dict(), job.optimizer.state_dict()["state"], job.extra["progress"]), expected)

    run_alone(run)
