"""The names and signatures of V1, and the calls that vLLM, SGLang and Megatron-Core make, as they make them."""

import importlib
import inspect
import itertools

import pytest
import torch

from expertway import deep_ep
from expertway.deep_ep import Buffer, Config
from expertway.deep_ep.utils import EventHandle, EventOverlap
from support import deep_ep_reference as reference
from support.deep_ep_callers import CALLERS
from support.deep_ep_reference import same
from support.ranks import each_check

TRIO = "previous_event=None, async_finish=False, allocate_on_comm_stream=False"
DISPATCH = (
    "x, handle=None, num_tokens_per_rank=None, num_tokens_per_rdma_rank=None, is_token_in_rank=None,"
    " num_tokens_per_expert=None, topk_idx=None, topk_weights=None, expert_alignment=1"
)
SIGNATURES = {
    "Config": "num_sms=20, num_max_nvl_chunked_send_tokens=6, num_max_nvl_chunked_recv_tokens=256,"
    " num_max_rdma_chunked_send_tokens=6, num_max_rdma_chunked_recv_tokens=256",
    "Config.get_nvl_buffer_size_hint": "self, hidden_bytes, num_ranks",
    "Config.get_rdma_buffer_size_hint": "self, hidden_bytes, num_ranks",
    "EventHandle": "",
    "EventHandle.current_stream_wait": "self",
    "EventOverlap": "event=None, extra_tensors=None",
    "EventOverlap.current_stream_wait": "self, release_handle=False",
    "EventOverlap.register_hook_after_wait": "self, hook_after_wait",
    "EventOverlap.__call__": "self, release_handle=False",
    "get_physical_domain_size": "group",
    "get_logical_domain_size": "group, allow_hybrid_mode=True",
    "Buffer": "group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=24,"
    " allow_nvlink_for_low_latency_mode=True, allow_mnnvl=False, explicitly_destroy=False, enable_shrink=False,"
    " comm=None, use_fabric=False",
    "Buffer.destroy": "self",
    "Buffer.set_num_sms": "new_num_sms",
    "Buffer.is_sm90_compiled": "",
    "Buffer.capture": "",
    "Buffer.get_comm_stream": "self",
    "Buffer.get_dispatch_config": "num_ranks",
    "Buffer.get_combine_config": "num_ranks",
    "Buffer.get_low_latency_rdma_size_hint": "num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts",
    "Buffer.get_local_buffer_tensor": "self, dtype, size=None, offset=0, use_rdma_buffer=False",
    "Buffer.get_dispatch_layout": f"self, topk_idx, num_experts, {TRIO}",
    "Buffer.dispatch": f"self, {DISPATCH}, num_worst_tokens=0, config=None, {TRIO}",
    "Buffer.internode_dispatch": f"self, {DISPATCH}, config=None, {TRIO}",
    "Buffer.combine": f"self, x, handle, topk_weights=None, bias=None, config=None, {TRIO}",
    "Buffer.internode_combine": f"self, x, handle, topk_weights=None, bias=None, config=None, {TRIO}",
    "Buffer.low_latency_dispatch": "self, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts,"
    " cumulative_local_expert_recv_stats=None, dispatch_wait_recv_cost_stats=None, use_fp8=True, round_scale=False,"
    " use_ue8m0=False, async_finish=False, return_recv_hook=False",
    "Buffer.low_latency_combine": "self, x, topk_idx, topk_weights, handle, use_logfmt=False, zero_copy=False,"
    " async_finish=False, return_recv_hook=False, out=None, combine_wait_recv_cost_stats=None, overlap=False,"
    " packed_recv_count=None, comp_signal=None, block_m=64, threshold=0, num_sms=None, src_signals=None,"
    " src_signal_expect_value=0",
    "Buffer.get_next_low_latency_combine_buffer": "self, handle",
    "Buffer.clean_low_latency_buffer": "self, num_max_dispatch_tokens_per_rank, hidden, num_experts",
    "Buffer.low_latency_update_mask_buffer": "self, rank_to_mask, mask=False",
    "Buffer.low_latency_query_mask_buffer": "self, mask_status",
    "Buffer.low_latency_clean_mask_buffer": "self",
}


@pytest.mark.cpu
@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    owner, _, member = path.partition(".")
    function = getattr(getattr(deep_ep, owner), member) if member else getattr(deep_ep, owner)
    parameters = inspect.signature(function).parameters.values()
    assert ", ".join(p.name + f"={p.default!r}" * (p.default is not p.empty) for p in parameters) == SIGNATURES[path]
    # What forks of DeepEP add comes last, and is given by name.
    upstream = itertools.takewhile(lambda p: p.name not in ("use_fabric", "overlap"), parameters)
    assert all(p.kind == p.POSITIONAL_OR_KEYWORD for p in upstream)


@pytest.mark.cpu
def test_names_and_module_paths():
    assert (deep_ep.__version__, deep_ep.topk_idx_t) == ("2.1.0", torch.int64)
    for path, names in {
        "buffer": ["Buffer"],
        "buffers.legacy": ["Buffer", "Config"],
        "buffers.elastic": ["ElasticBuffer", "EPHandle"],
        "utils": ["EventHandle", "EventOverlap"],
        "utils.event": ["EventHandle", "EventOverlap"],
    }.items():
        module = importlib.import_module(f"expertway.deep_ep.{path}")
        assert all(getattr(module, name) is getattr(deep_ep, name) for name in names), path
    assert not hasattr(deep_ep, "HybridEPBuffer") and not hasattr(Buffer, "low_latency_dispatch_fp4")
    assert Buffer.is_sm90_compiled() is True


@pytest.mark.cpu
def test_configs_and_size_hints(monkeypatch):
    assert Buffer.num_sms == 20
    assert 0 < Config().get_nvl_buffer_size_hint(14336, 8) <= 335_709_824
    assert 0 < Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) <= 1_908_410_496
    for ranks in (1, 2, 3, 8, 9, 64):
        for config in (Buffer.get_dispatch_config(ranks), Buffer.get_combine_config(ranks)):
            size = config.get_nvl_buffer_size_hint(5760, ranks)
            assert isinstance(config, Config) and size > 0 and size % 128 == 0
            assert config.get_rdma_buffer_size_hint(5760, ranks) == 0
        assert Buffer.get_low_latency_rdma_size_hint(3, 2880, ranks, 5 * ranks) % 128 == 0
    monkeypatch.setattr(Buffer, "num_sms", 20)
    Buffer.set_num_sms(32)
    with pytest.raises(AssertionError, match="33"):
        Buffer.set_num_sms(33)
    assert Buffer.num_sms == 32
    wrongs = [(-2,), (20, 0), (20, 256, 256), (20, 6, 256, 0), (20, 6, 256, 129, 256)]
    for name, wrong in zip(inspect.signature(Config).parameters, wrongs, strict=True):
        with pytest.raises(RuntimeError, match=f"`{name}` is {wrong[-1]}"):
            Config(*wrong)


@pytest.mark.cpu
def test_event_overlap():
    log = []

    class Logged(EventHandle):
        def current_stream_wait(self):
            log.append("wait")

    with EventOverlap() as empty:
        assert (empty.event, empty.extra_tensors) == (None, None)
    with pytest.raises(AssertionError, match="no event to wait for"):
        empty.current_stream_wait()

    handle, tensors = Logged(), (torch.ones(1),)
    event = EventOverlap(handle, tensors)
    assert event.event is handle and event.extra_tensors is tensors
    event.register_hook_after_wait(lambda: log.append("hook"))
    assert event.hook_after_wait is not None
    with pytest.raises(AssertionError, match="`hook_after_wait` is set already"):
        event.register_hook_after_wait(print)
    with event as entered:
        assert entered is event and log == []
    event.current_stream_wait()
    assert log == ["wait", "hook", "wait"] and event.event is handle and event.hook_after_wait is None

    with event(release_handle=True) as entered:
        assert entered is event and event.event is handle
    assert event.event is None
    event.event = handle
    with event:
        pass
    assert event.event is handle, "the flag lasts for one exit"
    event.current_stream_wait(release_handle=True)
    assert event.event is None and log.count("wait") == 5


@pytest.mark.cuda
@pytest.mark.parametrize("mark", [EventHandle, Buffer.capture])
def test_an_event_orders_two_streams_without_blocking_the_host(mark):
    side = torch.cuda.Stream()
    for value in (1, 2):
        source = torch.full((64,), value, device="cuda")
        got = torch.zeros_like(source)
        with torch.cuda.stream(side):
            copy, event = reference.late(source), mark()
        event.current_stream_wait()
        assert value == 1 or not side.query()
        same(got.copy_(copy), source)


@each_check((4, CALLERS))
def test_each_callers_sequence(pool, device, ranks, check):
    pool(ranks, device, check)
