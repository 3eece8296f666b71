import dataclasses
from typing import Any, Literal

from stillframe._errors import CheckpointError


@dataclasses.dataclass
class StateDictOptions:
    """torch's options of the same name, and two more."""

    full_state_dict: bool = False
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    keep_submodule_prefixes: bool = True
    strict: bool = True
    broadcast_from_rank0: bool = False
    flatten_optimizer_state_dict: bool = False
    dsd_fqn_modifiers: str = "_fqn_modifiers"
    rank0_only: bool | None = None
    """Whether only rank 0 gets a full state dict. By default it is so with `cpu_offload`."""
    optimizer_keys: Literal["name", "index"] = "name"
    """With "index", the result loads into a plain optimizer through its own `load_state_dict`."""

    @staticmethod
    def of(given: Any) -> "StateDictOptions":
        """Accepts None, these options or torch's."""
        names = [field.name for field in dataclasses.fields(StateDictOptions)]
        if given is not None and not hasattr(given, "full_state_dict"):
            raise CheckpointError(f"options must be a StateDictOptions, not {type(given).__name__}")
        options = StateDictOptions(**{name: getattr(given, name) for name in names if hasattr(given, name)})
        if options.optimizer_keys not in ("name", "index"):
            raise CheckpointError(f"optimizer_keys must be 'name' or 'index', not {options.optimizer_keys!r}")
        for needs_full in ("broadcast_from_rank0", "rank0_only"):
            if getattr(options, needs_full) and not options.full_state_dict:
                raise CheckpointError(f"{needs_full} needs full_state_dict=True")
        if options.rank0_only is None:
            options.rank0_only = options.full_state_dict and options.cpu_offload
        return options
