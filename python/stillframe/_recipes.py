"""What a checkpoint records about its models for `stillframe export`."""

import json
from collections.abc import Sequence
from typing import Any

from stillframe._description import name_of
from stillframe._errors import listed
from stillframe._models import ModuleState
from stillframe.adapters import huggingface


def _recipe(model: ModuleState) -> dict[str, Any]:
    if own := [key for plain in model.plain for key in plain.state if key not in model.state]:
        return {"refusal": f"each rank has its own {listed(own, limit=5)}"}
    try:
        return huggingface.recipe(model.plain[0]) if model.plain else {}
    except Exception as error:  # Only an export needs it, so it must not stop training.
        return {"refusal": str(error).encode(errors="backslashreplace").decode()}


def export_recipes(models: Sequence[ModuleState]) -> dict[str, bytes]:
    recipes = {name_of(model.path): recipe for model in models if (recipe := _recipe(model))}
    return {"export.json": json.dumps(recipes).encode()} if recipes else {}
