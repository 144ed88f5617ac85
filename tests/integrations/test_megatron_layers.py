"""Megatron-Core's `MoELayer` with Expertway's experts: each setting is honoured as stock honours it, or refused."""

import pkgutil
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import expertway as ew
from support import trainers
from support.reference import TOLERANCE, assert_gradients_match, assert_matches, assert_same_bits

pytestmark = [pytest.mark.cpu, pytest.mark.slow, pytest.mark.xdist_group("megatron_layers")]
GELU, SILU = "torch.nn.functional:gelu", "torch.nn.functional:silu"
RELU2, QUICK_GELU = "megatron.core.activations:squared_relu", "megatron.core.fusions.fused_bias_geglu:quick_gelu"
FP8 = {"bf16": True, "fp8": "e4m3", "fp8_recipe": "blockwise"}


def config_of(settings):
    from support import megatron_models as models

    functions = {name: pkgutil.resolve_name(value) for name, value in settings.items() if name == "activation_func"}
    # Weights as large as these reach the clamps.
    return models.config(**{"init_method_std": 0.2} | settings | functions)


def experts_of(config, count=8):
    from megatron.core.process_groups_config import ProcessGroupCollection

    from expertway.megatron import GroupedMLP

    return GroupedMLP(count, config, pg_collection=ProcessGroupCollection.use_mpu_process_groups())


def equals_stock(rank, settings, tokens):
    from support import megatron_models as models

    stock, ours = (models.layer(config_of(settings), ours) for ours in (False, True))
    with torch.no_grad():
        for name, parameter in stock.named_parameters():
            if name.endswith("bias"):
                parameter.normal_()
    models.copy_parameters(stock, ours)
    generator = torch.Generator().manual_seed(rank.number)
    x, grad = (torch.randn(tokens, 1, 64, generator=generator) for _ in range(2))
    results = []
    with trainers.counted() as calls:
        for layer in stock, ours:
            y, _ = layer(leaf := x.clone().requires_grad_())
            y.backward(grad)
            results.append({"y": y, "x": leaf.grad} | {n: p.grad for n, p in models.by_stock_name(layer).items()})
    assert calls == {"forward": 1, "backward": 1}
    for name, want in results[0].items():
        # The rows of a weight's gradient differ much in size, so its own RMS is the scale.
        assert_matches(results[1][name].flatten(), want.detach().double().flatten())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_bias_linear": True},
        {"activation_func_clamp_value": 1.0},
        {"activation_func": GELU},
        {"activation_func": GELU, "activation_func_clamp_value": 1.0},
        {"activation_func": "megatron.core.activations:fast_gelu"},
        {"activation_func": RELU2},
        {"activation_func": QUICK_GELU, "glu_linear_offset": 1.0, "init_method_std": 0.6},
        {"activation_func": QUICK_GELU, "glu_linear_offset": 1.0, "activation_func_clamp_value": 2.0},
        {"activation_func_tanh_clamp_scale": 2.0, "activation_func_tanh_clamp_scale_linear": 3.0},
        {"gated_linear_unit": False, "activation_func": GELU, "add_bias_linear": True},
        {"gated_linear_unit": False, "activation_func": SILU},
        {"gated_linear_unit": False, "activation_func": RELU2, "activation_func_clamp_value": 1.0},
        {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
        {"moe_router_dtype": "fp64"},
        {"moe_token_dispatcher_type": "allgather"},
        {"moe_expert_capacity_factor": 0.75},
        {"moe_expert_capacity_factor": 1.25, "moe_pad_expert_input_to_capacity": True},
        {"moe_shared_expert_intermediate_size": 32},
        {"num_moe_experts": 2},
        {"ep": 1},
        {"ep": 1, "etp": 2},
    ],
    ids=lambda settings: ",".join(f"{name}={value}".rpartition(":")[2] for name, value in settings.items()),
)
def test_the_layer_equals_stock(in_megatron, settings):
    in_megatron(2, equals_stock, {"ep": 2} | settings, 37)


def takes_any_counts(rank, backwards):
    from support import reference

    experts = experts_of(config_of({"bf16": True}), 4)
    stacked = {}
    for name, linear in (("gate_up", experts.linear_fc1), ("down", experts.linear_fc2)):
        stacked[name] = torch.stack(list(linear.parameters())).detach()
        if backwards:
            for parameter, place in zip(linear.parameters(), stacked[name].flip(0).unbind()[::-1], strict=True):
                parameter.data = place
    warnings.filterwarnings("error", "Expertway copies")
    # A dispatcher with a fixed capacity leaves spare rows.
    for counts, spare in ([0, 0, 0, 0], 0), ([3, 0, 17, 1], 0), ([0, 5, 0, 2], 3):
        ids = torch.arange(5).repeat_interleave(torch.tensor([*counts, spare]))[:, None]
        x, probs, grad = (
            torch.randn(len(ids), 64).bfloat16(),
            torch.rand(len(ids)),
            torch.randn(len(ids), 64).bfloat16(),
        )
        experts.zero_grad()
        y, bias = experts(x, torch.tensor(counts), probs)
        y.backward(grad)
        arguments = {"x": x, "ids": ids, "topk_weights": probs[:, None], **stacked}
        assert_matches(y, reference.experts(**arguments))
        got = {"gate_up": experts.linear_fc1, "down": experts.linear_fc2}
        got = {name: torch.stack([each.grad for each in linear.parameters()]) for name, linear in got.items()}
        assert_gradients_match(got, reference.gradients(reference.experts, arguments, grad), TOLERANCE[y.dtype])
        assert bias is None
    with pytest.raises(ValueError, match="must fit in 10 rows"):
        experts(x, torch.tensor([9, 9, 0, 0]), probs)

    experts.linear_fc2.weight1.data = experts.linear_fc2.weight1.data.clone()
    with pytest.warns(UserWarning, match="Expertway copies"):
        assert_same_bits(experts(x, torch.tensor(counts), probs)[0], y)
    experts.linear_fc1.weight0.__fsdp_param__ = True
    with pytest.raises(ew.Error, match="`use_megatron_fsdp` is True"):
        experts(x, torch.tensor(counts), probs)


@pytest.mark.parametrize("backwards", [False, True])
def test_any_counts_match_float64_in_either_order_of_memory(in_megatron, backwards):
    in_megatron(2, takes_any_counts, backwards)


def initialises(rank):
    import torch.distributed as dist

    from support import megatron_models as models

    def weights(**settings):
        config = config_of({"bf16": True, "num_layers": 8} | settings)
        models.seed(0)
        experts = experts_of(config)
        return [torch.stack(list(each.parameters())).detach().float() for each in experts.children()]

    for on_cpu in False, True:
        gate_up, down = weights(ep=2, use_cpu_initialization=on_cpu)
        assert (gate_up.std(), down.std()) == pytest.approx((0.2, 0.2 / 4), rel=0.03)
        assert not torch.equal(gate_up[0], gate_up[1])
    # On a GPU, the ranks of an expert group draw different numbers, and replicas the same.
    for ep in 2, 1:
        own = weights(ep=ep, use_cpu_initialization=False)[0]
        dist.all_gather(both := [torch.empty_like(own), torch.empty_like(own)], own)
        assert torch.equal(*both) == (ep == 1)
    halves = weights(etp=2)
    assert torch.equal(halves[0], gate_up.unflatten(1, (2, 2, -1))[:, :, rank.number].flatten(1, 2))
    assert torch.equal(halves[1], down.chunk(2, dim=2)[rank.number])

    method = mock.Mock()
    weights(perform_initialization=False, init_method=method, output_layer_init_method=method)
    assert not method.called
    config = config_of({})
    config.moe_latent_size = 16
    assert [each.weight0.shape for each in experts_of(config).children()] == [(64, 16), (16, 32)]


def test_initialisation_follows_the_config(in_megatron):
    in_megatron(2, initialises)


def runs_recipe(rank, settings, scaling, options):
    experts = experts_of(config_of({"bf16": True} | settings), 2)
    assert repr(experts.recipe) == repr(ew.Recipe(scaling, **options))
    x, counts, probs = torch.randn(9, 64).bfloat16(), torch.tensor([4, 5]), torch.rand(9)
    weights = [torch.stack(list(each.parameters())) for each in experts.children()]
    y, _ = experts(x, counts, probs)
    assert_same_bits(
        y, ew.grouped_experts(x, counts, *weights, row_weights=probs, recipe=ew.Recipe(scaling, **options))
    )
    assert not torch.equal(y, ew.grouped_experts(x, counts, *weights, row_weights=probs))


@pytest.mark.parametrize(
    ("settings", "scaling", "options"),
    [
        ({"fp8": "e4m3", "fp8_recipe": "blockwise"}, "block", {}),
        ({"fp8": "hybrid", "fp8_recipe": "blockwise"}, "block", {"gradients": "e5m2"}),
        ({"fp8": "hybrid", "fp8_recipe": "tensorwise"}, "current", {}),
        ({"fp8": "e4m3"}, "delayed", {"gradients": "e4m3", "history": 1, "algorithm": "most_recent"}),
        (
            {"fp8": "hybrid", "fp8_margin": 2, "fp8_amax_history_len": 16, "fp8_amax_compute_algo": "max"},
            "delayed",
            {"margin": 2, "history": 16},
        ),
    ],
)
def test_fp8_settings_become_a_recipe(in_megatron, settings, scaling, options):
    in_megatron(2, runs_recipe, settings, scaling, options)


def refuses(rank, name, value, others):
    # Megatron's own checks would ask for TransformerEngine first.
    config = config_of(others)
    experts_of(config)
    assert hasattr(config, name)
    setattr(config, name, value)
    with pytest.raises(ValueError, match=f"`{name}`"):
        experts_of(config)


_SWITCHES = """
    delay_wgrad_compute overlap_dispatch_backward_with_experts_wgrad overlap_moe_expert_parallel_comm use_kitchen
    use_transformer_engine_op_fuser moe_training_matches_inference batch_invariant_mode moe_virtual_expert_load_balance
    init_model_with_meta_device moe_single_grouped_weight moe_single_grouped_bias moe_ncclep_zero_copy moe_paged_stash
    cpu_offloading activation_func_fp8_input_store moe_apply_probs_on_input
"""
SOFT_CLAMP = {"activation_func_tanh_clamp_scale": 2.0, "activation_func_tanh_clamp_scale_linear": 3.0}
OFFLOAD = {"fine_grained_activation_offloading": True, "offload_modules": ["core_attn"]}


@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        *((name, True, {}) for name in _SWITCHES.split()),
        *((name, True, FP8) for name in ("fp8_param", "first_last_layers_bf16", "keep_mtp_in_bf16")),
        ("fp8_wgrad", False, FP8),
        ("fp8_recipe_attrs", {"use_f32_scales": True}, FP8),
        ("fp8_recipe", "mxfp8", FP8),
        ("fp8", "e5m2", FP8),
        ("fp8_margin", -1, FP8 | {"fp8_recipe": "delayed"}),
        ("fp4", "e2m1", {}),
        ("quant_recipe", "any", {}),
        ("moe_megakernel_backend", "mok", {}),
        ("transformer_impl", "inference_optimized", {}),
        ("expert_gtp_weight_remat_size", 2, {}),
        ("moe_mlp_glu_interleave_size", 32, {}),
        ("moe_dispatch_fwd_dtype", "mxfp8", {}),
        ("moe_combine_bwd_dtype", "mxfp8", {}),
        ("offload_modules", ["moe_act"], OFFLOAD),
        ("cuda_graph_impl", "local", {}),
        ("params_dtype", torch.float32, {"params_dtype": torch.bfloat16, "use_cpu_initialization": False}),
        ("hidden_size", 68, {}),
        ("moe_latent_size", 20, {}),
        ("moe_ffn_hidden_size", 24, FP8),
        ("moe_ffn_hidden_size", 24, {"etp": 2}),
        ("activation_func", torch.tanh, {}),
        ("use_te_activation_func", True, {"activation_func": GELU}),
        ("glu_linear_offset", 1.0, {}),
        ("glu_linear_offset", 0.0, {"activation_func": QUICK_GELU, "glu_linear_offset": 1.0}),
        ("activation_func_tanh_clamp_scale", 2.0, {"gated_linear_unit": False, "activation_func": RELU2}),
        ("activation_func_tanh_clamp_scale_linear", None, SOFT_CLAMP),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_is_refused_by_name(in_megatron, name, value, others):
    in_megatron(2, refuses, name, value, others)


def edits_specs(rank):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.spec_utils import import_module

    from expertway.megatron import GroupedMLP, replace_experts

    def builder(layer):
        return getattr(layer.submodules.mlp.keywords["submodules"], "experts", None)

    stock = get_gpt_layer_local_spec(num_experts=8)
    assert builder(replace_experts(stock)) is GroupedMLP and builder(stock) is not GroupedMLP
    with pytest.raises(ValueError, match="no MoE layer"):
        replace_experts(get_gpt_layer_local_spec())

    from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig

    from support.megatron_models import ProcessGroupCollection

    # As `--spec expertway.megatron gpt_spec` does.
    spec = import_module(["expertway.megatron", "gpt_spec"])
    transformer = config_of({"num_layers": 3, "moe_layer_freq": [0, 1, 1]})
    config = GPTModelConfig(transformer=transformer, vocab_size=32, seq_length=8, transformer_layer_spec=spec)
    model = GPTModelBuilder(config).build_model(ProcessGroupCollection.use_mpu_process_groups())
    assert [type(getattr(layer.mlp, "experts", None)) for layer in model.decoder.layers] == [
        type(None),
        *[GroupedMLP] * 2,
    ]
    with pytest.raises(ValueError, match="`num_moe_experts` is None"):
        spec(SimpleNamespace(transformer=config_of({"num_moe_experts": None, "moe_ffn_hidden_size": None})))
    with mock.patch("megatron.core.__version__", "0.22.0"), pytest.raises(ew.Error, match=r"0\.22\.0, .* need 0\.21"):
        experts_of(transformer)


def test_specs_name_the_experts(in_megatron):
    in_megatron(2, edits_specs)
