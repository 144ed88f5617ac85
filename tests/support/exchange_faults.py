"""Checks of the exchange's errors that hold within a node and across nodes. Each runs on every rank."""

import os
import signal
import threading

import pytest
import torch.distributed as dist

import expertway as ew
from support.problems import F16


def there_and_back(group, own, out=None):
    received = group.dispatch(**own)
    y = group.combine(received.x, received.route, out=out)
    group.check()
    return y


def replay_without_the_last_rank(rank, group, graph, y):
    """`graph` writes `y`."""
    last = rank.count - 1
    dist.barrier()
    if rank.number == last:
        rank.dies()
    graph.replay()
    with pytest.raises(ew.Error, match=f"the process of rank {last} has ended"):
        group.check()
    assert y.isnan().all()


def disagreements(rank):
    odd, usual = rank.number == 1, {"experts": 6, "max_tokens": 8, "hidden": 64, "top_k": 2}
    for name, value, message in [
        ("max_tokens", 9, "`max_tokens` is 8 on rank 0 and 9 on rank 1"),
        ("hidden", 72, "`hidden` is 64 on rank 0 and 72 on rank 1"),
        ("experts", 7, "`num_experts` is 6 on rank 0 and 7 on rank 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            rank.group(**usual | ({name: value} if odd else {}))
    with pytest.raises(TypeError if odd else ew.Error, match=r"`top_k` is 2\.0, but must be an integer"):
        rank.group(**usual | ({"top_k": 2.0} if odd else {}))

    own = rank.own(rank.batches([8] * rank.count, 6, 64, 2))
    with (
        rank.group(**usual) as group,
        pytest.raises(ew.Error, match=r"(?=.*sends bfloat16)(?=.*sends float16).*rank 1"),
    ):
        there_and_back(group, own | ({"x": own["x"].to(F16)} if odd else {}))
    with (
        rank.group(**usual) as group,
        pytest.raises(ValueError if odd else ew.Error, match=r"9 tokens.*`max_tokens` is 8"),
    ):
        there_and_back(group, rank.own(rank.batches(rank.cycle(8, 9, 8, 8), 6, 64, 2)))


def bad_arguments(rank):
    own = rank.own(rank.batches([8] * rank.count, 2 * rank.count, 64, 2))
    x, ids, weights = own.values()
    gate_up, down, trained = x.new_zeros(4, 16, 64), x.new_zeros(4, 64, 8), x.clone().requires_grad_()
    calls = [
        (TypeError, "`x` is of type list", lambda group, got: group.dispatch([1.0], ids)),
        (TypeError, "`x` is torch.float64", lambda group, got: group.dispatch(x.double(), ids)),
        (TypeError, "`ids` is float32", lambda group, got: group.dispatch(x, weights)),
        (TypeError, "exactly one of `ids` and `route`", lambda group, got: group.dispatch(x)),
        (ValueError, "`x` has rows of 60 elements", lambda group, got: group.dispatch(x[:, :60], ids)),
        (ValueError, "`x` has shape", lambda group, got: group.dispatch(x[None, None], ids)),
        (ValueError, "`x` is on meta", lambda group, got: group.dispatch(x.to("meta"), ids)),
        (ValueError, r"`ids` has shape \[7, 2\]", lambda group, got: group.dispatch(x, ids[1:])),
        (ValueError, "only FP8 rows have scales", lambda group, got: group.dispatch(x, ids, scales=weights)),
        (ValueError, "`alignment` is 8", lambda group, got: group.dispatch(x, ids, alignment=8)),
        (ValueError, "window has room for", lambda group, got: group.dispatch(x.repeat(1, 999), ids)),
        (ew.Error, "`x` requires a gradient", lambda group, got: group.dispatch(trained, ids, cast=True)),
        (ew.Error, "`out` is given", lambda group, got: group.combine(got.x, got.route, bias=trained, out=x)),
        (TypeError, "`route` is of type Received", lambda group, got: group.combine(got.x, got)),
        (ValueError, "`rows` has shape", lambda group, got: group.combine(got.x[1:], got.route)),
        (ValueError, '`terms` is "all"', lambda group, got: group.combine(got.x, got.route, terms="all")),
        (ValueError, "dispatch `by_expert`", lambda group, got: group.combine(got.x, got.route, terms="slots")),
        (
            ValueError,
            "`topk_weights` is given",
            lambda group, got: group.combine(got.x, got.route, topk_weights=weights),
        ),
        (
            ValueError,
            "must hold this rank's 2",
            lambda group, got: ew.experts(x, ids, weights, gate_up, down, ep=group),
        ),
        (
            TypeError,
            "`down` is of type NoneType",
            lambda group, got: ew.experts(x, ids, weights, gate_up, None, ep=group),
        ),
    ]
    for kind, message, call in calls:
        with rank.group(2 * rank.count, 8, 64, 2) as group:
            received = group.dispatch(**own)
            group.check()
            dist.barrier()
            with pytest.raises(kind if rank.number == 0 else ew.Error, match=message):
                call(group, received) if rank.number == 0 else there_and_back(group, own)
    with pytest.raises(ew.Error, match="has left the group"):
        group.dispatch(**own)


def interrupted(rank):
    own = rank.own(rank.batches([4, 4], 2, 64, 1))

    def closes(*_):
        group.close()

    # Python drops a KeyboardInterrupt that arrives in a finaliser, so no group is left to the garbage collector.
    kept = []
    for sizes, handler, raised, reason in [
        ("exact", signal.default_int_handler, KeyboardInterrupt, "rank 0 .*was interrupted"),
        ("worst", signal.default_int_handler, KeyboardInterrupt, "rank 0 .*was interrupted"),
        ("exact", closes, ew.Error, "rank 0 has closed"),
    ]:
        kept.append(group := rank.group(2, 4, 64, 1, sizes=sizes))
        if rank.number == 0:
            signal.signal(signal.SIGINT, handler)
            threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(raised):
                there_and_back(group, own)
        dist.barrier()
        with pytest.raises(ew.Error, match=reason):
            for _ in range(2):
                there_and_back(group, own)
    # These processes end without running `atexit`, which would wait until rank 0 has posted its reason.
    dist.barrier()
