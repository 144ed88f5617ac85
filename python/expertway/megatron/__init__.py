"""Expertway's fused experts for Megatron-Core, to be named in a model's spec. Importing this changes nothing."""

from ._experts import GroupedMLP
from ._specs import gpt_spec, replace_experts

__all__ = ["GroupedMLP", "gpt_spec", "replace_experts"]
