"""V2's signatures, attributes and refusals, and the calls that vLLM, SGLang, Megatron-Core and torchtitan make."""

import inspect

import pytest

from expertway.deep_ep import ElasticBuffer
from support import deep_ep_elastic_callers as v2
from support.deep_ep_elastic_reference import (
    upstream_hint,
)
from support.ranks import each_check

TUNING_AND_STREAMS = (
    "num_sms=0, num_qps=0, previous_event=None, previous_event_before_epilogue=None, async_with_compute_stream=False,"
    " allocate_on_comm_stream=False"
)
SIGNATURES = {
    "__init__": "self, group, num_bytes=None, num_cpu_bytes=0, num_max_tokens_per_rank=0, hidden=0, num_topk=0,"
    " use_fp8_dispatch=False, deterministic=False, allow_hybrid_mode=True, allow_multiple_reduction=True,"
    " prefer_overlap_with_compute=True, sl_idx=3, num_allocated_qps=0, num_cpu_timeout_secs=300,"
    " num_gpu_timeout_secs=100, explicitly_destroy=False",
    "destroy": "self",
    "capture": "",
    "get_comm_stream": "self",
    "get_buffer_size_hint": "group, num_max_tokens_per_rank, hidden, num_topk=0, use_fp8_dispatch=False,"
    " allow_hybrid_mode=True, allow_multiple_reduction=True",
    "get_theoretical_num_sms": "self, num_experts, num_topk, num_scaleout_topk=0, rdma_gbs=0, nvlink_gbs=0,"
    " sm_read_gbs=200, sm_write_gbs=50",
    "get_theoretical_num_qps": "self, num_sms",
    "get_physical_domain_size": "self",
    "get_logical_domain_size": "self",
    "barrier": "self, use_comm_stream=True, with_cpu_sync=False, sequential=True",
    "dispatch": "self, x, topk_idx=None, topk_weights=None, cumulative_local_expert_recv_stats=None, num_experts=None,"
    f" num_max_tokens_per_rank=None, expert_alignment=None, {TUNING_AND_STREAMS}, handle=None, do_handle_copy=True,"
    " do_cpu_sync=None, do_expand=False, do_zero_padding=False, use_tma_aligned_col_major_sf=False",
    "combine": f"self, x, handle, topk_weights=None, bias=None, {TUNING_AND_STREAMS}",
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(ElasticBuffer, name)).parameters.values()
    assert ", ".join(p.name + f"={p.default!r}" * (p.default is not p.empty) for p in parameters) == SIGNATURES[name]
    assert all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)


@pytest.mark.cpu
def test_the_reference_for_size_hints():
    assert upstream_hint(8, 4096, 7168, 8) == 473_956_352


@each_check((2, [v2.size_hints, v2.attributes, v2.wrong_sizes, v2.refused_by_all, v2.peers_that_never_come]))
def test_attributes_and_refusals(pool, device, ranks, check):
    pool(ranks, device, check)


@each_check((4, v2.CALLERS))
def test_each_callers_sequence(pool, device, ranks, check):
    pool(ranks, device, check)
