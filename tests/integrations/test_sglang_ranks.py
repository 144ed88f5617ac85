"""SGLang's MoE layer on two ranks, with its dispatchers and EPLB's moves, against the float64 reference."""

import contextlib
from unittest import mock

import pytest

from support import reference, sglang_stand_ins
from support import sglang_layers as layers
from support.engine_formats import E
from support.problems import F16
from support.ranks import cast
from support.sglang_layers import LOADED

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

DEEP_EP = "--moe-a2a-backend=deepep"
# Tensor parallelism would split their groups or their act-order.
UNSPLIT = {
    "ct int4 act-order": "act-order",
    "gptq act-order": "act-order",
    "ct mxfp4 padded": "splits groups of 32",
}


@pytest.fixture
def config(tmp_path):
    return layers.write_config(tmp_path)


def standard(rank, config, name, flags):
    with layers.switched_on(rank, config, *flags):
        if name in UNSPLIT and not flags:
            layers.assert_left_to_sglang(LOADED[name], UNSPLIT[name])
        else:
            layers.check(*layers.loaded(LOADED[name], routed_scaling_factor=2.5), scale=2.5)


@pytest.mark.parametrize("name", LOADED)
@pytest.mark.parametrize("flags", [[], ["--ep-size=2"]], ids=["tp", "ep"])
def test_the_standard_dispatcher_gets_scaled_partial_sums(in_sglang, config, flags, name):
    in_sglang(2, standard, config, name, flags)


def split_blocks(rank, config):
    with layers.switched_on(rank, config):
        layers.check(*layers.loaded(LOADED["fp8"]._replace(inner=384)))


def test_fp8_blocks_that_tensor_parallelism_splits_are_refined(in_sglang, config):
    in_sglang(2, split_blocks, config)


def exchange(rank, config, name, is_hopper=False, is_deterministic=False, model="deepseek_v2", scale=1):
    """DeepSeek's block applies the routed scale itself here. One batch is empty on a rank."""
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch
    from sglang.srt.runtime_context import get_exec

    with layers.switched_on(rank, config, DEEP_EP):
        with (
            mock.patch("expertway.sglang._method.casts_rows", return_value=True)
            if is_hopper
            else contextlib.nullcontext(),
            get_exec().deterministic.override(enable_deterministic_inference=is_deterministic),
            mock.patch.dict(vars(layers), __name__=f"sglang.srt.models.{model}"),
        ):
            layer, weights = layers.loaded(LOADED[name], routed_scaling_factor=2.5)
        for call in ("experts", "grouped_experts"):
            set_is_extend_in_batch(call == "experts")
            for counts in ((19, 7), (0, 5)):
                x, ids, topk_weights = layers.tokens(layer.hidden_size, counts[rank.number], seed=rank.number)
                y = layers.run(layer, x, ids, topk_weights, call)
                options = sglang_stand_ins.calls[0][1]
                is_fp8 = call == "grouped_experts" and is_hopper and not is_deterministic
                assert (options.get("scales") is not None) == is_fp8 and options["batch_invariant"] is is_deterministic
                if is_fp8:
                    rows, scales = cast(x)
                    x = rows.float() * scales.repeat_interleave(128, dim=1)
                reference.assert_matches(y, scale * reference.experts(x, ids, topk_weights, *weights))


@pytest.mark.parametrize("name", [name for name, format in LOADED.items() if format.hidden % 128 == 0])
def test_deep_ep_gets_unscaled_results_in_both_modes(in_sglang, config, name):
    in_sglang(2, exchange, config, name)


@pytest.mark.parametrize("model", ["nemotron_h", "llada2", "kimi_linear", "hunyuan_v4_flash"])
def test_deep_ep_gets_scaled_results_for_a_model_that_leaves_the_scale_to_the_runner(in_sglang, config, model):
    in_sglang(2, exchange, config, "bf16", False, False, model, 2.5)


@pytest.mark.parametrize(("name", "is_deterministic"), [("fp8", False), ("ct w4a8", False), ("fp8", True)])
def test_low_latency_rows_are_fp8_where_the_kernels_would_cast_them(in_sglang, config, name, is_deterministic):
    in_sglang(2, exchange, config, name, True, is_deterministic)


def refuse(rank, config):
    with layers.switched_on(rank, config, DEEP_EP, "--deepep-dispatcher-output-dtype=fp8"):
        layers.assert_left_to_sglang(LOADED["bf16"], "`--deepep-dispatcher-output-dtype` is fp8")
    with layers.switched_on(rank, config, DEEP_EP):
        layers.assert_left_to_sglang(LOADED["bf16"], "the model's type is torch.float16", params_dtype=F16)
        layers.assert_left_to_sglang(LOADED["bf16"], "applies its routed scale, 2.5", routed_scaling_factor=2.5)
        layers.assert_left_to_sglang(LOADED["bf16"], "no DeepEP", top_k=1, apply_router_weight_on_input=True)
        with mock.patch("expertway.sglang._refusals.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", False):
            layers.assert_left_to_sglang(LOADED["bf16"], "needs DeepGEMM")


def test_some_layers_are_left_to_sglang_under_deep_ep(in_sglang, config):
    in_sglang(2, refuse, config)


def rebalance(rank, config, name, is_filtered):
    from sglang.srt.eplb.expert_location_updater import create_temp_buffers, update_expert_weights_single_layer
    from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    with layers.switched_on(rank, config, "--ep-size=2"):
        layer, weights = layers.loaded(LOADED[name])
        rows, order = Qwen3MoeSparseMoeBlock.get_moe_weights(mock.Mock(experts=layer)), [3, 0, 1, 2]
        # Some models leave no parameter out.
        rows = rows if is_filtered else [each.data for each in layer.parameters()]
        update_expert_weights_single_layer(
            rows, create_temp_buffers(rows), list(range(E)), order, E // 2, 2, rank.number, 2
        )
        layers.check(layer, [each[order] for each in weights])


@pytest.mark.parametrize("name", ["bf16", "fp8", "fp8 tensor", "gptq act-order", "ct mxfp4", "modelopt nvfp4"])
def test_eplb_moves_experts_between_ranks(in_sglang, config, name):
    in_sglang(2, rebalance, config, name, name != "ct mxfp4")
