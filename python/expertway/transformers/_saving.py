"""Saves a model whose experts are spread over ranks."""

import inspect
from typing import Any

from torch import Tensor, nn

from .._arguments import require_type
from ..distributed import _shard_state
from ..distributed._expert_tensor import ExpertTensor


def gather_state(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` with every expert, for `save_pretrained`. All ranks call this at once.

    Rank 0 of the group gets it, with what it has gathered on the CPU. The others get an empty dict.
    """
    require_type("model", model, nn.Module, "a torch.nn.Module")
    layers = (module._expertway_layer for module in model.modules() if hasattr(module, "_expertway_layer"))
    layer: Any = next(layers, None)
    if layer is None:
        raise ValueError("`model` has no experts on an ExpertGroup; load it with `ep`, or call its `state_dict`")
    state = {}
    for key, entry in model.state_dict().items():
        if hasattr(entry, "device_mesh"):
            is_spread = isinstance(entry, ExpertTensor)
            entry = _shard_state.on_first_rank(entry) if is_spread else entry.full_tensor().cpu()
        if layer.ep.rank == 0:
            state[key] = entry
    return state


def save_pretrained(model: Any, /, *args: Any, **options: Any) -> Any:
    """Takes the place of the model's own. It gathers nothing, since `Trainer` calls it on one rank alone."""
    save = type(model).save_pretrained
    given = inspect.signature(save).bind(model, *args, **options).arguments
    # A model with adapters saves only those.
    if getattr(model, "_hf_peft_config_loaded", False):
        return save(model, *args, **options)
    state = given.get("state_dict")
    if state is not None and not model.should_save_on_this_rank(given.get("is_main_process", True)):
        return None
    for key, own in model.state_dict().items():
        entry = (state or {}).get(key)
        if hasattr(own, "device_mesh") and (entry is None or hasattr(entry, "device_mesh") or entry.shape != own.shape):
            raise ValueError(
                f"`state_dict` must hold the whole of `{key}`, which is spread over ranks; call "
                "expertway.transformers.gather_state(model) on all ranks, and pass the result as `state_dict`"
            )
    return save(model, *args, **options)
