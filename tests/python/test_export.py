import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import stillframe
import torch
import torch.distributed.checkpoint as dcp
from commands import run
from ranks import run_alone, run_ranks
from safetensors import safe_open
from safetensors.torch import load_file, load_model
from stillframe._runtime import KEEPER
from system import mounted, needs_root
from test_damage import flip
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict
from training import QUIET, Net, adamw, assert_same, job_under, seeded


def train(folder, layout):
    job = seeded(lambda: job_under(layout), 1)
    job.train(1)
    job.optimizer.param_groups[0]["lr"] = np.float64(0.25)
    with job.checkpointer(folder) as checkpoints:
        checkpoints.save(1)
    return stillframe.get_state_dict(
        job.model, job.optimizer, options=stillframe.StateDictOptions(full_state_dict=True)
    )


def save(folder, state):
    run_alone(lambda: stillframe.save(state, checkpoint_id=folder))


@pytest.mark.parametrize(("layout", "ranks"), [("fsdp2", 3), ("fsdp2_tp", 4), ("fsdp1", 2)])
def test_every_format_holds_the_whole_state(folder, tmp_path, layout, ranks):
    weights, optimizer = run_ranks(ranks, train, folder, layout)[0]

    run("export", folder, "--to", tmp_path / "weights.pt")
    for mmap in (False, True):
        assert_same(loaded := torch.load(tmp_path / "weights.pt", weights_only=True, mmap=mmap), weights)
        assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()

    run("export", folder, "--to", tmp_path / "all.PT", "--optimizer")
    loaded = torch.load(tmp_path / "all.PT", weights_only=True)
    optimizer["param_groups"][0]["lr"] = 0.25
    assert_same(loaded, {"model": weights, "optimizer": optimizer})
    run_alone(lambda: set_optimizer_state_dict(net := Net(), adamw(net.parameters()), loaded["optimizer"]))

    run("export", folder, "--to", tmp_path / "one.safetensors")
    load_model(net := Net(), tmp_path / "one.safetensors")
    assert_same(net.state_dict(), weights)

    run("export", folder, "--to", tmp_path / "shards", "--shard-size", "600", "--optimizer")
    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    sharded = {name: load_file(tmp_path / "shards" / file)[name] for name, file in index["weight_map"].items()}
    assert_same(sharded | {"head.weight": sharded["embed.weight"]}, weights)
    notes = [safe_open(shard, "pt").metadata() for shard in (tmp_path / "shards").glob("optimizer-*")]
    assert [note[name] for note in notes if (name := "optimizer.param_groups.0.betas") in note] == ["[0.9,0.999]"]


@pytest.mark.parametrize("dtype", ["bfloat16", "fp16", "FLOAT32"])
def test_dtypes_are_converted_as_torch_does(folder, tmp_path, dtype):
    bits = torch.randint(256, (80_000,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    floats = {
        str(kind): bits.view(kind).clone() for kind in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    }
    others = {"count": torch.tensor(2**40 + 1), "fp8": bits.view(torch.float8_e4m3fn), "none": torch.ones(0, 3).bool()}
    save(folder, {"model": floats | others})
    run("export", folder, "--to", tmp_path / "out.safetensors", "--dtype", dtype)
    loaded, target = load_file(tmp_path / "out.safetensors"), getattr(torch, dtype.lower().replace("fp", "float"))
    assert_same({name: loaded[name] for name in others}, others)
    for name, tensor in floats.items():
        torch.testing.assert_close(loaded[name], tensor.to(target), rtol=0, atol=0, equal_nan=True)


def test_from_pretrained_gives_the_same_logits(folder, tmp_path):
    import transformers
    from torch.distributed.fsdp import fully_shard

    tokens = torch.arange(12).reshape(2, 6)

    def build():
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=51)
        ).eval()

    def save_sharded():
        with stillframe.Checkpointer(folder, model=fully_shard(build()), config=QUIET) as checkpoints:
            checkpoints.save(1)

    def load(path):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
        assert not any(found.values())
        assert model.lm_head.weight is model.transformer.wte.weight
        assert model.config.architectures == ["GPT2LMHeadModel"]
        return torch.equal(model(tokens).logits, build().to(model.dtype)(tokens).logits), model.dtype

    run_ranks(2, save_sharded)
    run("export", folder, "--to", tmp_path / "out", "--shard-size", "20kB", "--dtype", "bf16")
    assert run_alone(load, tmp_path / "out") == (True, torch.bfloat16)
    assert "--force" in run("export", folder, "--to", tmp_path / "out", status=1)
    run("export", folder, "--to", tmp_path / "out", "--force")
    assert run_alone(load, tmp_path / "out") == (True, torch.float32)
    assert not list((tmp_path / "out").glob("model-*"))


def small_llama(**options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes, **options)).eval()


def save_model(folder, model, **parts):
    with stillframe.Checkpointer(folder, model=model, config=QUIET, **parts) as checkpoints:
        checkpoints.save(1)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    ],
)
def test_an_adapter_has_all_that_was_trained_and_spares_its_base(folder, tmp_path, options):
    def check():
        import peft

        small_llama(tie_word_embeddings=True).save_pretrained(tmp_path / "out")
        model = peft.get_peft_model(small_llama(tie_word_embeddings=True), peft.LoraConfig(**options)).eval()
        if "target_modules" in options:
            model.get_input_embeddings().base_layer.requires_grad_()
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter)
        save_model(folder, model)
        run("export", folder, "--to", tmp_path / "out", "--force")
        loaded = peft.PeftModel.from_pretrained(small_llama(tie_word_embeddings=True), tmp_path / "out")
        assert torch.equal(loaded(tokens := torch.arange(5)[None]).logits, model(tokens).logits)

    run_alone(check)
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_tie_that_transformers_does_not_know_is_written_twice(folder, tmp_path):
    def save_tied():
        model = small_llama(tie_word_embeddings=False)
        model.lm_head.weight = model.model.embed_tokens.weight
        save_model(folder, model)

    run_alone(save_tied)
    run("export", folder, "--to", tmp_path / "out")
    saved = load_file(tmp_path / "out/model.safetensors")
    assert torch.equal(saved["lm_head.weight"], saved["model.embed_tokens.weight"])


def test_an_export_that_would_be_incomplete_is_refused(tmp_path):
    def save_all():
        import peft

        save_model(tmp_path / "each rank has its own", net := Net(), per_rank={"expert": net.blocks[0]})
        (model := small_llama()).config.data = tmp_path
        save_model(tmp_path / "JSON serializable", model)
        (model := peft.get_peft_model(small_llama(), peft.LoraConfig())).base_model.model.model.norm.requires_grad_()
        save_model(tmp_path / "cannot hold", model)
        model = peft.get_peft_model(small_llama(), peft.LoraConfig())
        with stillframe.Checkpointer(tmp_path / "changed after", model=model, config=QUIET) as checkpoints:
            model.add_adapter("other", peft.LoraConfig())
            model.delete_adapter("default")
            checkpoints.save(1)

    run_alone(save_all)
    for folder in list(tmp_path.iterdir()):
        assert folder.name in run("export", folder, "--to", tmp_path / "x.pt", status=1)
        run("export", folder, "--to", folder / "x.pt", "--all-weights")


def test_a_file_past_4_gib_streams_in_little_memory(tmp_path):
    """The source is a broadcast row, so that only the export is large."""
    row = torch.arange(1_100_000, dtype=torch.float32)
    torch.save({"first": row[:5], "huge": row.expand(1000, -1), "last": row[5:9]}, tmp_path / "in.pt")
    # A small parent, since a child's peak counts the memory of the process that started it.
    measure = "from os import *; _, status, use = wait4(spawnv(1, sys.argv[1], sys.argv[1:]), 0); print(status, use[2])"
    command = [
        sys.executable,
        "-c",
        f"import sys; {measure}",
        KEEPER,
        "export",
        tmp_path / "in.pt",
        "--to",
        tmp_path / "out.pt",
    ]
    try:
        status, kilobytes = map(int, subprocess.check_output(command).split()[-2:])
        assert (status, kilobytes < 256_000) == (0, True)
        loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
        assert_same([loaded["first"], loaded["huge"][999], loaded["last"]], [row[:5], row, row[5:9]])
        assert zipfile.ZipFile(tmp_path / "out.pt").getinfo("a/data/1").file_size == 4_400_000_000
        assert "4.40 GB" in run("inspect", tmp_path / "out.pt")
    finally:
        (tmp_path / "out.pt").unlink(missing_ok=True)


def test_stock_dcp_and_other_parts_can_be_exported(tmp_path):
    state = {"app": {"ema": {"w": torch.rand(5, 7).t()}, "other": {"w": torch.rand(2)}}}
    run_alone(lambda: dcp.save(state, checkpoint_id=tmp_path / "dcp"))
    assert "choose from app, app.ema, app.other" in run("export", tmp_path / "dcp", "--to", tmp_path / "x.pt", status=1)
    run("export", tmp_path / "dcp", "--to", tmp_path / "x.pt", "--part", "app.ema")
    assert_same(torch.load(tmp_path / "x.pt"), state["app"]["ema"])


def test_a_failed_export_leaves_the_earlier_one(folder, tmp_path):
    save(folder, {"model": {"w": torch.ones(1000)}})
    (target := tmp_path / "out" / "x.safetensors").parent.mkdir()
    target.write_text("earlier")
    flip(next(folder.glob("*-0.distcp")), 200)
    assert "wrong hash" in run("export", folder, "--to", target, "--force", status=1)
    assert {path.name: path.read_text() for path in target.parent.iterdir()} == {"x.safetensors": "earlier"}


@needs_root
def test_a_full_disk_is_named(folder, tmp_path):
    save(folder, {"model": {"w": torch.ones(1_000_000)}})
    with mounted(tmp_path / "small", "tmpfs", "size=1m"):
        assert "no space left" in run("export", folder, "--to", tmp_path / "small/x.pt", status=1)
        assert os.listdir(tmp_path / "small") == []
