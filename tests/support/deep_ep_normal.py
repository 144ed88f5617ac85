"""Checks of V1's `Buffer` in normal mode. Each runs on every rank, and is given a buffer."""

import copy
from contextlib import contextmanager
from functools import partial

import torch

from expertway import deep_ep
from support import deep_ep_reference as reference
from support.deep_ep_reference import (
    FP8,
    LONG_SLEEP,
    MIB,
    Normal,
    hold_up,
    meet,
    named,
    partial_sums,
    random_bits,
    same,
)
from support.problems import BF16, F16, F32

STRIDES = {
    "row-major": lambda scales: scales,
    "column-major": lambda scales: scales.T.contiguous().T,
    "padded columns": lambda scales: torch.cat([scales, scales]).T.contiguous().T[: len(scales)],
    "every third": lambda scales: scales.repeat_interleave(3, dim=1)[:, 1::3],
}


def layout(rank, buffer):
    for top_k, held in [(1, 1), (4, 5), (32, 32)]:
        case = Normal(rank, top_k=top_k, held=held)
        for ids in (case.ids, case.ids.int(), case.ids.T.contiguous().T)[: 1 + rank.number]:  # not collective
            case.check_layout(buffer.get_dispatch_layout(ids, case.experts))
    outside = case.ids.masked_fill(case.ids < 0, case.experts)
    case.check_layout(buffer.get_dispatch_layout(outside, case.experts))


def handle_fields(rank, buffer):
    case = Normal(rank)
    handle, sums = case.there_and_back(buffer), torch.stack([chosen.sum() for chosen in case.chosen]).cumsum(0).int()
    assert type(handle) is tuple and len(handle) == (6 if rank.count <= 8 else 10)
    if rank.count <= 8:
        assert handle[0].shape == (rank.count, rank.count)
        same(handle[0][:, rank.number], sums, "handle[0]")
        same(handle[3], torch.cat([chosen.nonzero()[:, 0] for chosen in case.chosen]).int(), "handle[3]")
        same(handle[4], case.route, "handle[4]")
    else:
        same(handle[0], case.route, "handle[0]")
        same(handle[-4], sums, "handle[-4]")
    for copied in (tuple([*handle]), copy.deepcopy(handle)):
        same(buffer.combine(case.outputs(), copied)[0], case.combined())


def shapes_and_empty_ranks(rank, buffer):
    for tokens in ([0] * rank.count, [1] + [0] * (rank.count - 1), [0] * (rank.count - 1) + [130]):
        with named(f"T {tokens}"):
            Normal(rank, tokens).there_and_back(buffer)
    for hidden, top_k, held in [(8, 1, 1), (2880, 10, 64), (7168, 32, 128)]:
        with named(f"H {hidden}, K {top_k}, L {held}"):
            Normal(rank, [5] * rank.count, hidden, top_k, held).there_and_back(buffer)
    Normal(rank, change=lambda batch: batch._replace(ids=torch.full_like(batch.ids, -1))).there_and_back(buffer)


def large_batches(rank, buffer):
    """Several blocks place these tokens."""
    Normal(rank, rank.cycle(9001, 4097), 8, 2, 2).there_and_back(buffer)


def alignment_and_configs(rank, buffer):
    case = Normal(rank)
    for alignment, config in [(3, deep_ep.Config(2, 1, 2)), (128, deep_ep.Config(24, 8, 512, 16, 128))]:
        result = buffer.dispatch(**case.arguments, expert_alignment=alignment, config=config)
        case.check_dispatch(result, alignment)
        same(buffer.combine(case.outputs(), result[4], config=config)[0], case.combined())


def own_routes_and_counts(rank, buffer):
    """Neither agrees with `topk_idx`. Each rank's first token goes to as many ranks as one may."""
    sources, most = list(enumerate(reference.uneven(rank.count))), torch.arange(rank.count) < 32
    routes = [random_bits(tokens, rank.count, torch.uint8, source) < 128 for source, tokens in sources]
    for route in routes:
        route[:1] = most
    counts = [random_bits(1, 5 * rank.count, torch.uint8, source)[0].int() for source, _ in sources]
    case = Normal(rank, routes=routes, counts=counts)
    case.there_and_back(buffer)
    case.there_and_back(buffer, worst=case.received + 3)
    result = buffer.dispatch(case.x, **case.layout, expert_alignment=7)
    case.check_rows(result[0], [batch.x for batch in case.batches])
    assert result[1:4] == (None, None, case.expert_counts(7))
    same(buffer.combine(case.outputs(), result[4])[0], case.combined())


def rows_with_scales(rank, buffer):
    case, tokens = Normal(rank), list(enumerate(reference.uneven(rank.count)))
    for dtype, width, kind, count in [(FP8, 384, F32, 3), (FP8, 1024, torch.int32, 2), (torch.uint8, 136, F32, 1)]:
        sent = [(random_bits(T, width, dtype, s), random_bits(T, count, kind, s, 1)) for s, T in tokens]
        rows, scales = map(case.here, sent[rank.number])
        for name, arrange in STRIDES.items():
            with named(f"{count} scales of {kind}, {name}"):
                result = buffer.dispatch(**case.arguments | {"x": (rows, arrange(scales))})
                case.check_dispatch(result, x=sent)
                case.check_rows(buffer.dispatch((rows, arrange(scales)), result[4])[0], sent)
        same(buffer.combine(case.outputs(), result[4])[0], case.combined())
    result = buffer.dispatch(**case.arguments | {"x": (rows, scales.expand(-1, 5))}, num_worst_tokens=300)
    case.check_dispatch(result, worst=300, x=[(rows, scales.expand(-1, 5)) for rows, scales in sent])


def other_kinds_of_input(rank, buffer):
    case = Normal(rank)
    case.check_dispatch(buffer.dispatch(**case.arguments | {"topk_idx": case.ids.int()}))
    with_gradients = {"x": case.x.clone().requires_grad_(), "topk_weights": case.weights.clone().requires_grad_()}
    case.check_dispatch(buffer.dispatch(**case.arguments | with_gradients))
    for arrange in STRIDES.values():
        names = "x", "topk_idx", "topk_weights", "is_token_in_rank"
        result = buffer.dispatch(**case.arguments | {name: arrange(case.arguments[name]) for name in names})
        case.check_dispatch(result)
        y = buffer.combine(arrange(case.outputs()).requires_grad_(), result[4], bias=arrange(case.x))[0]
        same(y, case.combined(case.x))
    for dtype in [F16, F32] if rank.device == "cpu" else [F16]:

        def partial_sum(source, holder, dtype=dtype):
            return case.partial_sum(source, holder).clamp(-2000, 2000).to(dtype)

        same(
            buffer.combine(case.outputs(partial_sum=partial_sum), result[4])[0],
            case.combined(partial_sum=partial_sum),
            f"a sum of {dtype}",
        )


def cached_handles(rank, buffer):
    cases = [Normal(rank, reference.uneven(rank.count + seed)[seed:], seed=seed) for seed in range(5)]
    results = [buffer.dispatch(**case.arguments) for case in cases]
    for case, result in zip(cases, results, strict=True):
        case.check_dispatch(result)
        for tensor in (*case.arguments.values(), *result[:3]):
            if tensor is not None:
                tensor.zero_()
    for dtype, width in [(BF16, 520), (F32, 2), (torch.int64, 33), (FP8, 24)]:
        for case, result in reversed(list(zip(cases, results, strict=True))):
            with named(f"handle {case.seed}, {width} elements of {dtype}"):
                sent = [random_bits(len(route), width, dtype, s, case.seed) for s, route in enumerate(case.routes)]
                again = buffer.dispatch(case.here(sent[rank.number]), handle=result[4])
                case.check_rows(again[0], sent)
                assert again[1:5] == (None,) * 4 and again[5].event is None
                case.hidden += 8
                same(buffer.combine(case.outputs(), result[4])[0], case.combined())


def sum_everything(case, buffer, handle, worst=0):
    def weights(source, holder):
        return random_bits(len(case.routes[source]), 4, torch.int16, source, holder) / 64

    biases = [case.here(partial_sums(len(case.x), case.hidden, -2, n)) for n in range(2)]
    for bias, added in [(biases[0], biases[:1]), (tuple(biases), biases)]:
        y, summed, _ = buffer.combine(case.outputs(worst), handle, case.outputs(worst, weights), bias)
        same(y, case.combined(*added), f"the sum with {len(added)} biases")
        same(summed, case.combined(partial_sum=weights), "combined_topk_weights")


def biases_and_weights(rank, buffer):
    case = Normal(rank)
    handle = case.there_and_back(buffer)
    sum_everything(case, buffer, handle)
    assert buffer.combine(case.outputs(), handle)[1] is None


def worst_case_sizes(rank, buffer):
    for tokens in (None, [0] * rank.count):
        case = Normal(rank, tokens)
        for worst in (max(case.received, 1), case.received + 50 + rank.number):
            with named(f"W {worst} for N {case.received}"):
                handle = case.there_and_back(buffer, worst)
                assert rank.count > 8 or handle[3].shape == (worst,)
                case.check_rows(buffer.dispatch(case.x, handle)[0], [batch.x for batch in case.batches], worst)
                sum_everything(case, buffer, handle, worst)


def large(rank, seed=0):
    """Rank 0's rows alone are larger than the buffer."""
    case = Normal(rank, [600, 290, 0, 9, 1, 30, 0, 3][: rank.count], 2048, seed=seed)
    assert case.batches[0].x.nbytes > 2 * MIB
    return case


def more_than_the_buffer_holds(rank, buffer):
    case = large(rank)
    sent = [
        (random_bits(len(b.x), 4096, FP8, s), random_bits(len(b.x), 32, F32, s)) for s, b in enumerate(case.batches)
    ]
    for worst in (0, 1000):
        with named(f"W {worst}"):
            handle = case.there_and_back(buffer, worst)
            sum_everything(case, buffer, handle, worst)
            rows, scales = map(case.here, sent[rank.number])
            case.check_rows(buffer.dispatch((rows, STRIDES["column-major"](scales)), handle)[0], sent, worst)
    narrow = Normal(rank, [len(batch.x) for batch in case.batches], 8)
    wide = Normal(rank, [len(batch.x) for batch in case.batches], 2048, routes=narrow.routes)
    same(buffer.combine(wide.outputs(), narrow.there_and_back(buffer))[0], wide.combined(), "wider than its dispatch")


def exact_capacity_beside_a_large_batch(rank, buffer):
    """`num_worst_tokens` bounds what arrives, and says nothing of the other ranks' batches."""

    def few_for_the_others(batch):
        return batch._replace(
            ids=torch.where(torch.arange(len(batch.ids))[:, None] % 16 == 0, batch.ids, batch.ids % 5)
        )

    case = Normal(rank, [900] + [3] * (rank.count - 1), 2048, 1, change=few_for_the_others)
    sent, worst = [batch.x for batch in case.batches], max(case.received, 1)
    assert rank.number == 0 or worst < 100
    handle = case.there_and_back(buffer, worst)
    sum_everything(case, buffer, handle, worst)
    case.check_rows(buffer.dispatch(case.x, handle)[0], sent, worst)


def under_torch_compile(rank, buffer):
    case = Normal(rank)

    @torch.compile(backend="aot_eager")
    def layer(x):
        options = {"previous_event": deep_ep.EventHandle(), "async_finish": True, "allocate_on_comm_stream": True}
        rows, _, _, _, handle, event = buffer.dispatch(**case.arguments | {"x": x}, **options)
        event.current_stream_wait()
        return buffer.combine(rows * 2, handle)[0] / 2

    want = (0.0 + case.x.float() * case.layout["is_token_in_rank"].sum(dim=1, keepdim=True)).bfloat16()
    for _ in range(2):
        same(layer(reference.late(case.x) if case.x.is_cuda else case.x), want)


def another_buffer(rank, buffer):
    case, other = Normal(rank), reference.v1_buffer(rank, 4 * MIB + 128)
    same(other.combine(case.outputs(), case.there_and_back(buffer))[0], case.combined())
    handle = case.there_and_back(other)
    other.destroy()
    case.check_rows(buffer.dispatch(case.x, handle)[0], [batch.x for batch in case.batches])
    same(buffer.combine(case.outputs(), handle)[0], case.combined())


def internode_calls(rank, buffer):
    case, config = Normal(rank), deep_ep.Buffer.get_dispatch_config(rank.count)
    case.check_layout(buffer.get_dispatch_layout(case.ids, case.experts))
    result = buffer.internode_dispatch(**case.arguments, config=config)
    case.check_dispatch(result)
    same(buffer.internode_combine(case.outputs(), result[4], config=config)[0], case.combined())


def attributes_and_raw_memory(rank, buffer):
    assert (buffer.rank, buffer.group_size) == (rank.number, rank.count)
    assert (buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (2 * MIB, 0)
    assert (buffer.low_latency_mode, buffer.explicitly_destroy, buffer.enable_shrink) == (False, True, False)
    assert buffer.group is (None if isinstance(rank, reference.ThreadRank) else torch.distributed.group.WORLD)
    stream = buffer.get_comm_stream()
    assert stream.priority < 0 if torch.cuda.is_available() else stream is None
    whole = buffer.get_local_buffer_tensor(torch.int32)
    assert whole.shape == (2 * MIB // 4,)
    whole.copy_(torch.arange(len(whole)))
    part = buffer.get_local_buffer_tensor(torch.int32, torch.Size([2, 3]), offset=128)
    assert part.tolist() == [[32, 33, 34], [35, 36, 37]] and part.data_ptr() == whole.data_ptr() + 128
    Normal(rank).there_and_back(buffer)


def events(rank, buffer):
    case = Normal(rank)

    def finish(result):
        assert isinstance(result[-1], deep_ep.EventOverlap)
        assert (result[-1].event is not None) == bool(options["async_finish"])
        with result[-1]:
            return result

    for previous, flag, allocate in [
        (lambda: None, False, False),
        (lambda: None, True, False),
        (deep_ep.EventOverlap, 0, 0),
        (object, 1, 0),
        (deep_ep.EventHandle, True, False),
        (deep_ep.Buffer.capture, False, False),
        (deep_ep.Buffer.capture, 1, 1),
    ]:
        with named(f"{previous.__name__}, async {flag}, allocate {allocate}"):
            options, rows = {"async_finish": flag, "allocate_on_comm_stream": allocate}, case.outputs()
            case.check_layout(finish(buffer.get_dispatch_layout(case.ids, case.experts, previous(), **options)))
            result = finish(buffer.dispatch(**case.arguments, previous_event=previous(), **options))
            case.check_dispatch(result)
            same(finish(buffer.dispatch(case.x, result[4], previous_event=previous(), **options))[0], result[0])
            same(finish(buffer.combine(rows, result[4], previous_event=previous(), **options))[0], case.combined())


def unusual_settings(rank, buffer):
    case = Normal(rank)
    rows, earlier = case.outputs(), case.there_and_back(buffer)
    with reference.unusual_settings(rank.device):
        other = reference.v1_buffer(rank, 2 * MIB)
        found = other.get_dispatch_layout(case.ids.clone(), case.experts)
        result = other.dispatch(**case.arguments | {"x": case.x.clone()})
        y, weights, _ = other.combine(rows, result[4], result[2])
        same(buffer.combine(rows, earlier)[0], y)
    case.check_layout(found)
    case.check_dispatch(result)
    same(y, case.combined())
    same(weights, torch.where(case.ids >= 0, case.weights, 0), "combined_topk_weights")
    same(other.combine(rows, result[4])[0], y, "outside inference mode")
    case.there_and_back(other)
    other.destroy()


def each_call(rank, buffer, seed):
    """For each kind of call: its input, a function of that and the stream options, and how its first result starts."""
    case = Normal(rank, seed=seed)
    handle, rows = case.there_and_back(buffer), case.arrivals([batch.x for batch in case.batches])

    def dispatch(x, **options):
        return buffer.dispatch(**case.arguments | {"x": x}, **options)

    def find_layout(ids, **options):
        return buffer.get_dispatch_layout(ids, case.experts, **options)[3:]

    return {
        "layout": (case.ids, find_layout, case.route),
        "dispatch": (case.x, dispatch, rows),
        "worst-case dispatch": (case.x, lambda x, **options: dispatch(x, num_worst_tokens=200, **options), rows),
        "cached dispatch": (case.x, lambda x, **options: buffer.dispatch(x, handle, **options), rows),
        "combine": (case.outputs(), lambda x, **options: buffer.combine(x, handle, **options), case.combined()),
    }


def after_late_input(rank, buffer, source, call):
    return call(reference.late(source))[0].clone()


def before_the_next_use(rank, buffer, source, call):
    hold_up(buffer.get_comm_stream())
    return call(source)[0].clone()


def after_the_previous_event(rank, buffer, source, call):
    with torch.cuda.stream(torch.cuda.Stream()):
        source, previous = reference.late(source), buffer.capture()
    got, *_, event = call(source, previous_event=previous, async_finish=True, allocate_on_comm_stream=True)
    event.current_stream_wait()
    cloned, address = got.clone(), got.data_ptr()
    pools = [s["stream"] for s in torch.cuda.memory_snapshot() if 0 <= address - s["address"] < s["total_size"]]
    assert pools == [buffer.get_comm_stream().cuda_stream]
    return cloned


def with_its_input_freed(rank, buffer, source, call):
    hold_up(buffer.get_comm_stream())
    got, *_, event = call(source.clone(), async_finish=True)
    others = [torch.zeros_like(source) for _ in range(8)]
    event.current_stream_wait()
    assert not torch.stack(others).any()
    return got.clone()


def without_waiting_for_more(rank, buffer, source, call):
    previous, side = buffer.capture(), torch.cuda.Stream()
    torch.cuda._sleep(LONG_SLEEP)
    got, *_, event = call(source, previous_event=previous, async_finish=True, allocate_on_comm_stream=True)
    with torch.cuda.stream(side):
        event.current_stream_wait()
    side.synchronize()
    assert not torch.cuda.current_stream().query(), "it has waited for more than `previous_event`"
    return got


def without_waiting_for_peers(rank, buffer, source, call):
    def start():
        result = call(source, async_finish=True)
        torch.cuda.current_stream().synchronize()
        return result

    got, *_, event = reference.ahead(rank, start)
    event.current_stream_wait()
    return got.clone()


def streams(rank, buffer):
    ways = [after_late_input, before_the_next_use, after_the_previous_event, with_its_input_freed]
    ways += [without_waiting_for_more, without_waiting_for_peers]
    # The first pass loads kernels and allocates memory, either of which may wait for the device and so hide a fault.
    for seed, way in enumerate(ways[:4] + ways):
        for name, (source, call, want) in each_call(rank, buffer, seed).items():
            if (way, name) != (without_waiting_for_peers, "dispatch"):
                with named(f"{name} {way.__name__}"):
                    torch.cuda.synchronize()
                    meet(rank)
                    same(way(rank, buffer, source, call)[: len(want)], want)


def graphs(rank, buffer):
    for make, worst, flag in [(Normal, 200, False), (Normal, 200, True), (large, 1000, False)]:
        case = make(rank)
        rows = case.outputs(worst)

        def step(case=case, rows=rows, worst=worst, flag=flag):
            *found, event = buffer.get_dispatch_layout(case.ids, case.experts, async_finish=flag)
            per_rank, per_node, per_expert, in_rank = found
            options = {"num_worst_tokens": worst, "previous_event": event, "async_finish": flag}
            result = buffer.dispatch(
                case.x, None, per_rank, per_node, in_rank, per_expert, case.ids, case.weights, **options
            )
            y, _, event = buffer.combine(rows, result[4], previous_event=result[5], async_finish=flag)
            with event:
                return result, y

        graph, (result, y) = reference.capture(step)
        for seed in (1, 2, 3):
            with named(f"{make.__name__}, async {flag}, replay {seed}"):
                fresh = make(rank, seed=seed)
                case.load(fresh)
                rows.copy_(fresh.outputs(worst))
                graph.replay()
                fresh.check_dispatch(result, worst=worst)
                same(y, fresh.combined())
                if seed == 2:
                    Normal(rank).there_and_back(buffer)


BASICS = [handle_fields, own_routes_and_counts, biases_and_weights]
CHECKS = [*BASICS, layout, shapes_and_empty_ranks, alignment_and_configs, rows_with_scales, other_kinds_of_input]
CHECKS += [
    cached_handles,
    worst_case_sizes,
    more_than_the_buffer_holds,
    exact_capacity_beside_a_large_batch,
    another_buffer,
    attributes_and_raw_memory,
    events,
]


@contextmanager
def usual_buffer(rank):
    buffer = reference.v1_buffer(rank, 2 * MIB)
    yield buffer
    buffer.destroy()


on_a_buffer = partial(reference.on_a_buffer, usual_buffer)
