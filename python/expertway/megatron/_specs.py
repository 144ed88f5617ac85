"""Names the experts in Megatron's specs."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from ._experts import GroupedMLP

_Spec = TypeVar("_Spec")


def replace_experts(spec: _Spec) -> _Spec:
    """A copy of the spec of a layer or a block, in which every MoE layer builds a `GroupedMLP`."""
    spec = copy.deepcopy(spec)
    found = list(_moe_submodules(spec))
    # A block is one pipeline stage, which may have only dense layers.
    if not found and not isinstance(spec, TransformerBlockSubmodules):
        raise ValueError(
            f"`spec` is a {type(spec).__name__} with no MoE layer, but must have one; make it with `num_experts`"
        )
    for submodules in found:
        submodules.experts = GroupedMLP
    return spec


def gpt_spec(config: Any, vp_stage: int | None = None) -> Any:
    """The spec that Megatron-LM would choose for a `GPTModelConfig`, with Expertway's experts. It is for `--spec`."""
    # Programs that use only Megatron-Core need not pay for this import.
    from megatron.training.models.gpt import default_layer_spec

    if config.transformer.num_moe_experts is None:
        raise ValueError("`num_moe_experts` is None, but must be set for a model to have experts")
    return replace_experts(default_layer_spec(config, vp_stage))


def _moe_submodules(node: Any) -> Iterator[Any]:
    if isinstance(node, MoESubmodules):
        yield node
    else:
        for child in _children(node):
            yield from _moe_submodules(child)


def _children(node: Any) -> list[Any]:
    if isinstance(node, functools.partial):
        return [*node.args, *node.keywords.values()]
    if dataclasses.is_dataclass(type(node)):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    if isinstance(node, dict):
        return list(node.values())
    return list(node) if isinstance(node, (list, tuple)) else []
