"""Checks that SGLang is a release whose private interfaces are those that this package was written for."""

from .._engines._signatures import first_change
from .._native import Error

RELEASES = ("1.0.1",)

_MOE = "sglang.srt.layers.moe"
# What is called or hooked, and all its arguments. One that we do not know could change the maths.
_AT_START = {
    "sglang.srt.arg_groups.choices:add_moe_runner_backend_choices": "iterable",
    "sglang.srt.arg_groups.overrides:declare_resolution": "server_args source fields",
    "sglang.srt.arg_groups.resolution_hooks:register_resolution_hook": "name",
    "sglang.srt.plugins.hook_registry:HookRegistry.register": "target hook hook_type source",
    "sglang.srt.runtime_context:publish": "server_args role hf_config ranks",
}
_IN_LAYERS = {
    f"{_MOE}.fused_moe_triton.layer:FusedMoE.__init__": "self num_experts hidden_size intermediate_size layer_id top_k "
    "num_fused_shared_experts params_dtype reduce_results quant_config serves_fused_mxfp4 prefix activation "
    "apply_router_weight_on_input use_presharded_weights inplace no_combine no_combine_rows routed_scaling_factor "
    "gemm1_alpha gemm1_beta gemm1_clamp_limit swiglu_limit use_weight_loader_fused with_bias routing_method_type "
    "is_gated gate_up_interleaved enable_qwen35_fp8_deferred_finalize quant_method uses_expert_location "
    "allow_fp8_blockwise_tail",
    f"{_MOE}.fused_moe_triton.layer:_weight_layout_method": "layer",
    f"{_MOE}.moe_runner.base:MoeRunnerConfig": "num_experts num_local_experts hidden_size "
    "intermediate_size_per_partition layer_id top_k num_fused_shared_experts params_dtype routing_method_type "
    "runner_backend activation is_gated apply_router_weight_on_input inplace no_combine no_combine_keep_router_weight "
    "no_combine_rows routed_scaling_factor gemm1_alpha gemm1_beta gemm1_clamp_limit swiglu_limit gate_up_interleaved "
    "layer use_tp_all_gather_activation silu_mul_keep_fp32",
    f"{_MOE}.moe_runner.base:DispatchMoeRunnerCore.run_from_dispatch": "self dispatch_output quant_info runner_config "
    "hooks",
    f"{_MOE}.moe_runner.runner:register_moe_runner_core": "backend_name factory",
    f"{_MOE}.token_dispatcher.standard:StandardDispatchOutput": "hidden_states hidden_states_scale topk_output "
    "hidden_states_pre_quant",
    f"{_MOE}.token_dispatcher.deepep:DeepEPNormalDispatchOutput": "hidden_states hidden_states_scale topk_ids "
    "topk_weights num_recv_tokens_per_expert",
    f"{_MOE}.token_dispatcher.deepep:DeepEPLLDispatchOutput": "hidden_states hidden_states_scale topk_ids topk_weights "
    "masked_m expected_m per_token_scale",
    "sglang.srt.model_executor.model_runner_components.weight_updater:_unsupported_derived_weight_cache_error": "model",
    "sglang.srt.model_loader.loader:_initialize_model": "model_config load_config quant_config",
}


def check_start() -> None:
    """Checks the version and what the switch needs, without importing SGLang's layers."""
    import sglang

    # What follows a plus names a build, such as that for another CUDA.
    if sglang.__version__.partition("+")[0] not in RELEASES:
        raise unfit(f"SGLang is version {sglang.__version__}")
    if change := first_change("SGLang", _AT_START):
        raise unfit(change)


def check() -> None:
    check_start()
    if change := first_change("SGLang", _IN_LAYERS):
        raise unfit(change)


def unfit(finding: str) -> Error:
    return Error(
        f"`--moe-runner-backend` is expertway, but {finding}; install SGLang {' or '.join(RELEASES)} as it was "
        "released, or choose another runner"
    )
