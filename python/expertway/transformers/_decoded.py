"""Refuses experts that transformers gave wrong values when it decoded an FP8 checkpoint to 16 bits."""

import weakref
from collections.abc import Collection
from typing import Any

from .._native import Error
from ._probe import has_experts

# What happened to an experts module. A model can be switched to Expertway long after it was loaded.
_faults: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def note_faults(model: Any, quantizer: Any, unread: Collection[str]) -> None:
    settings = getattr(quantizer, "quantization_config", None)
    if getattr(settings, "quant_method", None) not in ("fp8", "mxfp8") or not getattr(settings, "dequantize", False):
        return
    blocks = getattr(settings, "weight_block_size", None) or ()
    for path, module in model.named_modules():
        if not has_experts(module):
            continue
        # It looks only for the scales of tensors called `weight`, and takes all of a matrix's blocks to be equal.
        if f"{path}.down_proj_scale_inv" in unread:
            _faults[module] = f"it dropped `{path}.down_proj_scale_inv`"
        elif any(size > block and size % block for size in module.down_proj.shape[1:] for block in blocks):
            sizes = list(module.down_proj.shape[1:])
            _faults[module] = f"blocks of {list(blocks)} do not divide the matrices of `{path}`, which are {sizes}"


def require_sound(model: Any) -> None:
    if fault := next((_faults[module] for module in model.modules() if module in _faults), None):
        raise Error(
            f"transformers has decoded the FP8 experts to wrong values, since {fault}. Load the model with "
            "expertway.transformers.from_pretrained, which keeps them in FP8 on any device."
        )
