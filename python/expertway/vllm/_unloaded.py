"""Guards the values that vLLM's loaders may leave unwritten, or write twice, and that Expertway reads."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from .._engines._parts import GLOBAL_SCALES, make_dummy_valid, require_one_act_order


def preset(layer: Any, stock: Any) -> None:
    """Fills a new layer's parameters."""

    def group_size() -> int | None:
        return (getattr(stock, "weight_quant", None) or stock.quant_config).group_size

    is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
    for name, parameter in layer.named_parameters(recurse=False):
        data = parameter.data
        # vLLM's kernels read only the gate's global scale. A loader that leaves out the other must not pass unnoticed.
        if name.endswith(GLOBAL_SCALES):
            data.fill_(torch.nan)
        elif is_dummy:
            make_dummy_valid(name, data, group_size)


def before_gate_or_up(parameter: Tensor, loaded: Tensor, name: str, expert: int) -> None:
    """Sees each tensor of a gate or up projection on its way into `parameter`, which an update has made anew."""
    if name.endswith(GLOBAL_SCALES) and "_is_preset" not in vars(parameter):
        parameter.data.fill_(torch.nan)
        vars(parameter)["_is_preset"] = True
    elif name.endswith("g_idx"):
        require_one_act_order("vLLM", parameter, loaded, name, expert)
