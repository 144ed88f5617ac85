"""SGLang's MoE layer and loaders on one rank, against the float64 reference."""

import contextlib
import gc
import math
import os
import pkgutil
import weakref
from unittest import mock

import pytest
import torch

import expertway as ew
from support import reference, sglang_stand_ins
from support import sglang_layers as layers
from support.engine_formats import FORMATS, E, checkpoint, native_fp8
from support.packed_checkpoints import gptq
from support.problems import F16, F32
from support.sglang_engine import logged, scheduler
from support.sglang_layers import LOADED, PREFIX

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

PLAIN = LOADED["bf16"]
IN_PLACE = ["bf16", "fp8", "fp8 tensor", "ct fp8 block", "ct fp8 channel", "ct fp8 tensor", "modelopt fp8"]


@pytest.fixture
def config(tmp_path):
    return layers.write_config(tmp_path)


@pytest.fixture
def on(in_sglang, config):
    """`on(body, *arguments)` calls `body(*arguments)` in a scheduler that has the switch, and `flags` too."""
    return lambda body, *arguments, flags=(): in_sglang(1, switched_on, config, flags, body, arguments)


def switched_on(rank, folder, flags, body, arguments):
    with layers.switched_on(rank, folder, *flags):
        layers.report()
        body(*arguments)


def life_of_a_layer(name):
    from sglang.srt.layers.moe.utils import filter_moe_weight_param_global_expert
    from sglang.srt.model_executor.model_runner_components.weight_updater import _unsupported_derived_weight_cache_error

    format = LOADED[name]
    layer, (tensors, weights) = layers.build(format, routed_scaling_factor=2.5), checkpoint(format)
    method = layer.quant_method
    assert type(method.stock).__name__ == format.stock and layer.runner_backend.value == "expertway"
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    cast = ", with FP8 activations on Hopper" if format.input_format else ""
    assert layers.report() == [f"Expertway runs {PREFIX} ({format.held_as or 'torch.bfloat16'}{cast})."]
    layers.load(layer, tensors)
    storages = [weakref.ref(each.untyped_storage()) for each in layer.parameters() if each.nbytes > 2**10]
    layers.finish(layer)
    layers.check(layer, weights, scale=2.5)
    assert sglang_stand_ins.calls[0][1]["input_format"] == format.input_format

    # The parameters hold the weights once, and nothing else holds any.
    gc.collect()
    held = {each.untyped_storage().data_ptr() for each in layer.parameters()}
    assert all(each() is None or each().data_ptr() in held for each in storages)
    needed = sum(each.nbytes for each in method._experts[:2])
    assert needed <= sum(each.nbytes for each in layer.parameters()) < 1.05 * needed

    # EPLB moves these rows.
    for key, each in layer.named_parameters():
        if filter_moe_weight_param_global_expert(key, each, E):
            assert each.is_contiguous()
            each.data.view(E, -1).view(torch.uint8).copy_(each.data.view(E, -1).view(torch.uint8).flip(0))
    layers.check(layer, [each.flip(0) for each in weights], scale=2.5)

    addresses, (tensors, others) = [each.data_ptr() for each in layer.parameters()], checkpoint(format, seed=1)
    if name in IN_PLACE:
        assert _unsupported_derived_weight_cache_error(layer) is None
        layers.load(layer, tensors)
        # Some of SGLang's updates do not process the weights again.
        layers.check(layer, others, scale=2.5)
    else:
        assert "cannot be updated" in _unsupported_derived_weight_cache_error(layer)
        with pytest.raises(ew.Error, match=f"repacked the weights of {PREFIX}, so they cannot be updated"):
            layers.load(layer, tensors)
        others = [each.flip(0) for each in weights]
    layers.finish(layer)
    layers.check(layer, others, scale=2.5)
    assert addresses == [each.data_ptr() for each in layer.parameters()]


@pytest.mark.parametrize("name", LOADED)
def test_a_format_is_loaded_moved_and_either_updated_or_not(on, name):
    on(life_of_a_layer, name)


def activate(settings, activation, interleaved):
    layer, weights = layers.loaded(PLAIN, **settings)
    layers.check(layer, weights, gain=8, activation=activation, interleaved=interleaved)


OAI = {"gemm1_alpha": 1.25, "gemm1_clamp_limit": 3.0}


@pytest.mark.parametrize(
    ("settings", "activation", "interleaved"),
    [
        ({"swiglu_limit": 2.0}, ew.Activation("swiglu", limit=2.0), False),
        ({"gemm1_clamp_limit": 0.5}, ew.Activation("swiglu_post_clamp", limit=0.5), False),
        (OAI, ew.Activation("swiglu_oai", limit=3.0, alpha=1.25), True),
        (
            OAI | {"gate_up_interleaved": False, "gemm1_beta": 1.0},
            ew.Activation("swiglu_oai", limit=3, alpha=1.25),
            False,
        ),
        (OAI | {"activation": "situ"}, ew.Activation("situ", limit=3.0, alpha=1.25), False),
        ({"activation": "situ"}, ew.Activation("situ", limit=math.inf, alpha=4.0), False),
        ({"activation": "gelu"}, "geglu", False),
        ({"activation": "gelu_tanh"}, "geglu_tanh", False),
        *(({"activation": name, "is_gated": False}, name, False) for name in ("silu", "gelu", "relu2")),
    ],
    ids=str,
)
def test_an_activation_keeps_its_constants(on, settings, activation, interleaved):
    on(activate, settings, activation, interleaved)
    on(is_called_with, settings, ew.Activation(activation) if isinstance(activation, str) else activation)


def is_called_with(settings, activation):
    """The two GeGLUs differ by less than the tolerance."""
    layers.run(layers.loaded(PLAIN, **settings)[0], *layers.tokens(PLAIN.hidden))
    assert sglang_stand_ins.calls[0][1]["activation"] == activation


def with_options(name, settings, options):
    layers.check(*layers.loaded(LOADED[name], **settings), **options)


@pytest.mark.parametrize("name", ["fp8", "fp8 tensor", "modelopt nvfp4"])
def test_quantised_experts_may_have_no_gate(on, name):
    on(with_options, name, {"activation": "relu2", "is_gated": False}, {"activation": "relu2"})


@pytest.mark.parametrize("name", ["bf16", "fp8", "gptq"])
def test_a_layer_may_be_float16(on, name):
    on(with_options, name, {"params_dtype": F16}, {})


def clamp_late():
    from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter

    layer, (tensors, weights) = layers.build(PLAIN), checkpoint(PLAIN)
    layers.load(layer, tensors)
    layer.moe_runner_config.gemm1_clamp_limit = 0.5
    layers.finish(layer)
    layers.check(layer, weights, gain=8, activation=ew.Activation("swiglu_post_clamp", limit=0.5))
    layer.moe_runner_config.swiglu_limit = 2.0
    with pytest.raises(ew.Error, match=r"swiglu_limit=2\.0, for which Expertway has no formula"):
        layers.finish(layer)
    exporter = mock.Mock(get_model=lambda: layer)
    assert "could not load again" in WeightExporter._weight_export_unsupported_reason(exporter)


def test_a_clamp_that_is_set_late_is_applied_and_no_weight_is_exported(on):
    on(clamp_late)


def compile_runner():
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    from expertway import functional

    (layer, _), (x, ids, topk_weights) = layers.loaded(LOADED["gptq"]), layers.tokens(PLAIN.hidden)
    given = StandardDispatchOutput(x, None, StandardTopKOutput(topk_weights, ids, None))
    with (
        mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"),
        mock.patch.object(functional, "experts", functional.experts.__wrapped__),
    ):
        graphs = []
        run = torch.compile(
            layer.quant_method.apply, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )
        reference.assert_same_bits(
            run(layer, given).hidden_states, layer.quant_method.apply(layer, given).hidden_states
        )
    assert "expertway.experts_into" in graphs[0].code


def test_the_runner_compiles_as_one_graph(on):
    on(compile_runner)


def weight_inputs():
    layer, weights = layers.loaded(PLAIN, top_k=1, apply_router_weight_on_input=True)
    x, ids, topk_weights = layers.tokens(PLAIN.hidden, gain=4, top_k=1)
    want = reference.experts(x * topk_weights, ids, torch.ones_like(topk_weights), *weights)
    reference.assert_matches(layers.run(layer, x, ids, topk_weights), want)


def test_a_weight_on_the_inputs_is_applied_once(on):
    on(weight_inputs)


def no_tokens():
    assert layers.run(layers.loaded(PLAIN)[0], *layers.tokens(PLAIN.hidden, count=0)).shape == (0, PLAIN.hidden)


def test_a_batch_may_be_empty(on):
    on(no_tokens)


def warm_up(name, is_deterministic):
    from sglang.srt.runtime_context import get_exec

    sglang_stand_ins.calls.clear()
    with get_exec().deterministic.override(enable_deterministic_inference=is_deterministic):
        layer, weights = layers.loaded(LOADED[name], swiglu_limit=10.0)
    ((function, warmed),) = sglang_stand_ins.calls
    layers.check(layer, weights, activation=ew.Activation("swiglu", limit=10.0))
    called = sglang_stand_ins.calls[0][1]
    assert function == "warm_up" and warmed.pop("dtype") == layer.params_dtype
    assert set(warmed) == {"activation", "interleaved", "input_format"} and warmed.items() <= called.items()
    assert called["batch_invariant"] is is_deterministic


@pytest.mark.parametrize(("name", "is_deterministic"), [("bf16", False), ("bf16", True), ("ct w4a8", True)])
def test_loading_warms_up_the_call_that_is_made(on, name, is_deterministic):
    on(warm_up, name, is_deterministic)


def bad_tensor(name, key, value, message):
    format = LOADED[name]
    layer, (tensors, _) = layers.build(format), checkpoint(format)
    if value is None:
        del tensors[key]
    else:
        tensors[key] = torch.full(tensors[key].shape, value)
    layers.load(layer, tensors)
    with pytest.raises(ValueError, match=rf"in `w13_\*` of {PREFIX}, .*{message}"):
        layers.finish(layer)


@pytest.mark.parametrize(
    "case",
    [
        ("fp8", "1.up_proj.weight_scale_inv", math.nan, "finite"),
        ("gptq", "1.up_proj.scales", math.inf, "finite"),
        ("fp8 mxfp4", "1.up_proj.weight_scale", 0.75, "is 0.75 at .*, but must be a power of two"),
        ("modelopt nvfp4", "1.up_proj.weight_scale_2", None, "nan"),
        ("ct nvfp4", "1.up_proj.weight_global_scale", None, "nan"),
    ],
    ids=lambda case: case[0],
)
def test_a_bad_or_missing_scale_is_an_error_that_names_its_layer(on, case):
    on(bad_tensor, *case)


def two_orders(name, end):
    layer, (tensors, _) = layers.build(LOADED[name]), checkpoint(LOADED[name])
    tensors[f"2.up_proj.{end}"] = tensors[f"2.up_proj.{end}"].flip(0)
    with pytest.raises(ew.Error, match="the gate and up of expert 2 have different act-orders"):
        layers.load(layer, tensors)


@pytest.mark.parametrize(("name", "end"), [("gptq act-order", "g_idx"), ("ct int4 act-order", "weight_g_idx")])
def test_gate_and_up_must_share_an_act_order(on, name, end):
    on(two_orders, name, end)


def dummy_weights():
    from sglang.srt.model_loader.weight_utils import initialize_dummy_weights

    for name, format in LOADED.items():
        layer = layers.build(format)
        for each in layer.parameters():
            each.data.view(-1).view(torch.uint8).fill_(255)
        initialize_dummy_weights(layer)
        layers.finish(layer)
        assert layers.run(layer, *layers.tokens(format.hidden)).isfinite().all(), name


def test_dummy_weights_are_valid_whatever_the_memory_held(on):
    on(dummy_weights, flags=["--load-format=dummy"])


def unexpected_inputs():
    from sglang.srt.layers.moe.token_dispatcher.standard import GatheredMxfp8Scale
    from sglang.srt.layers.moe.topk import BypassedTopKOutput, StandardTopKOutput

    layer, (x, ids, topk_weights) = layers.loaded(PLAIN)[0], layers.tokens(PLAIN.hidden)
    with pytest.raises(ew.Error, match="gives its experts a BypassedTopKOutput in place of ids and weights"):
        layer(x, BypassedTopKOutput(x, topk_weights, None))
    with pytest.raises(ew.Error, match=r"gives its experts rows of .* with scales"):
        layer(x, StandardTopKOutput(topk_weights, ids, None), pre_quant_input=GatheredMxfp8Scale(x))


def test_inputs_that_are_meant_for_another_kernel_are_errors(on):
    on(unexpected_inputs)


def _setting(path, **values):
    from sglang.srt import runtime_context

    function, *names = path.split(".")
    bag = getattr(runtime_context, f"get_{function}")()
    return (getattr(bag, names[0]) if names else bag).override(**values)


def _patch(target, value):
    return mock.patch(target, return_value=value)


@contextlib.contextmanager
def _one_more_parameter(name):
    method = pkgutil.resolve_name("sglang.srt.layers.quantization.unquant:UnquantizedFusedMoEMethod")

    def create_weights(self, layer, **options):
        original(self, layer, **options)
        setattr(layer, name, torch.nn.Parameter(torch.ones(E)))

    original = method.create_weights
    with mock.patch.object(method, "create_weights", create_weights):
        yield


_UTILS = "sglang.srt.layers.moe.utils"
# A part of the reason, and then any of: a format, the layer's arguments, and a context with its arguments.
REFUSALS = {
    "not one of NVIDIA's": {"context": lambda: _patch("expertway.sglang._refusals.is_cuda", False)},
    "LoRA": {"context": lambda: _setting("lora", enable_lora=True)},
    "offloaded": {"context": lambda: _setting("exec.offload", cpu_offload_gb=1)},
    "elastic": {"context": lambda: _setting("exec.moe", elastic_ep_backend="mooncake")},
    "megakernel": {"context": lambda: _setting("exec.kernel", enable_nvidia_megakernel=True)},
    "weight cache": {"context": lambda: _setting("model", weight_cache_mode="client")},
    "the load format is sharded_state": {"context": lambda: _setting("model", load_format="sharded_state")},
    "single-batch overlap": {"context": lambda: _patch(f"{_UTILS}.is_sbo_enabled", True)},
    "`--moe-a2a-backend` is mori": {
        "context": lambda: _patch(f"{_UTILS}.get_moe_a2a_backend", mock.Mock(value="mori"))
    },
    "each slot's result": {"no_combine": True, "inplace": False},
    "the model's type is torch.float32": {"params_dtype": F32},
    "routing weights apply to the input": {"apply_router_weight_on_input": True},
    "top_k is 33": {"top_k": 33},
    "a rank has 2049 experts": {"num_experts": 2049, "format": PLAIN._replace(hidden=8, inner=8)},
    "multiples of 8": {"format": PLAIN._replace(inner=36)},
    "silu_rounded": {"activation": "silu_rounded"},
    "gemm1_beta=0.5": OAI | {"gemm1_beta": 0.5},
    "gemm1_alpha=1.25, for": {"gemm1_alpha": 1.25},
    "gemm1_clamp_limit=3.0, swiglu_limit=2.0": {"gemm1_clamp_limit": 3.0, "swiglu_limit": 2.0},
    "gelu, swiglu_limit=2.0": {"activation": "gelu", "swiglu_limit": 2.0},
    "relu2 with no gate, gemm1_clamp_limit=3.0": {"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 3.0},
    "swiglu_limit=-1.0: ": {"swiglu_limit": -1.0},
    "needs `w13_weight_bias`": {"format": LOADED["ct fp8 channel"], "with_bias": True},
    "fused loader": {"format": LOADED["fp8"], "use_weight_loader_fused": True},
    "zero points": {"format": FORMATS["ct int4 zeros"]},
    "drops the act-order": {"format": LOADED["gptq ragged"]._replace(settings=gptq(64, True, desc_act=True))},
    "needs a multiple of 16": {"format": LOADED["ct fp8 channel"]._replace(inner=72)},
    "does not read the weights of W8A8Int8MoEMethod": {
        "format": PLAIN._replace(settings={"quant_method": "w8a8_int8"})
    },
    "would not apply: w2_gain": {"context": lambda: _one_more_parameter("w2_gain")},
    "would not apply: gain": {"context": lambda: _one_more_parameter("gain")},
}


def refuse(reason):
    options = dict(REFUSALS[reason])
    with options.pop("context", contextlib.nullcontext)():
        layers.assert_left_to_sglang(options.pop("format", PLAIN), reason, **options)


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_layer_is_left_to_sglang(on, reason):
    on(refuse, reason)


def refuse_models():
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    layers.assert_left_to_sglang(PLAIN, "a class of its own for its experts, Own", kind=type("Own", (FusedMoE,), {}))
    layers.assert_left_to_sglang(PLAIN, "a method of its own", quant_method=UnquantizedFusedMoEMethod())
    in_a_model = eval("lambda **options: kind(**options)", {"__name__": "sglang.srt.models.kimi_k3", "kind": FusedMoE})
    layers.assert_left_to_sglang(PLAIN, "the model's code in sglang.srt.models.kimi_k3", kind=in_a_model)
    with mock.patch.object(Fp8Config, "from_config", lambda settings: Fp8Config()):
        layers.assert_left_to_sglang(PLAIN._replace(settings=native_fp8(None)), "quantises the weights as it loads")


def test_a_model_with_code_of_its_own_is_left_to_sglang(on):
    on(refuse_models)


def still_runs():
    layer = layers.assert_left_to_sglang(PLAIN._replace(inner=36), "multiples of 8")
    tensors, weights = checkpoint(PLAIN._replace(inner=36))
    layers.load(layer, tensors)
    layers.finish(layer)
    x, ids, topk_weights = layers.tokens(PLAIN.hidden)
    # SGLang's experts in PyTorch take no padding.
    ids[1] = ids[0]
    batch = x, ids.long(), topk_weights
    reference.assert_matches(layers.run(layer, *batch, call=None), reference.experts(*batch, *weights))


def test_a_layer_that_is_left_to_sglang_runs_there(on):
    on(still_runs)


def under_another_runner():
    """On Blackwell, SGLang's own choice pads weights, swaps gate and up, and leaves the ids global."""
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    from expertway.sglang._runner import chosen

    for backend in ("flashinfer_trtllm", "flashinfer_cutlass", "marlin"):
        with chosen(MoeRunnerBackend(backend)):
            for name in ("bf16", "fp8", "ct int4", "ct mxfp4 padded", "modelopt nvfp4"):
                layer, weights = layers.loaded(LOADED[name], routed_scaling_factor=2.5)
                assert not layer.should_fuse_routed_scaling_factor_in_topk
                layers.check(layer, weights, scale=2.5)
    with chosen(MoeRunnerBackend.MARLIN):
        layer = layers.assert_left_to_sglang(LOADED["ct mxfp4 padded"], "silu_rounded", activation="silu_rounded")
    assert layer.runner_backend.is_marlin() and layer.w2_weight.shape[2] == 256 // 2


def test_the_runner_that_sglang_would_pick_matters_only_to_its_own_layers(on):
    on(under_another_runner)


def mixed_model():
    for number in range(5):
        layers.build(PLAIN, prefix=f"model.layers.{number}.mlp.experts", top_k=33 if number == 3 else 2)
    assert layers.report() == [
        "Expertway runs model.layers.{0-2,4}.mlp.experts (torch.bfloat16).",
        "Expertway leaves model.layers.3.mlp.experts to SGLang: top_k is 33, but must be 1 to 32.",
    ]
    assert layers.report() == []


def test_the_log_has_one_line_for_each_kind_of_layer(on):
    on(mixed_model)


def dense_model():
    from expertway.sglang import _layer

    with logged() as lines:
        _layer._after_building(torch.nn.Linear(1, 1))
    assert lines == ["Expertway finds none of SGLang's MoE layers in Linear."]


def test_the_log_says_that_a_model_has_no_experts(on):
    on(dense_model)


def drafts(rank, folder):
    for target, draft, want in [
        ("expertway", None, ["expertway", "expertway"]),
        ("expertway", "triton", ["expertway", "triton"]),
        ("triton", "expertway", ["triton", "expertway"]),
        ("auto", None, ["triton", "triton"]),
    ]:
        flags = [f"--moe-runner-backend={target}", *([f"--speculative-moe-runner-backend={draft}"] if draft else [])]
        with scheduler(rank, folder, *flags):
            for is_draft, name in zip((False, True), want, strict=True):
                with mock.patch("expertway.sglang._layer.is_draft_moe_model", return_value=is_draft):
                    assert layers.build(PLAIN).runner_backend.value == name


def test_a_draft_model_follows_its_own_switch_or_else_the_targets(in_sglang, config):
    in_sglang(1, drafts, config)
