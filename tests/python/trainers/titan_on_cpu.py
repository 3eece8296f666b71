"""torchtitan's own Trainer and Llama on the CPU, for which it has neither a device module nor an attention kernel."""

import dataclasses
import json
import time
import types

import torch
import torch.distributed as dist
import torchtitan.tools.utils
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

# Before the modules that copy these two names are imported.
torchtitan.tools.utils.device_type = "cpu"
torchtitan.tools.utils.device_module = types.SimpleNamespace(
    set_device=lambda _: None,
    current_device=lambda: 0,
    synchronize=lambda: None,
    empty_cache=lambda: None,
    reset_peak_memory_stats=lambda: None,
    memory_stats=lambda _: {},
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
)
torchtitan.tools.utils.get_local_device = lambda: torch.device("cpu")

# ruff: noqa: E402
import torchtitan.trainer
from torchtitan.components.data.dataset import SingleDatasetConfig
from torchtitan.components.data.packing import ConcatThenSplitPackingConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.models.common.attention import GQAttention, InnerAttention

torchtitan.trainer.time = types.SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda _: None)


class CausalAttention(InnerAttention):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
        heads_first = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
        return torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_causal=True, scale=scale, enable_gqa=enable_gqa
        ).transpose(0, 1)


def write_assets(folder):
    """A tokenizer and some text."""
    folder.mkdir(parents=True, exist_ok=True)
    words = ["<s>", "</s>", *(f"w{i}" for i in range(50))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    texts = (" ".join(f"w{(i * i + 7 * j) % 50}" for j in range(5 + i % 9)) for i in range(200))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def build(config, folder):
    """The trainer of a recipe, changed to need no GPU and no download."""
    assets = folder / f"assets-{dist.get_rank()}"
    write_assets(assets)
    for _, attention, _, _ in list(config.model.traverse(GQAttention.Config)):
        attention.inner_attention = CausalAttention.Config(sharding_config=attention.inner_attention.sharding_config)
    config.model.local_compile_regions = []
    text = IndexedJsonlSource.Config(patterns=(str(assets / "text.jsonl"),))
    config.dataloader.dataset = ConcatThenSplitPackingConfig(
        dataset=SingleDatasetConfig(source=text, processor=TextProcessor.Config())
    )
    config.dataloader.max_num_documents = None
    config.hf_assets_path, config.dump_folder = str(assets), str(folder)
    config.training.disable_cuda_graphs = True
    config.training.mixed_precision_param = "float32"
    config.activation_remat = None
    config.debug.seed = 0
    _clear_sharding_prop_cache()  # It would hand a second trainer in this process the meshes of the first.
    trainer = config.build()
    for module in (module for part in trainer.engine.model_parts for module in part.modules()):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other.
    return trainer
