import json
import shutil
import struct
import time

import online
import peft
import pytest
import stillframe
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import rank, run_alone, run_ranks
from safetensors.torch import save_file, save_model
from stillframe import CheckpointError, load_weights
from torch import nn
from torch.distributed.fsdp import fully_shard
from training import Net, assert_same, job_under


def whole(model):
    return stillframe.get_model_state_dict(model, options=stillframe.StateDictOptions(full_state_dict=True))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")

    def write():
        state = (net := Net()).state_dict()
        save_model(net, folder / "one.safetensors")
        (folder / "shards").mkdir()
        shards = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(state) if name != "head.weight"}
        for file in set(shards.values()):
            # As in Hugging Face's cache, where each name is a link.
            save_file({name: state[name] for name in shards if shards[name] == file}, folder / file)
            (folder / "shards" / file).symlink_to(folder / file)
        index = json.dumps({"weight_map": shards}, indent=1)
        (folder / "shards/model.safetensors.index.json").write_text(index, encoding="utf-8-sig", newline="\r\n")
        shutil.copytree(folder / "shards", folder / "variants", symlinks=True)
        (folder / "variants/model.safetensors.index.json").rename(folder / "variants/ema.safetensors.index.json")
        save_model(Net(), folder / "variants/model.safetensors")
        (folder / "shards/step-5").mkdir()
        state["scale"].note = "an attribute changes how torch saves a tensor"
        torch.save(state, folder / "flat.pt")
        wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}
        torch.save(
            {"epoch": 3, "state_dict": wrapped, "optimizer": {"state": {0: torch.ones(1)}}}, folder / "nested.ckpt"
        )
        dcp.save({"model": state, "step": 3}, checkpoint_id=folder / "dcp")
        with stillframe.Checkpointer(folder / "run", model=net, extra={"ema": Net()}) as checkpoints:
            checkpoints.save(8)
        return state

    names = ["one.safetensors", "shards", "variants/ema.safetensors.index.json", "flat.pt", "nested.ckpt", "dcp", "run"]
    return run_alone(write), [folder / name for name in names]


@pytest.mark.parametrize(
    ("layout", "ranks"), [("plain", 0), ("ddp_checkpoint_compile", 2), ("fsdp2_tp", 4), ("fsdp1", 3)]
)
def test_any_source_fills_any_layout(sources, layout, ranks):
    def run():
        for path in sources[1]:
            load_weights(model := job_under(layout).model, path)
            assert_same(whole(model), sources[0], str(path))

    run_ranks(ranks, run)


def test_initial_weights_count_only_while_the_folder_is_empty(sources, folder):
    def run():
        job = job_under("fsdp2")
        with job.checkpointer(folder) as checkpoints:
            step = checkpoints.restore(initial=sources[1][0])
            state = whole(job.model)
            job.train(1)
            checkpoints.save(1)
            with pytest.raises(CheckpointError, match="initial="):
                checkpoints.restore(sources[1][0])
        return step, torch.equal(state["embed.weight"], sources[0]["embed.weight"])

    assert [run_ranks(2, run)[0] for _ in range(2)] == [(0, True), (1, False)]


def test_ranks_agree_on_the_newest_step_of_a_live_run(sources, folder):
    class Late:
        def __fspath__(self):
            if rank() == 1 and not (folder / "step-9").exists():
                time.sleep(0.3)
                (folder / "coming").rename(folder / "step-9")
            return str(folder)

    def save():
        with stillframe.Checkpointer(folder, model=(model := nn.Linear(1, 1))) as checkpoints:
            for step in (8, 9):
                nn.init.constant_(model.weight, step)
                checkpoints.save(step)
        (folder / "step-9").rename(folder / "coming")

    def load():
        load_weights(model := nn.Linear(1, 1), Late())
        return model.weight.item()

    run_alone(save)
    assert run_ranks(2, load) == [8, 8]


def test_a_rank_reads_only_its_part(tmp_path):
    save_file({"weight": torch.rand(4000, 2000)}, tmp_path / "w.safetensors")

    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    def run():
        model = fully_shard(nn.Linear(2000, 4000, bias=False, device="meta"))
        before = bytes_read()
        load_weights(model, tmp_path / "w.safetensors")
        return bytes_read() - before

    assert all(8e6 <= count < 9e6 for count in run_ranks(4, run))


@settings(max_examples=15)
@given(st.permutations([0, 1, 2]), st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3)), min_size=3, max_size=3))
def test_any_view_that_torch_saved_loads(tmp_path_factory, order, cuts):
    path = tmp_path_factory.mktemp("view") / "view.pt"
    view = torch.rand(90, 110, 130).permute(order)[tuple(slice(start, None, step) for start, step in cuts)]
    torch.save({"weight": nn.Parameter(view)}, path)

    def run():
        load_weights(model := nn.ParameterDict({"weight": torch.empty(view.shape)}), path)
        assert torch.equal(model["weight"], view)

    run_alone(run)


def test_mismatches_are_named_and_change_nothing(tmp_path):
    def run():
        model, path = nn.Linear(2, 2), tmp_path / "w.pt"
        good = {"weight": torch.ones(2, 2).bfloat16(), "bias": torch.ones(2)}
        before = model.weight.clone()
        for state, message in [
            ({"weight": good["weight"]}, "lacks model.bias"),
            (good | {"more": torch.ones(1)}, "unexpectedly, more"),
            (good | {"bias": torch.ones(3)}, r"shape \[2\] here"),
            (good | {"bias": torch.ones(2).long()}, "cast=True"),
            ({"a": good, "b": good}, "more than once.*prefix="),
            (model, "no dict of plain tensors"),
            ({"other": torch.ones(1)}, "none of the saved names"),
            (good | {"more": torch.ones(1).to_sparse()}, "sparse"),
            ({"k" * 3000: good}, "name of over"),
        ]:
            torch.save(state, path)
            with pytest.raises(CheckpointError, match=message):
                load_weights(model, path)
        assert torch.equal(model.weight, before)
        torch.save({"a": {"weight": torch.zeros(2, 2)}, "b": {"weight": good["weight"], "x": torch.ones(1)}}, path)
        found = load_weights(model, path, prefix="b.", strict=False)
        assert (found.missing, found.unexpected) == (["model.bias"], ["b.x"])
        assert_same(model.weight, torch.ones(2, 2))

    run_alone(run)


def header(fields, data=b"\0" * 8):
    text = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    return struct.pack("Q", len(text)) + text + data


def weight(**fields):
    return {"weight": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | fields}


BAD_FILES = {
    "is cut short": header(weight(), b"1234"),
    "wrong bytes": header(weight(data_offsets=[8, 16])),
    "malformed": header(weight(shape=[2**62, 2**62])),
    "dtype Q4": header(weight(dtype="Q4")),
    "nests deeper": header(b'{"a":' + b"[" * 10**6),
    "over the limit": struct.pack("Q", 2**60) + b"{",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "neither": b"",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, message):
    def run():
        with pytest.raises(CheckpointError, match=f"model.safetensors.*{message}"):
            load_weights(nn.Linear(1, 1), tmp_path)

    (tmp_path / "model.safetensors").write_bytes(BAD_FILES[message])
    run_alone(run)


def test_files_cannot_run_code_or_leave_their_folder(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    def run():
        torch.save({"weight": torch.ones(1, 1), "trap": Trap()}, tmp_path / "w.pt")
        load_weights(nn.Linear(1, 1, bias=False), tmp_path / "w.pt")
        (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"weight": "../w.pt"}}')
        with pytest.raises(CheckpointError, match="outside its folder"):
            load_weights(nn.Linear(1, 1), tmp_path)

    run_alone(run)
    assert not (tmp_path / "sprung").exists()


TOKENS = torch.tensor([[464, 3290, 318, 257]])


@pytest.fixture(scope="module")
def distilgpt2():
    path = online.download("distilbert/distilgpt2")
    return path, run_alone(lambda: transformers.GPT2LMHeadModel.from_pretrained(path)(TOKENS).logits.detach())


def skeleton(path):
    with torch.device("meta"):
        return transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained(path)).eval()


def test_distilgpt2_fills_a_sharded_model_on_the_meta_device(distilgpt2):
    def run():
        model = skeleton(distilgpt2[0])
        for block in model.transformer.h:
            fully_shard(block)
        load_weights(fully_shard(model), distilgpt2[0])
        assert model.lm_head.weight is model.transformer.wte.weight
        assert torch.equal(model(TOKENS).logits, distilgpt2[1])

    run_ranks(2, run)


def test_distilgpt2_and_then_an_adapter_fill_a_peft_model(distilgpt2, tmp_path):
    def adapted():
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, modules_to_save=["ln_f", "lm_head"])
        base = skeleton(distilgpt2[0]).to_empty(device="cpu")
        base.tie_weights()
        model = peft.get_peft_model(base, config).eval()
        untouched = load_weights(model, distilgpt2[0]).untouched
        assert len(untouched) == 12 and all(".lora_" in name for name in untouched)
        assert torch.equal(model(TOKENS).logits, distilgpt2[1])
        return model

    def run():
        tuned = adapted()
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter, std=0.1)
        tuned.peft_config["default"].base_model_name_or_path = None  # Or PEFT asks the Hub about it.
        tuned.save_pretrained(tmp_path, save_embedding_layers=False)
        load_weights(model := adapted(), tmp_path)
        assert torch.equal(model(TOKENS).logits, tuned(TOKENS).logits)

    run_alone(run)


def test_a_checkpoint_without_the_head_fills_the_model_with_it(tmp_path):
    def run():
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11)
        (base := transformers.GPT2Model(config)).save_pretrained(tmp_path)
        load_weights(model := transformers.GPT2LMHeadModel(config), tmp_path)
        assert_same(model.transformer.state_dict(), base.state_dict())
        with pytest.raises(CheckpointError, match="has changed the base weights"):
            load_weights(
                peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True, init_lora_weights="olora")), tmp_path
            )

    run_alone(run)
