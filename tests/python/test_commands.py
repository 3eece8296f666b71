import json
import math
import os
import pty
import shutil
import signal
import subprocess

import pytest
import stillframe
import torch
import torch.distributed.checkpoint as dcp
from commands import report, run
from counting import Counting
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import rank, run_alone, run_ranks, wait_until
from safetensors.torch import save_file
from stillframe._runtime import KEEPER
from test_damage import flip, save_steps
from training import assert_same, barrier, job_under, seeded


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands") / "run"

    def train():
        job = seeded(lambda: job_under("fsdp2"), 1)
        job.extra["progress"] = {"epoch": 0}
        states = []
        with job.checkpointer(folder, log={"level": "info"}) as checkpoints:
            for step in (10, 9):
                job.train(step)
                job.extra["progress"]["epoch"] = step
                checkpoints.save(step)
                options = stillframe.StateDictOptions(full_state_dict=True)
                states.append(
                    {k: v.clone() for k, v in stillframe.get_model_state_dict(job.model, options=options).items()}
                )
        return states

    return folder, run_ranks(2, train)[0]


def test_ls_gives_steps_in_the_order_of_their_commits(trained):
    folder, _ = trained
    listed = report("ls", folder)["checkpoints"]
    assert [(one["step"], one["world_size"]) for one in listed] == [(10, 2), (9, 2)]
    assert listed[1]["bytes"] == sum(path.stat().st_size for path in (folder / "step-9").glob("*.distcp"))
    assert abs(listed[1]["time"] - (folder / "step-9/manifest.json").stat().st_mtime) < 5
    assert report("ls", f"{folder}/step-10/")["checkpoints"] == listed[:1]
    assert run("ls", folder).splitlines()[2].split()[:2] == ["step-9", "9"]


def test_inspect_shows_the_newest_step_through_a_filter(trained):
    folder, (_, state) = trained
    entries = {entry["name"]: entry for entry in report("inspect", folder)["entries"]}
    assert all(entries[f"model.{name}"]["shape"] == list(tensor.shape) for name, tensor in state.items())
    assert entries["model.head.weight"]["alias_of"] == "model.embed.weight"
    assert entries["progress.epoch"]["value"] == 9
    assert not [name for name in entries if name.startswith("_")]
    globbed = report("inspect", folder, "--filter", "model.*.up.b*")["entries"]
    assert [entry["name"] for entry in globbed] == ["model.blocks.0.up.bias", "model.blocks.1.up.bias"]
    assert "float32  [11, 6]" in run("inspect", folder, "-f", "embed")


def test_verify_names_every_damaged_file_and_only_its_tensors(folder):
    def save():
        parts = {name: torch.zeros(600_000) for name in "abc"}
        with stillframe.Checkpointer(folder, extra={"t": parts}, per_rank={"own": torch.ones(3)}) as checkpoints:
            checkpoints.save(1)

    run_alone(save)
    assert report("verify", folder)["bytes"] > 7e6
    small, _, large = sorted((folder / "step-1").glob("*.distcp"), key=lambda path: path.name[-8] == "1")
    flip(large, 3_500_000)
    small.unlink()
    flip(folder / "step-1/.metadata", 50)
    damaged = {fault["file"]: fault["entries"] for fault in report("verify", folder, status=1)["damaged"]}
    assert damaged.keys() == {large.name, small.name, ".metadata"}
    assert damaged[large.name] == ["t.b"]
    assert "  t.b\n" in run("verify", folder, status=1)
    flip(index := next((folder / "step-1").glob("*rank0.index")), 9)
    assert index.name in run("verify", folder, status=1)


def test_diff_measures_changes(trained):
    folder, (before, after) = trained
    found = report("diff", folder / "step-10", folder)
    changes = {change["name"]: change for change in found["changes"]}
    for name in before.keys() - {"scale"}:
        change, figures = (after[name].double() - before[name].double()), changes[f"model.{name}"]
        assert figures["changed_elements"] == change.count_nonzero()
        assert figures["max_abs_change"] == change.abs().max()
        assert figures["relative_change"] == pytest.approx((change.norm() / before[name].double().norm()).item())
    assert "model.scale" not in changes
    assert (changes["progress.epoch"]["before"], changes["progress.epoch"]["after"]) == ("10", "9")
    assert found["non_finite"] == []
    assert report("diff", folder, folder)["changes"] == []


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@settings(max_examples=25)
@given(st.sampled_from(FLOATS), st.sampled_from(FLOATS), st.sampled_from([1, 1023, 3000, 300_000]), st.integers(0, 99))
def test_diff_agrees_with_torch_on_any_bits(tmp_path_factory, first, second, size, seed):
    folder, generator = tmp_path_factory.mktemp("diff"), torch.Generator().manual_seed(seed)
    sides = []
    for name, dtype in (("before", first), ("after", second)):
        bits = torch.randint(256, (size * dtype.itemsize,), generator=generator, dtype=torch.uint8)
        tensor = bits.view(dtype) if dtype.itemsize < 8 else torch.randn(size, generator=generator, dtype=dtype)
        save_file({"x": tensor}, folder / name)
        sides.append(tensor.double())
    found = report("diff", folder / "before", folder / "after")
    assert found["changes"][0]["max_abs_change"] == (sides[1] - sides[0]).abs().nan_to_num(0, 0).max()
    assert [(one["in"], one["nan"], one["inf"], one["first"]) for one in found["non_finite"]] == [
        (name, side.isnan().sum(), side.isinf().sum(), (~side.isfinite()).nonzero()[0].tolist())
        for name, side in zip(("before", "after"), sides, strict=True)
        if not side.isfinite().all()
    ]


def test_diff_reports_names_shapes_and_values_across_formats(tmp_path):
    def save():
        large = torch.tensor([2**60])
        dcp.save(
            {"gone": torch.ones(1), "grown": torch.ones(2), "large": large, "loss": 1.0}, checkpoint_id=tmp_path / "a"
        )
        after = {"new": torch.tensor([[0, math.inf]]), "grown": torch.ones(3), "large": large + 1, "loss": math.nan}
        stillframe.save(after, checkpoint_id=tmp_path / "b")

    run_alone(save)
    found = report("diff", tmp_path / "a", tmp_path / "b")
    kinds = {"gone": "removed", "new": "added", "grown": "changed", "large": "changed", "loss": "changed"}
    assert {change["name"]: change["change"] for change in found["changes"]} == kinds
    assert {one["name"]: one.get("first") for one in found["non_finite"]} == {"new": [0, 1], "loss": None}
    assert "no hashes" in run("verify", tmp_path / "a")


def test_status_and_the_handle_give_the_same_figures(folder, tmp_path):
    def train():
        job = Counting(folder, log={"level": "info"})
        with job.checkpoints:
            handles = [job.save(step) for step in (1, 2)]
        return [handle.stats for handle in handles]

    run_ranks(3, save_steps, folder, [])
    stats = run_ranks(2, train)
    with (folder / "logs/rank-0.jsonl").open("a") as log:
        log.write('{"time": "x"}\n[1]\n{"time": 1, "act')
    status = report("status", folder / "step-1", "--trace", tmp_path / "trace.json")
    assert [(one["state"], one["step"], one["saves"]) for one in status["ranks"]] == [("saved", 2, 2)] * 2
    for one, of_rank in zip(status["ranks"], stats, strict=True):
        assert one["lost_seconds"] == pytest.approx(sum(save.waited_seconds for save in of_rank), abs=0.02)
        assert 0 < of_rank[1].capture_seconds < of_rank[1].total_seconds
        assert of_rank[1].bytes == report("ls", folder)["checkpoints"][1]["bytes"]
    assert status["slowest_rank"] == max(status["ranks"], key=lambda one: one["write_seconds"])["rank"]
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {"captured 2", "wrote 2", "committed 2", "saved 2", "waited for 2"} <= {span["name"] for span in spans}
    assert min(span["ts"] for span in spans) >= 0


def test_status_says_whom_a_save_is_waiting_for(folder):
    def train():
        job = Counting(folder, log={"level": "info"})
        with job.checkpoints:
            if rank() == 0:
                assert job.save(1).stats is None
                wait_until(lambda: report("status", folder)["waiting_for"] == [1])
                assert "a keeper is running" in run("status", folder)
            barrier()
            if rank() == 1:
                job.save(1)

    run_ranks(2, train)
    status = report("status", folder)
    assert (status["waiting_for"], status["keeper_running"]) == ([], False)


def test_status_asks_the_keeper_for_what_the_logs_lack(folder):
    def crash():
        Counting(folder, snapshot={"every_steps": 1}).checkpoints.maybe_save(3).wait()
        os.kill(os.getpid(), signal.SIGKILL)

    run_alone(crash)
    wait_until(lambda: "holds step 3 in memory" in run("status", folder))


def test_names_reach_neither_the_terminal_nor_json_as_anything_but_text(tmp_path):
    name = 'a\x1b[2J\x9b31m"\n\\é'
    save_file({name: torch.ones(1)}, path := tmp_path / "\x1b]0;x\x07.safetensors")
    save_file({}, empty := tmp_path / "empty")
    assert report("inspect", path)["entries"][0]["name"] == name
    texts = [run("inspect", path), run("diff", empty, path), run("ls", path), run("inspect", path, "--json")]
    texts += [run("verify", f"{path}x", status=1), run("ls", path, "--\x1b[2J", status=109)]
    assert not set("".join(texts)) & set("\x1b\x9b\x07")
    assert "é" in texts[0]


@pytest.mark.parametrize("command", ["ls", "inspect", "verify", "status"])
def test_a_wrong_path_fails_by_name(tmp_path, command):
    assert str(tmp_path / "absent") in run(command, tmp_path / "absent", status=1)
    assert not (tmp_path / "absent").exists()


def test_a_progress_bar_is_drawn_only_on_a_terminal(trained):
    ours, theirs = pty.openpty()
    subprocess.run([KEEPER, "verify", trained[0]], stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert b"verifying [" in os.read(ours, 4096)
    assert "verifying" not in run("verify", trained[0])


def test_dcp_metadata_can_be_made_on_demand(tmp_path):
    """Format 1 has no hash for it, so its checkpoints stand in for those that are too large to have one."""
    shutil.unpack_archive(os.path.join(os.path.dirname(__file__), "formats/version-1.tar.gz"), tmp_path, filter="data")
    (tmp_path / "step-2/.metadata").unlink()
    run("export", tmp_path, "--dcp-metadata")
    expected = torch.load(tmp_path / "expected.pt")[0]

    def load():
        dcp.load(
            {"model": (state := {k: torch.empty_like(v) for k, v in expected.items()})},
            checkpoint_id=tmp_path / "step-2",
        )
        return state

    assert_same(run_alone(load), expected)
