"""torchtitan's `RoutedExperts` under the override: each setting is honoured as stock honours it, or refused."""

import dataclasses
import importlib
from unittest import mock

import pytest
import torch

import expertway as ew
from support import reference, trainers
from support.reference import TOLERANCE, assert_gradients_match, assert_matches

pytestmark = [pytest.mark.cpu, pytest.mark.slow, pytest.mark.xdist_group("torchtitan_layers")]
T, H, I, E, K = 37, 64, 32, 8, 2


def config_of(activation="SwiGLU", options=None, biased=False, dispatcher="LocalTokenDispatcher", **padding):
    from torchtitan.models.common import GroupedLinear
    from torchtitan.models.common import activation as activations
    from torchtitan.models.common.moe import RoutedExperts, token_dispatcher
    from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

    linear = GptOssGroupedLinear if biased else GroupedLinear
    return RoutedExperts.Config(
        w13=linear.Config(group_size=E, in_features=H, out_features=I, num_linears=2),
        w2=linear.Config(group_size=E, in_features=I, out_features=H),
        token_dispatcher=getattr(token_dispatcher, dispatcher).Config(num_experts=E, top_k=K, **padding),
        activation_fn=getattr(activations, activation).Config(**options or {}),
    )


def matches(rank, settings, activation):
    from expertway.torchtitan import fused_experts

    torch.manual_seed(0)
    stock, ours = config_of(**settings).build(), fused_experts(config_of(**settings)).build()
    # The master weights are float32, and both sides round them.
    stock.load_state_dict({name: (torch.randn_like(p) / 4).bfloat16() for name, p in stock.state_dict().items()})
    ours.load_state_dict(stock.state_dict())
    x, grad = torch.randn(T, H).bfloat16().requires_grad_(), torch.randn(T, H).bfloat16()
    scores, ids = torch.rand(T, E - 1).topk(K)
    routing = scores.requires_grad_(), ids, ids.flatten().bincount(minlength=E)
    with trainers.counted() as calls:
        y = ours(x, *routing)
        y.backward(grad)
    assert calls == {"forward": 1, "backward": 1}
    assert (y - stock(x, *routing)).float().norm() < 2**-6 * y.float().norm()

    def operands(part):
        found = {"gate_up": part(ours.w13.weight).flatten(1, 2), "down": part(ours.w2.weight)}
        if settings.get("biased"):
            found |= {"gate_up_bias": part(ours.w13.bias).flatten(1), "down_bias": part(ours.w2.bias)}
        return found | {"x": part(x), "topk_weights": part(scores)}

    arguments = operands(torch.Tensor.detach) | {"ids": ids, "activation": activation}
    assert_matches(y, reference.experts(**arguments))
    want = reference.gradients(reference.experts, arguments, grad)
    assert_gradients_match(operands(lambda each: each.grad), want, TOLERANCE[y.dtype])


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({}, "swiglu"),
        ({"dispatcher": "AllToAllTokenDispatcher"}, "swiglu"),
        (
            {"activation": "ClampedSwiGLU", "options": {"swiglu_alpha": 1.2, "swiglu_limit": 20.0}, "biased": True},
            ew.Activation("swiglu_oai", alpha=1.2, limit=20.0),
        ),
        (
            {"activation": "SiTUGLU", "options": {"beta": 2.0, "linear_beta": 3.0}},
            ew.Activation("situ", alpha=2.0, limit=3.0),
        ),
    ],
    ids=["local", "all-to-all", "gpt-oss", "situ"],
)
def test_the_experts_match_stock_and_float64(in_torchtitan, settings, activation):
    in_torchtitan(1, matches, settings, activation)


def refuses(rank):
    from torchtitan.models.common import Identity
    from torchtitan.models.common.activation import SiTUGLU
    from torchtitan.models.common.moe.sharding import routed_experts_sharding_config

    from expertway.torchtitan import fused_experts

    def subclassed(config):
        fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        return type("Other", (type(config),), {})(**fields)

    plain, replace = config_of(), dataclasses.replace
    for name, config in {
        "routed_experts": subclassed(plain),
        "w13": replace(plain, w13=subclassed(plain.w13)),
        "w2": replace(plain, w2=subclassed(plain.w2)),
        "w2.sharding_config": replace(plain, w2=replace(plain.w2, sharding_config=routed_experts_sharding_config())),
        "w2.in_features": replace(plain, w13=replace(plain.w13, out_features=20), w2=replace(plain.w2, in_features=20)),
        "activation_fn": replace(plain, activation_fn=subclassed(plain.activation_fn)),
        "activation_fn.linear_beta": replace(plain, activation_fn=SiTUGLU.Config()),
        "output_postprocess": replace(plain, output_postprocess=Identity.Config()),
    }.items():
        with pytest.raises(ValueError, match=f"`{name}` is "):
            fused_experts(config).build()
    with mock.patch("torchtitan.__version__", "0.5.0"), pytest.raises(ew.Error, match=r"0\.5\.0, .* need 0\.4"):
        fused_experts(plain).build()


def test_settings_are_refused_by_name(in_torchtitan):
    in_torchtitan(1, refuses)


def builds(rank, family, flavor):
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.common.moe import RoutedExperts

    from support.torchtitan_models import overridden

    def model(edit):
        flavors = importlib.import_module(f"torchtitan.models.{family}.flavors")
        config = flavors.build_model_config(flavor, parallelism=ParallelismConfig(), attn_backend="flex")
        with torch.device("meta"):
            built = edit(config).build()
        homes = {type(each).__module__.partition(".")[0] for each in built.modules() if isinstance(each, RoutedExperts)}
        return homes, [(name, value.shape) for name, value in built.state_dict().items()]

    (stock_homes, stock_state), (homes, state) = model(lambda config: config), model(overridden)
    assert (stock_homes, homes) == ({"torchtitan"}, {"expertway"}) and state == stock_state


@pytest.mark.parametrize(
    ("family", "flavor"), [("qwen3", "debugmodel_moe"), ("deepseek_v3", "debugmodel"), ("gpt_oss", "debugmodel")]
)
def test_a_model_builds_with_the_stock_state(in_torchtitan, family, flavor):
    in_torchtitan(1, builds, family, flavor)
