"""How transformers and PEFT name and describe weights. Neither package is imported unless the model has it."""

import copy
import re
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from stillframe._errors import CheckpointError, listed
from stillframe._models import ModuleState
from stillframe._modules import PlainModel

# These ways to start an adapter take its first values out of the base weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Spelling(NamedTuple):
    """One way in which a file may name a model's weights."""

    names: dict[str, str]  # By the model's own key. Keys that are not here are not expected in the file.
    ignored: Sequence[str] = ()
    refusal: str = ""  # Why such a file must not be loaded.

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.ignored)


def _is_a(module: nn.Module, defined_in: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(defined_in), name, ()))


def _is_peft(module: nn.Module) -> bool:
    return _is_a(module, "peft.peft_model", "PeftModel")


def _is_pretrained(module: nn.Module) -> bool:
    return _is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def _base_spelling(plain: PlainModel, root: Any) -> Spelling:
    """The names that the weights had before PEFT wrapped the model, without the adapters' own."""
    config = root.active_peft_config
    top = "base_model." if config.is_prompt_learning else "base_model.model."
    layers = {
        name
        for name, module in root.named_modules(remove_duplicate=False)
        if "base_layer" in module._modules or "original_module" in module._modules
    }
    names: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for key in (key for key in plain.state if key.startswith(top)):
        parts = key.split(".")
        inside = [i for i in range(1, len(parts)) if ".".join(parts[:i]) in layers]
        if all(parts[i] in ("base_layer", "original_module") for i in inside):
            names[key] = ".".join(part for i, part in enumerate(parts) if i not in inside).removeprefix(top)
            first_names.setdefault(id(plain.state[key]), names[key])
    # A module that is trained whole starts as a copy of the original, which a file may have under a tied name.
    for key in plain.state:
        original = re.sub(r"\.modules_to_save\.[^.]+\.", ".original_module.", key)
        if original != key and original in names:
            names[key] = first_names[id(plain.state[original])]
    start = str(getattr(config, "init_lora_weights", ""))
    refusal = f"init_lora_weights={start!r} has changed the base weights. Load them before get_peft_model"
    return Spelling(names, refusal=refusal if start.lower().startswith(_CHANGES_THE_BASE) else "")


def _adapter_names(plain: PlainModel, root: Any, embeddings: bool) -> dict[str, str]:
    """The keys of the active adapter, and PEFT's names for them. Empty if it computes what it saves."""
    if root.active_peft_config.is_prompt_learning:
        return {}
    tokens = {key: torch.empty(getattr(value, "shape", ()), device="meta") for key, value in plain.state.items()}
    keys = {id(token): key for key, token in tokens.items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = sys.modules["peft"].get_peft_model_state_dict(
                root, tokens, root.active_adapter, save_embedding_layers=embeddings
            )
        return {keys[id(token)]: name for name, token in saved.items()}
    except (KeyError, RuntimeError, NotImplementedError):
        return {}


def spellings(model: ModuleState) -> list[Spelling]:
    """Of those that a file fits equally well, the first counts."""
    found = [whole := Spelling({key: key for key in model.state})]
    with (plain := model.plain[0]).exposed() as root:
        base: Any = root
        if _is_peft(root):
            if len(model.plain) > 1:
                raise CheckpointError("load the weights into each of the PEFT models in the list by itself")
            base, whole = root.get_base_model(), _base_spelling(plain, root)  # type: ignore[operator]
            found += [whole, *(Spelling(_adapter_names(plain, root, embeddings)) for embeddings in (False, True))]
    if not _is_pretrained(base):
        return found
    # Many checkpoints are of the model without its head, and hold buffers that it no longer has.
    headless = {key: name.removeprefix(f"{base.base_model_prefix}.") for key, name in whole.names.items()}
    parts = filter(_is_pretrained, base.modules())
    ignored = [pattern for part in parts for pattern in getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ()]
    return [one._replace(ignored=list(dict.fromkeys(ignored))) for one in (*found, whole._replace(names=headless))]


def _model_recipe(root: Any) -> dict[str, Any]:
    config = copy.deepcopy(root.config)
    # FSDP2 gives a model a subclass of its own.
    config.architectures = [next(kind for kind in type(root).__mro__ if not kind.__name__.startswith("FSDP")).__name__]
    files = {"config.json": config.to_json_string()}
    if root.can_generate() and (generation := getattr(root, "generation_config", None)):
        files["generation_config.json"] = generation.to_json_string()
    return {"stem": "model", "files": files, "tied": list(getattr(root, "all_tied_weights_keys", ()))}


def _has_resized_embeddings(root: Any) -> bool:
    """PEFT's own check asks the Hub."""
    base, origin = root.get_base_model(), root.active_peft_config.base_model_name_or_path
    if not origin or not _is_pretrained(base) or not hasattr(base.config, "vocab_size"):
        return False
    try:
        return bool(
            type(base.config).from_pretrained(origin, local_files_only=True).vocab_size != base.config.vocab_size
        )
    except (OSError, ValueError):
        return False


def _adapter_recipe(plain: PlainModel, root: Any) -> dict[str, Any]:
    other_adapters = root.peft_config.keys() - {root.active_adapter}

    def left_out(names: dict[str, str]) -> list[str]:
        kept = {id(plain.state[key]) for key in names}
        trained = (key for key, value in plain.state.items() if getattr(value, "requires_grad", False))
        return [
            key for key in trained if id(plain.state[key]) not in kept and other_adapters.isdisjoint(key.split("."))
        ]

    names = _adapter_names(plain, root, _has_resized_embeddings(root))
    if not names:
        raise CheckpointError(
            f"PEFT computes the adapter of a {type(root.active_peft_config).__name__} when it saves it"
        )
    if left_out(names) and (lost := left_out(names := _adapter_names(plain, root, embeddings=True))):
        raise CheckpointError(f"an adapter cannot hold {listed(lost, limit=5)}, which the model trains")
    config = copy.deepcopy(root.active_peft_config)
    config.inference_mode = True
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        files = {path.name: path.read_text() for path in Path(folder).iterdir()}
    return {"stem": "adapter_model", "files": files, "tied": [], "names": names, "adapter": root.active_adapter}


def recipe(plain: PlainModel) -> dict[str, Any]:
    """What `stillframe export` needs to make a folder for `from_pretrained`. Empty for any other model."""
    with plain.exposed() as root:
        if _is_peft(root):
            return _adapter_recipe(plain, root)
        return _model_recipe(root) if _is_pretrained(root) else {}
