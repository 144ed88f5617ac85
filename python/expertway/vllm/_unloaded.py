"""Guards the values that vLLM's loaders may leave unwritten, or write twice, and that Expertway reads."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from .._native import Error

_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
# In E8M0, 2^-7.
_DUMMY_SCALE = 120


def preset(layer: Any, stock: Any) -> None:
    """Fills a new layer's parameters."""
    is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
    for name, parameter in layer.named_parameters(recurse=False):
        data = parameter.data
        # vLLM's kernels read only the gate's global scale. A loader that leaves out the other must not pass unnoticed.
        if name.endswith(_GLOBAL_SCALES):
            data.fill_(torch.nan)
        # vLLM 0.26 makes dummy values for floats alone.
        elif is_dummy and name.endswith("weight_scale") and data.dtype == torch.uint8:
            data.fill_(_DUMMY_SCALE)
        elif is_dummy and name.endswith("g_idx") and data.numel():
            size = (getattr(stock, "weight_quant", None) or stock.quant_config).group_size or -1
            data.copy_(torch.arange(data.shape[1]) // (size if size > 0 else data.shape[1]))


def before_gate_or_up(parameter: Tensor, loaded: Tensor, name: str, expert: int) -> None:
    """Sees each tensor of a gate or up projection on its way into `parameter`, which an update has made anew."""
    if name.endswith(_GLOBAL_SCALES) and "_is_preset" not in vars(parameter):
        parameter.data.fill_(torch.nan)
        vars(parameter)["_is_preset"] = True
    elif name.endswith("g_idx"):
        first = vars(parameter).setdefault("_orders", {}).setdefault(expert, loaded.cpu().clone())
        if not torch.equal(first, loaded.cpu()):
            raise Error(
                f"in `{name}`, the gate and up of expert {expert} have different act-orders, but vLLM holds one for "
                "both; quantise the model again"
            )
