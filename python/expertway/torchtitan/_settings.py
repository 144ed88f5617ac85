"""Reads a `RoutedExperts.Config`: its activation, and the settings that the experts cannot honour."""

from typing import Any

import torchtitan
from torchtitan.models.common.activation import ClampedSwiGLU, SiTUGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from .._engines._settings import refuse, require_multiple, require_release
from .._runtime._activation import Activation

_RELEASE = "0.4"
_NOT_CALLED = "the kernels read its parameters, and it is never called"


def check(config: Any) -> None:
    """Refuses what `activation_of` does not."""
    require_release("torchtitan", torchtitan.__version__, _RELEASE)
    if config.output_postprocess is not None:
        reason = "the kernels sum the experts' results at once"
        refuse("output_postprocess", type(config.output_postprocess), "None", reason)
    for name in ("w13", "w2"):
        linear = getattr(config, name)
        # Quantisation and LoRA make subclasses.
        if type(linear) not in (GroupedLinear.Config, GptOssGroupedLinear.Config):
            refuse(name, type(linear), "a plain GroupedLinear.Config, or gpt-oss's", _NOT_CALLED)
        sharding = linear.sharding_config
        if sharding is not None and sharding != type(sharding)(state_shardings=sharding.state_shardings):
            refuse(f"{name}.sharding_config", sharding, "one with only `state_shardings`", _NOT_CALLED)
        require_multiple(f"{name}.in_features", linear.in_features, 8)


def activation_of(config: Any) -> Activation:
    function = config.activation_fn
    if type(function) is SwiGLU.Config:
        return Activation("swiglu")
    if type(function) is ClampedSwiGLU.Config:
        return Activation("swiglu_oai", limit=function.swiglu_limit, alpha=function.swiglu_alpha)
    if type(function) is not SiTUGLU.Config:
        refuse("activation_fn", type(function), "SwiGLU, ClampedSwiGLU or SiTUGLU", "the kernels apply it themselves")
    if function.linear_beta is None:
        refuse("activation_fn.linear_beta", None, "set", "a soft clamp covers both gate and up")
    return Activation("situ", limit=function.linear_beta, alpha=function.beta)
