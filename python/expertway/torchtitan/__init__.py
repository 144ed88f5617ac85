"""Expertway's fused experts for torchtitan: `--override expertway.torchtitan.fused_experts`.

Importing this only offers the override.
"""

from typing import Any

from torchtitan.config import derive, override
from torchtitan.models.common.moe import RoutedExperts

from .._engines._settings import refuse
from ._experts import FusedExperts

__all__ = ["fused_experts"]


# torchtitan names an override by the module that defines it.
@override(target=RoutedExperts.Config, description="Expertway's fused experts")
def fused_experts(config: Any) -> Any:
    """A `RoutedExperts.Config` that builds experts with the same parameters, which run on Expertway."""
    if type(config) not in (RoutedExperts.Config, FusedExperts.Config):
        refuse("routed_experts", type(config), "a RoutedExperts.Config", "a subclass may compute something else")
    return derive(config, FusedExperts.Config)
