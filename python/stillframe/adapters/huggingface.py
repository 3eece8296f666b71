"""How transformers and PEFT name and describe weights. Neither package is imported unless the model has it."""

import copy
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from stillframe._description import name_of
from stillframe._models import ModuleState
from stillframe._modules import PlainModel

_PEFT_ROOT = "base_model.model."


class Spelling(NamedTuple):
    """One way in which a file may name a model's weights."""

    names: dict[str, str]  # By the model's own key. Keys that are not here are not expected in the file.
    ignored: Sequence[str] = ()

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.ignored)


def _is_a(module: nn.Module, defined_in: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(defined_in), name, ()))


def _is_peft(module: nn.Module) -> bool:
    return _is_a(module, "peft.peft_model", "PeftModel")


def _is_pretrained(module: nn.Module) -> bool:
    return _is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def _base_names(root: Any, keys: Sequence[str]) -> dict[str, str]:
    """The names that the weights had before PEFT wrapped the model, without the adapters' own."""
    top = "base_model." if root.active_peft_config.is_prompt_learning else _PEFT_ROOT
    layers = {
        f"{name}."
        for name, module in root.named_modules(remove_duplicate=False)
        if "base_layer" in module._modules or "original_module" in module._modules
    }
    names = {}
    for key in keys:
        if not key.startswith(top):
            continue
        parts = key.split(".")
        inside = [i for i in range(1, len(parts)) if ".".join(parts[:i]) + "." in layers]
        kept = [part for i, part in enumerate(parts) if i not in inside]
        # A module that is trained whole starts as a copy of the original.
        if inside and parts[inside[0]] == "modules_to_save":
            del kept[inside[0]]
        elif any(parts[i] not in ("base_layer", "original_module") for i in inside):
            continue
        names[key] = ".".join(kept).removeprefix(top)
    return names


def _adapter_names(plain: PlainModel, root: Any) -> dict[str, str]:
    """The keys of the active adapter, and PEFT's names for them. Empty if it computes what it saves."""
    if root.active_peft_config.is_prompt_learning:
        return {}
    tokens = {key: torch.empty(getattr(value, "shape", ()), device="meta") for key, value in plain.state.items()}
    keys = {id(token): key for key, token in tokens.items()}
    try:
        saved = sys.modules["peft"].get_peft_model_state_dict(
            root, tokens, root.active_adapter, save_embedding_layers=_has_resized_embeddings(root)
        )
        return {keys[id(token)]: name for name, token in saved.items()}
    except (KeyError, RuntimeError, NotImplementedError):
        return {}


def _has_resized_embeddings(root: Any) -> bool:
    base, origin = root.get_base_model(), root.active_peft_config.base_model_name_or_path
    if not origin or not _is_pretrained(base) or not hasattr(base.config, "vocab_size"):
        return False
    try:
        return bool(
            type(base.config).from_pretrained(origin, local_files_only=True).vocab_size != base.config.vocab_size
        )
    except (OSError, ValueError):
        return False


def spellings(model: ModuleState) -> list[Spelling]:
    """The model's own names come first, and win a tie."""
    own = {key: key for key in model.state}
    found = [Spelling(own)]
    with model.plain[0].exposed() as root:
        base: Any = root
        if _is_peft(root):
            base = root.get_base_model()  # type: ignore[operator]
            own = _base_names(root, list(own))
            found += [Spelling(own), Spelling(_adapter_names(model.plain[0], root))]
    if not _is_pretrained(base):
        return found
    # Many checkpoints are of the model without its head, and hold buffers that it no longer has.
    found.append(Spelling({key: name.removeprefix(f"{base.base_model_prefix}.") for key, name in own.items()}))
    parts = filter(_is_pretrained, base.modules())
    ignored = [pattern for part in parts for pattern in getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ()]
    return [spelling._replace(ignored=list(dict.fromkeys(ignored))) for spelling in found]


def _model_recipe(root: Any) -> dict[str, Any]:
    config = copy.deepcopy(root.config)
    # FSDP2 gives a model a subclass of its own.
    config.architectures = [next(kind for kind in type(root).__mro__ if not kind.__name__.startswith("FSDP")).__name__]
    files = {"config.json": config.to_json_string()}
    if root.can_generate() and (generation := getattr(root, "generation_config", None)):
        files["generation_config.json"] = generation.to_json_string()
    return {"stem": "model", "files": files}


def _adapter_recipe(plain: PlainModel, root: Any) -> dict[str, Any]:
    if not (names := _adapter_names(plain, root)):
        kind = type(root.active_peft_config).__name__
        return {"refusal": f"PEFT computes the adapter of a {kind} when it saves it. Use save_pretrained"}
    config = copy.deepcopy(root.active_peft_config)
    config.inference_mode = True
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        files = {path.name: path.read_text() for path in Path(folder).iterdir()}
    return {"stem": "adapter_model", "files": files, "names": names}


def export_recipes(models: Sequence[ModuleState]) -> dict[str, bytes]:
    """The attachment from which `stillframe export` makes a folder for `from_pretrained`."""
    recipes = {}
    for model in models:
        for plain in model.plain[:1]:
            with plain.exposed() as root:
                if _is_peft(root):
                    recipes[name_of(model.path)] = _adapter_recipe(plain, root)
                elif _is_pretrained(root):
                    recipes[name_of(model.path)] = _model_recipe(root)
    return {"export.json": json.dumps(recipes).encode()} if recipes else {}
