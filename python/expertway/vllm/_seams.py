"""Checks that vLLM is a release whose private interfaces are those that this package was written for."""

from .._engines._signatures import first_change
from .._native import Error

_MOE = "vllm.model_executor.layers.fused_moe"
# What is called or overridden, and all its arguments. One that we do not know could change the maths.
_ARGUMENTS = {
    f"{_MOE}:RoutedExperts.__init__": "self layer_name params_dtype moe_config quant_config expert_map_manager "
    "ckpt_gate_proj_name ckpt_down_proj_name ckpt_up_proj_name {0} renormalize use_grouped_topk num_expert_group "
    "topk_group custom_routing_function scoring_func routed_scaling_factor swiglu_limit swiglu_alpha swiglu_beta "
    "e_score_correction_bias apply_router_weight_on_input {1}",
    f"{_MOE}:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_MOE}:RoutedExperts.weight_loader": "self param loaded_weight weight_name shard_id expert_id return_success",
    f"{_MOE}:RoutedExperts._expert_routing_tables": "self",
    f"{_MOE}:FusedMoEMethodBase.apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_MOE}.all2all_utils:maybe_make_prepare_finalize": "moe quant_config routing_tables allow_new_interface "
    "use_monolithic {2}",
    f"{_MOE}.modular_kernel:FusedMoEKernel.apply": "self hidden_states w1 w2 topk_weights topk_ids activation "
    "global_num_experts expert_map apply_router_weight_on_input shared_experts shared_experts_input",
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.apply": "self output hidden_states w1 w2 topk_weights topk_ids "
    "activation global_num_experts expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
    "apply_router_weight_on_input",
}
# For each release, the arguments that fill those gaps.
RELEASES = {
    "0.26.0": ("", "", "eep_stage"),
    "0.36.0": (
        "is_fused_checkpoint_transposed",
        "hash_indices_table",
        "all2all_manager input_dtype expert_input_alignment",
    ),
}


def check() -> None:
    import vllm

    # What follows a plus names a build, such as that for another CUDA.
    release = vllm.__version__.partition("+")[0]
    if release not in RELEASES:
        raise _unfit(f"vLLM is version {vllm.__version__}")
    arguments = {name: pattern.format(*RELEASES[release]) for name, pattern in _ARGUMENTS.items()}
    if change := first_change("vLLM", arguments):
        raise _unfit(change)
    from vllm.model_executor.custom_op import op_registry_oot

    other = op_registry_oot.get("RoutedExperts")
    if other is not None and not other.__module__.startswith(f"{__package__}."):
        raise Error(
            f"`EXPERTWAY_VLLM` is 1, but another plugin has replaced vLLM's RoutedExperts with {other.__module__}."
            f"{other.__name__}; leave that plugin out of VLLM_PLUGINS, or unset EXPERTWAY_VLLM"
        )


def _unfit(finding: str) -> Error:
    return Error(
        f"`EXPERTWAY_VLLM` is 1, but {finding}; install vLLM {' or '.join(RELEASES)} as it was released, or unset "
        "EXPERTWAY_VLLM"
    )
