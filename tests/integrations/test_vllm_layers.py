"""vLLM's own MoE layer and loader on one rank, against the float64 reference."""

import contextlib
import functools
import gc
import math
import os
import weakref
from unittest import mock

import pytest
import torch

import expertway as ew
from support import reference, vllm_stand_ins
from support import vllm_layers as layers
from support.engine_formats import FORMATS, in_release
from support.engines import NEW, OLD
from support.packed_checkpoints import gptq
from support.vllm_layers import PREFIX, E

pytestmark = [pytest.mark.cpu, pytest.mark.slow]
BF16 = FORMATS["bf16"]


def life_of_a_layer(rank, format):
    with layers.engine(rank, format.backend), layers.logged() as lines:
        layer, (tensors, weights) = layers.build(format), layers.checkpoint(format)
        experts = layer.routed_experts
        assert type(experts.quant_method.stock).__name__ == format.stock
        list(layer.load_weights(tensors.items()))
        as_loaded = [weakref.ref(each.untyped_storage()) for each in experts.parameters()]
        layers.finish(layer)
        layers.check(layer, weights)
        assert len(lines) == 1 and lines[0].startswith(f"Expertway runs {PREFIX} ({format.held_as or 'torch.bfloat16'}")

        # Every value is kept, and only once. vLLM rounds integers' scales to bfloat16, which holds those of the tests.
        (((*_, gate_up, down), options),) = vllm_stand_ins.calls
        assert options["input_format"] == format.input_format
        for held, values in zip((gate_up, down), weights, strict=True):
            assert getattr(held, "format", None) == format.held_as
            assert torch.equal(held.dequantize(torch.float32) if format.held_as else held.float(), values)
        addresses = {key: each.data_ptr() for key, each in experts.named_parameters()}
        assert sum(each.nbytes for each in experts.parameters()) == gate_up.nbytes + down.nbytes
        gc.collect()
        assert {storage().data_ptr() for storage in as_loaded if storage() is not None} <= set(addresses.values())

        # EPLB takes these views once, and moves experts by their rows.
        rows, order = layer.get_expert_weights(), [2, 0, 3, 3]
        assert all(each.numel() for each in rows)
        for each in rows:
            each.view(torch.uint8).copy_(each.view(torch.uint8)[order])
        layers.finish(layer)
        layers.check(layer, [each[order] for each in weights])

        layers.check(layer, layers.update(layer, format))
        assert {key: each.data_ptr() for key, each in experts.named_parameters()} == addresses
        assert len(lines) == 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_loaded_moved_and_updated(in_vllm, vllm_version, name):
    in_vllm(1, life_of_a_layer, in_release(vllm_version, name))


def update_in_place(rank, name):
    format = FORMATS[name]
    with layers.engine(rank, format.backend):
        (layer, _), (tensors, weights) = layers.loaded(format), layers.checkpoint(format, seed=1)
        addresses = [each.data_ptr() for each in layer.parameters()]
        list(layer.load_weights(tensors.items()))
        layers.finish(layer)
        layers.check(layer, weights)
        assert [each.data_ptr() for each in layer.parameters()] == addresses


@pytest.mark.parametrize("name", ["bf16", "fp8", "ct fp8 channel"])
def test_a_weight_that_is_used_in_place_keeps_its_loader(in_vllm, name):
    in_vllm(1, update_in_place, name)


def update_packed_in_place(rank):
    format = FORMATS["ct int4"]
    with layers.engine(rank, format.backend):
        (layer, weights), (tensors, _) = layers.loaded(format), layers.checkpoint(format, seed=1)
        for end in ("weight_packed", "weight_scale"):
            with pytest.raises(ew.Error, match=f"w2_{end}` has been repacked.*reload_weights"):
                list(layer.load_weights([(f"0.down_proj.{end}", tensors[f"0.down_proj.{end}"])]))
        layers.check(layer, weights)


def test_a_packed_weight_refuses_a_checkpoints_tensors(in_vllm):
    in_vllm(1, update_packed_in_place)


def activate(rank, name, settings, activation):
    with layers.engine(rank):
        layer, weights = layers.loaded(BF16, not name.endswith("no_mul"), activation=name, **settings)
        # The larger inputs reach every clamp, and the smaller ones show alpha.
        for gain in (1, 8):
            layers.check(layer, weights, gain, activation=activation, interleaved=name == "swigluoai")
        assert vllm_stand_ins.calls[0][1]["activation"] == activation


@pytest.mark.parametrize(
    ("name", "settings", "activation"),
    [
        ("silu", {"swiglu_limit": 2.0}, ew.Activation("swiglu", limit=2)),
        ("silu", {"swiglu_alpha": 1.0, "swiglu_beta": 0.0}, ew.Activation("swiglu")),
        ("swigluoai", {}, ew.Activation("swiglu_oai", limit=7, alpha=1.702)),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 3.0, "swiglu_alpha": 0.5, "swiglu_beta": 1.0},
            ew.Activation("swiglu_oai", limit=3, alpha=0.5),
        ),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 3.0, "swiglu_beta": 1.0},
            ew.Activation("swiglu_oai", limit=3, alpha=1),
        ),
        ("swiglustep", {}, ew.Activation("swiglu_post_clamp", limit=7)),
        ("gelu", {}, ew.Activation("geglu")),
        ("gelu_pytorch_tanh", {}, ew.Activation("geglu_tanh")),
        ("silu_no_mul", {}, ew.Activation("silu")),
        ("gelu_no_mul", {}, ew.Activation("gelu")),
        ("relu2_no_mul", {}, ew.Activation("relu2")),
    ],
)
def test_an_activation_keeps_its_constants(in_vllm, name, settings, activation):
    in_vllm(1, activate, name, settings, activation)


def ungated(rank, name):
    with layers.engine(rank, FORMATS[name].backend):
        layers.check(*layers.loaded(FORMATS[name], False, activation="relu2_no_mul"), activation="relu2")


@pytest.mark.parametrize("name", ["modelopt fp8", "modelopt nvfp4", "ct int4"])
def test_quantised_experts_may_have_no_gate(in_vllm, name):
    in_vllm(1, ungated, name)


def in_float16(rank, name):
    format = FORMATS[name]
    with layers.engine(rank, format.backend) as config:
        config.model_config.dtype = torch.float16
        layer, weights = layers.loaded(format, params_dtype=torch.float16)
        x, logits = layers.tokens(format.hidden)
        reference.assert_matches(layers.run(layer, x.half(), logits), layers.expected(x.half(), logits, weights))


@pytest.mark.parametrize("name", ["bf16", "gptq", "awq"])
def test_a_layer_may_be_float16(in_vllm, name):
    in_vllm(1, in_float16, name)


def weight_inputs(rank):
    with layers.engine(rank):
        layer, weights = layers.loaded(BF16, top_k=1, apply_router_weight_on_input=True)
        x, logits = layers.tokens(BF16.hidden)
        factors, ids = logits.softmax(-1).topk(1)
        want = reference.experts(x * factors.to(x.dtype), ids, torch.ones_like(factors), *weights)
        reference.assert_matches(layers.run(layer, x, logits), want)


def test_a_weight_on_the_inputs_is_applied_once(in_vllm):
    in_vllm(1, weight_inputs)


def warm_up(rank, name):
    from expertway import _native

    def described(layer):
        """All that chooses a kernel."""
        layer = layer._replace(x=layer.x.dtype, ids=None, topk_weights=None, gate_up_bias=None, down_bias=None)
        return [(each.data_ptr(), each.shape, each.dtype) if torch.is_tensor(each) else each for each in layer]

    def spied(*args, real=_native.experts):
        calls.append(mock.Mock(wraps=real(*args)))
        return calls[-1]

    format, calls = FORMATS[name], []
    with (
        layers.engine(rank, format.backend),
        mock.patch.object(_native, "experts", side_effect=spied) as checked,
        mock.patch.object(_native, "run_experts", wraps=_native.run_experts) as run,
    ):
        layer, _ = layers.loaded(format, activation="swigluoai", has_bias=name != "ct w4a8")
        assert checked.call_count == calls[0].warm_up.call_count == 1
        layers.run(layer, *layers.tokens(format.hidden))
    warmed, called = (described(call.args[3]) for call in checked.call_args_list + run.call_args_list)
    assert warmed == called


@pytest.mark.parametrize("name", ["bf16", "fp8", "ct w4a8"])
def test_loading_warms_up_the_call_that_is_made(in_vllm, name):
    in_vllm(1, warm_up, name)


def bad_scale(rank, name, key, value):
    format = FORMATS[name]
    with layers.engine(rank, format.backend):
        layer, (tensors, _) = layers.build(format).eval(), layers.checkpoint(format)
        tensors[f"2.down_proj.{key}"][0, 1] = value
        list(layer.load_weights(tensors.items()))
        with pytest.raises(ValueError, match=rf"in `w2_\*` of {PREFIX}, .* is NaN at \[2, 0, 1\]"):
            layers.finish(layer)


@pytest.mark.parametrize("case", [("fp8", "weight_scale_inv", float("nan")), ("ct mxfp4", "weight_scale", 255)])
def test_a_bad_scale_is_an_error_that_names_its_layer(in_vllm, case):
    in_vllm(1, bad_scale, *case)


def missing_global_scale(rank):
    format = FORMATS["modelopt nvfp4"]
    with layers.engine(rank, format.backend):
        layer, (tensors, _) = layers.build(format).eval(), layers.checkpoint(format)
        del tensors["1.up_proj.weight_scale_2"]
        list(layer.load_weights(tensors.items()))
        with pytest.raises(ValueError, match=r"`global_scales` is NaN at \[1, 1\]"):
            layers.finish(layer)
        with pytest.raises(ValueError, match=r"`global_scales` is NaN at \[1, 1\]"):
            layers.update(layers.loaded(format)[0], format, without="1.up_proj.weight_scale_2")


def test_a_global_scale_that_vllm_would_not_miss_is_an_error(in_vllm):
    in_vllm(1, missing_global_scale)


def other_bad_scales(rank):
    with layers.engine(rank, FORMATS["ct nvfp4"].backend):
        layer, (tensors, _) = layers.build(FORMATS["ct nvfp4"]).eval(), layers.checkpoint(FORMATS["ct nvfp4"])
        tensors["2.down_proj.weight_global_scale"].fill_(torch.inf)
        list(layer.load_weights(tensors.items()))
        with pytest.raises(ValueError, match=r"`w2_weight_global_scale` is .* at \[2\]"):
            layers.finish(layer)
    with layers.engine(rank, FORMATS["fp8"].backend):
        layer, _ = layers.loaded(FORMATS["fp8"])
        list(layer.load_weights([("2.down_proj.weight_scale_inv", torch.full((2, 2), torch.nan))]))
        with pytest.raises(ValueError, match=rf"`{PREFIX}.w2_weight_scale_inv` is NaN at \[2, 0, 0\]"):
            layers.finish(layer)


def test_an_infinite_divisor_and_a_bad_scale_loaded_in_place_are_errors(in_vllm):
    in_vllm(1, other_bad_scales)


def two_orders(rank, format, end):
    with layers.engine(rank, format.backend):
        layer, (tensors, _) = layers.build(format).eval(), layers.checkpoint(format)
        tensors[f"1.up_proj.{end}"] = tensors[f"2.up_proj.{end}"]
        with pytest.raises(ew.Error, match="gate and up of expert 1 have different act-orders"):
            list(layer.load_weights(tensors.items()))


@pytest.mark.parametrize(("name", "end"), [("gptq act-order", "g_idx"), ("ct int4 act-order", "weight_g_idx")])
def test_gate_and_up_must_share_an_act_order(in_vllm, vllm_version, name, end):
    in_vllm(1, two_orders, in_release(vllm_version, name), end)


def situ(rank, linear_beta, limit):
    with layers.engine(rank):
        options = {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": linear_beta}
        layers.check(*layers.loaded(BF16, **options), gain=4, activation=ew.Activation("situ", alpha=2.0, limit=limit))


@pytest.mark.parametrize(("linear_beta", "limit"), [(3.0, 3.0), (None, math.inf), (-1.0, math.inf)])
def test_situ_has_the_models_betas(in_vllm, vllm_version, linear_beta, limit):
    if vllm_version == OLD:
        pytest.skip("this release has no such activation")
    in_vllm(1, situ, linear_beta, limit)


def batch_invariant(rank, format):
    with layers.engine(rank, format.backend), mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        layer, weights = layers.loaded(format)
        layers.check(layer, weights)
        x, logits = layers.tokens(format.hidden, 60)
        whole = layers.run(layer, x, logits)
        for size in (1, 2, 9):
            reference.assert_same_bits(layers.run(layer, x[:size], logits[:size]), whole[:size])
        assert vllm_stand_ins.calls[0][1]["batch_invariant"] is True


@pytest.mark.parametrize("name", ["bf16", "fp8", "ct int4"])
def test_batch_invariant_mode(in_vllm, name):
    in_vllm(1, batch_invariant, FORMATS[name])


def dummy_weights(rank, format):
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def all_ones(*sizes, empty=torch.empty, **options):
        """As memory that has been used before may be."""
        tensor = empty(*sizes, **options)
        tensor.view(-1).view(torch.uint8).fill_(255)
        return tensor

    with layers.engine(rank, format.backend) as config:
        config.load_config.load_format = "dummy"
        with mock.patch.object(torch, "empty", all_ones):
            layer = layers.build(format)
        DummyModelLoader(config.load_config).load_weights(layer, config.model_config)
        layers.finish(layer)
        assert layers.run(layer, *layers.tokens(format.hidden)).isfinite().all()


@pytest.mark.parametrize(
    "name", ["ct mxfp4", "ct nvfp4", "gptq", "gptq act-order", "ct int4 act-order", "ct int4 channel"]
)
def test_dummy_weights_are_valid_whatever_the_memory_held(in_vllm, vllm_version, name):
    in_vllm(1, dummy_weights, in_release(vllm_version, name))


def gptq_biases(rank):
    format, generator = FORMATS["gptq"], torch.Generator().manual_seed(0)
    with layers.engine(rank, format.backend):
        layer, (tensors, weights) = layers.build(format), layers.checkpoint(format)
        biases = {name: torch.randn(E, 256, generator=generator).bfloat16() for name in ("gate", "up", "down")}
        tensors |= {f"{e}.{name}_proj.bias": own[e] for name, own in biases.items() for e in range(E)}
        list(layer.load_weights(tensors.items()))
        layers.finish(layer)
        layers.check(
            layer, weights, gate_up_bias=torch.cat((biases["gate"], biases["up"]), 1), down_bias=biases["down"]
        )


def test_biases_that_only_the_checkpoint_declares_are_applied(in_vllm, vllm_version):
    if vllm_version == OLD:
        pytest.skip("this release loads no such biases")
    in_vllm(1, gptq_biases)


def _setting(path, value):
    """Changes vLLM's configuration after its own checks, which want a GPU or a model."""

    def change(config):
        *parents, name = path.split(".")
        for parent in parents:
            config = getattr(config, parent)
        return mock.patch.object(config, name, value)

    return change


def _parameters(change):
    """Makes vLLM's FP8 method create other parameters than it does."""

    def patch(config):
        from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

        def create_weights(self, layer, **options):
            original(self, layer, **options)
            for name, data in change(layer).items():
                setattr(layer, name, None if data is None else torch.nn.Parameter(data, requires_grad=False))

        original = Fp8MoEMethod.create_weights
        return mock.patch.object(Fp8MoEMethod, "create_weights", create_weights)

    return patch


def _subclass(config):
    from vllm.model_executor.layers.quantization import fp8

    return mock.patch.object(fp8, "Fp8MoEMethod", type("Fp8MoEMethod", (fp8.Fp8MoEMethod,), {"__module__": "other"}))


def _not_cuda(config):
    from vllm.platforms import current_platform

    platform = mock.Mock(wraps=current_platform, is_cpu=lambda: False, device_name="rocm")
    return mock.patch("expertway.vllm._refusals.current_platform", platform)


@contextlib.contextmanager
def _fused_shared_experts(config):
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager

    on_gpu = mock.patch.object(ExpertMapManager, "_init_aiter_shared_experts_topK_buffer")
    with on_gpu, mock.patch.dict(os.environ, VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS="1"):
        yield


def _built_in(module):
    """Makes the layer's builder pass for code of that module."""
    return lambda _: mock.patch.dict(vars(layers), __name__=module)


def _gpt_oss_class(config):
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    return mock.patch.object(layers, "build", functools.partial(layers.build, routed_experts_cls=GptOssRoutedExperts))


FP8, PADDED = FORMATS["fp8"], FORMATS["fp8 mxfp4"]
# For each part of a reason: the format, the layer's options, and a patch.
REFUSALS = {
    "elastic expert parallelism": (BF16, {}, _setting("parallel_config.enable_elastic_ep", True)),
    "weights are offloaded": (BF16, {}, _setting("offload_config.uva.cpu_offload_gb", 1)),
    "are offloaded": (BF16, {}, _setting("offload_config.prefetch.offload_group_size", 2)),
    "the platform is rocm": (BF16, {}, _not_cuda),
    "shared experts are fused": (BF16, {"n_shared_experts": 1}, _fused_shared_experts),
    "the activations are torch.float16": (BF16, {}, _setting("model_config.dtype", torch.float16)),
    "I is 100 on a rank": (BF16._replace(inner=100), {}, None),
    "has 40 inputs, but needs a multiple of 16": (FORMATS["fp8 tensor"]._replace(inner=40), {}, None),
    "there are 2049 experts": (BF16._replace(hidden=8, inner=8), {"num_experts": 2049}, None),
    "top_k is 33": (BF16._replace(hidden=8, inner=8), {"num_experts": 64, "top_k": 33}, None),
    "the activation is gelu_tanh_no_mul": (BF16, {"activation": "gelu_tanh_no_mul"}, None),
    "the activation is relu2,": (BF16, {"activation": "relu2"}, None),
    "silu with swiglu_limit=None, swiglu_alpha=1.5": (BF16, {"swiglu_alpha": 1.5}, None),
    "swiglu_beta=1.0, for which": (PADDED, {"swiglu_limit": 7.0, "swiglu_beta": 1.0}, None),
    "swiglu_limit=0.0": (BF16, {"swiglu_limit": 0.0}, None),
    "gelu with swiglu_limit=7.0": (BF16, {"activation": "gelu", "swiglu_limit": 7.0}, None),
    "swigluoai with swiglu_limit=5.0": (BF16, {"activation": "swigluoai", "swiglu_limit": 5.0}, None),
    "swiglustep with swiglu_limit=5.0": (BF16, {"activation": "swiglustep", "swiglu_limit": 5.0}, None),
    "swiglu_beta=None, for which": (BF16, {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0}, None),
    "has gpt-oss's clamp and alpha": (PADDED._replace(settings={"quant_method": "gpt_oss_mxfp4"}), {}, None),
    "needs `w13_bias` to be [4, 512], but vLLM's method has None": (FORMATS["ct mxfp8"], {"has_bias": True}, None),
    "cannot read the parameters `w2_*`": (FORMATS["ct mxfp4"]._replace(inner=48), {}, None),
    "shape [4, 256, 128], but the layer needs [4, 256, 256]": (
        FORMATS["fp8 tensor"],
        {},
        _parameters(lambda it: {"w2_weight": it.w2_weight[..., :128]}),
    ),
    "the weights of Int8OnlineMoEMethod": (FP8._replace(settings={"quant_method": "experts_int8"}), {}, None),
    "does not read the weights of Fp8MoEMethod": (FP8, {}, _subclass),
    "would not apply: w2_offset": (FP8, {}, _parameters(lambda _: {"w2_offset": torch.ones(E)})),
    "would not apply: output_scale": (FP8, {}, _parameters(lambda _: {"output_scale": torch.ones(E)})),
    "has no parameter `w2_weight_scale_inv`": (FP8, {}, _parameters(lambda _: {"w2_weight_scale_inv": None})),
    "`w2_weight` is torch.uint8": (FP8, {}, _parameters(lambda it: {"w2_weight": it.w2_weight.view(torch.uint8)})),
}
REFUSALS_OF_ONE = {
    OLD: {"drops the act-order": (FORMATS["gptq ragged"]._replace(settings=gptq(64, True, desc_act=True)), {}, None)},
    NEW: {
        "gives no activation_situ_beta": (BF16, {"activation": "situ"}, None),
        "back end is passthrough": (BF16, {}, _setting("parallel_config.all2all_backend", "passthrough")),
        "code in vllm.models.ergo may rely": (BF16, {}, _built_in("vllm.models.ergo.nvidia.moe")),
        "what gpt-oss's loader puts": (FORMATS["ct nvfp4"], {}, _gpt_oss_class),
    },
}


def refuse(rank, version, reason):
    format, options, patch = (REFUSALS | REFUSALS_OF_ONE[version])[reason]
    with layers.engine(rank, format.backend) as config, patch(config) if patch else contextlib.nullcontext():
        layers.assert_left_to_vllm(format, reason, **options)


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_layer_is_left_to_vllm(in_vllm, vllm_version, reason):
    in_vllm(1, refuse, vllm_version, reason)


def test_a_layer_is_left_to_this_release(in_vllm, vllm_version):
    for reason in REFUSALS_OF_ONE[vllm_version]:
        in_vllm(1, refuse, vllm_version, reason)


def mixed_model(rank):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    class OwnExperts(RoutedExperts):
        pass

    options = [{}, {}, {}, {"swiglu_alpha": 2.0}, {}, {"routed_experts_cls": OwnExperts}]
    with layers.engine(rank), layers.logged() as lines:
        built = [layers.build(BF16, prefix=f"layers.{n}.experts", **own) for n, own in enumerate(options)]
        torch.nn.ModuleList(built).eval().eval()
        assert [line.partition(":")[0] for line in lines] == [
            "Expertway leaves each OwnExperts to vLLM",
            "Expertway runs layers.{0-2,4}.experts (torch.bfloat16).",
            "Expertway leaves layers.3.experts to vLLM",
        ]
        if vllm_stand_ins.is_new():
            return
        # vLLM 0.26 has PyTorch code for the CPU, with which a layer that was refused can be seen to run.
        layer, weights = layers.loaded(BF16._replace(inner=100))
        x, logits = layers.tokens(BF16.hidden)
        reference.assert_matches(layers.run(layer, x, logits, calls=0), layers.expected(x, logits, weights))


def test_the_log_has_one_line_for_each_kind_of_layer(in_vllm):
    in_vllm(1, mixed_model)
