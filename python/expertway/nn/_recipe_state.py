"""Puts the histories of a module's recipes in its `state_dict()`.

They are not buffers: DistributedDataParallel would overwrite each rank's with rank 0's, `.to()` would round them, and a
state without them would not load. No result depends on a history, so one that is missing or spare is no error.
"""

from typing import Any

from torch import nn

from ..quantization._recipe import Recipe

# A key is also the path of attributes to its tensor, which torch.distributed.checkpoint walks.
_SUFFIX = ".amax_history"
# What DistributedDataParallel and torch.compile add to a key.
_WRAPPERS = ("module", "_orig_mod")


def attach(module: nn.Module, *names: str) -> None:
    """From now on, `module` saves and loads the state of whatever recipes its attributes `names` hold."""
    known = vars(module).get("_recipe_names")
    if known is None:
        module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)
    vars(module)["_recipe_names"] = tuple(dict.fromkeys((*(known or ()), *names)))


def _save(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in module._recipe_names:
        recipe = getattr(module, name, None)
        if isinstance(recipe, Recipe) and (history := recipe.amax_history) is not None:
            # As with a parameter, loading into the entry in place reaches the module. But safetensors refuses entries
            # that share memory, which those of a shared recipe would.
            is_repeat = any(value is history for value in state.values())
            state[prefix + name + _SUFFIX] = history.clone() if is_repeat else history


def _load(
    module: Any,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    for name in module._recipe_names:
        key, recipe = prefix + name + _SUFFIX, getattr(module, name, None)
        # `set_model_state_dict` puts a wrapper's name back only in the keys of parameters and buffers.
        unexpected[:] = [each for each in unexpected if not each.endswith(_SUFFIX) or _bare(each) != _bare(key)]
        if (history := state.pop(key, None)) is not None and isinstance(recipe, Recipe):
            try:
                recipe._restore(f"`{key}`", history)
            except (TypeError, ValueError) as error:
                errors.append(str(error))


def _bare(key: str) -> list[str]:
    return [part for part in key.split(".") if part not in _WRAPPERS]
