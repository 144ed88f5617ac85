"""Checks of Engram, pipeline send and receive, and all-gather. Each runs on every rank of a process group."""

import contextlib
import math
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from expertway import deep_ep
from support.deep_ep_reference import FP8, MIB, up
from support.problems import BF16, F32

Elastic = deep_ep.ElasticBuffer


def noise(seed, shape, dtype=BF16):
    """Random bits, which every rank can make for every other."""
    count = math.prod(shape) * dtype.itemsize
    data = torch.randint(256, (count + 8,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return data.view(-1)[:count].view(dtype).view(shape)


def same(got, want, what):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[want.dtype.itemsize]
    assert torch.equal(got.cpu().view(integers), want.view(integers)), what


@contextlib.contextmanager
def refused(word):
    with pytest.raises(AssertionError, match=word) as caught:
        yield
    assert isinstance(caught.value, RuntimeError) and isinstance(caught.value, ValueError)


def make(rank, group, num_bytes, **options):
    seconds = 10 if rank.device == "cuda" else 60
    dist.barrier(group)
    return Elastic(
        group, num_bytes, num_cpu_timeout_secs=seconds, num_gpu_timeout_secs=seconds, explicitly_destroy=True, **options
    )


def finish(buffer):
    buffer.runtime.check()
    buffer.destroy()


def dawdle(rank):
    if rank.device == "cuda":
        torch.cuda._sleep(100_000_000)
    else:
        time.sleep(0.05)


def lookups(rank, seed, tokens, each, entries):
    generator = torch.Generator().manual_seed(10 * seed + rank.number)
    indices = torch.randint(entries, (tokens, each), dtype=torch.int32, generator=generator)
    if indices.numel() > 1:
        indices[0, 0], indices[-1, -1] = 0, entries - 1
    return indices


def engram_buffer(rank, group, entries, hidden, fetched, dtype=BF16):
    gpu, cpu = Elastic.get_engram_storage_size_hint(entries, hidden, fetched, dtype)
    return make(rank, group, gpu + cpu, num_cpu_bytes=cpu)


def engram_rows(rank, group):
    buffer, results = engram_buffer(rank, group, 50, 1032, 200), []
    for seed, (entries, hidden) in enumerate([(50, 1032), (7, 4), (1, 128), (33, 136)]):
        table = noise(seed, (rank.count * entries, hidden))
        shard = table.chunk(rank.count)[rank.number].to(rank.device, copy=True)
        if rank.number == 0:
            dawdle(rank)
        buffer.engram_write(shard)
        shard.zero_()
        # Ranks fetch different numbers of times, and some not at all.
        for tokens, each in [(40, 5), (0, 3), (1, 1), (9, 2)][: 4 - (rank.number + seed) % 5]:
            indices = lookups(rank, seed, tokens, each, len(table))
            if rank.number == rank.count - 1 and tokens == 40:
                dawdle(rank)
            data, sf = buffer.engram_fetch(indices.to(rank.device), num_qps=seed % 2)()
            assert sf is None
            results.append((data, table[indices].flatten(1), f"{tokens} x {each} rows of {entries} x {hidden}"))
    assert results
    for result in results:
        same(*result)

    indices = torch.tensor([[3, len(table)], [-1, 0], [2**31 - 1, 1]], dtype=torch.int32)
    want = table.view(torch.int16)[indices.clamp(0, len(table) - 1)]
    want[(indices < 0) | (indices >= len(table))] = -1
    same(buffer.engram_fetch(indices.to(rank.device))()[0], want.view(BF16).flatten(1), "indices out of range")
    first, second = (lookups(rank, seed, 6, 4, len(table)) for seed in (8, 9))
    waits = [buffer.engram_fetch(indices.to(rank.device)) for indices in (first, second)]
    same(waits[1]()[0], table[second].flatten(1), "the second of two pending fetches")
    same(waits[0]()[0], table[first].flatten(1), "the first of two pending fetches")
    finish(buffer)


def engram_scales(rank, group):
    buffer, table = engram_buffer(rank, group, 11, 256, 64, FP8), noise(0, (11 * rank.count, 256), torch.uint8)
    shard = table.chunk(rank.count)[rank.number].view(FP8).to(rank.device)
    for dtype, width in ((F32, 2), (torch.int32, 1)):
        bits = noise(1, (len(table), width), torch.int32)
        scales = torch.zeros_like(bits, device=rank.device)
        buffer.engram_write(shard, scales.view(dtype))
        # They are kept by reference.
        scales.copy_(bits)
        for tokens, columns in ((13, False), (13, True), (8, True), (0, False)):
            case, indices = f"{dtype}, {tokens} tokens, columns {columns}", lookups(rank, 2, tokens, 3, len(table))
            data, sf = buffer.engram_fetch(indices.to(rank.device), use_tma_aligned_col_major_sf=columns)()
            same(data, table[indices].flatten(1).view(FP8), f"rows: {case}")
            same(sf, bits[indices].flatten(1).view(dtype), f"scales: {case}")
            assert not tokens or sf.stride() == ((1, up(tokens, 4)) if columns else (3 * width, 1)), case
    finish(buffer)


def engram_errors(rank, group):
    buffer, table = engram_buffer(rank, group, 8, 64, 8), noise(0, (8 * rank.count, 64))
    shard, indices = table.chunk(rank.count)[rank.number].to(rank.device), lookups(rank, 0, 4, 2, len(table))
    own, scales = indices.to(rank.device), torch.ones(len(table), 1, device=rank.device)
    with refused("engram_write"):
        buffer.engram_fetch(own)
    for word, arguments in [
        ("sf", (shard.view(FP8),)),
        ("sf", (shard, scales)),
        ("sf", (shard.view(FP8), scales[1:])),
        ("sf", (shard.view(FP8), scales.half())),
        ("storage", (shard[0],)),
        ("storage", (shard[:, :3].contiguous(),)),
        ("storage", (shard.new_zeros(2 * MIB // 128 + 1, 64),)),
    ]:
        with refused(word):
            buffer.engram_write(*arguments)
    buffer.engram_write(shard)
    if rank.number == 0:
        for bad in (own.float(), own[0]):
            with refused("indices"):
                buffer.engram_fetch(bad)
    same(buffer.engram_fetch(own)()[0], table[indices].flatten(1), "a fetch after refusals")
    if rank.count > 1:
        with pytest.raises(RuntimeError, match=r"(?s)\b7\b.*\b8\b|\b8\b.*\b7\b"):
            buffer.engram_write(shard[: 7 if rank.number == 1 else 8])
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroy"):
        buffer.engram_fetch(own)


def message(source, target, number, size):
    return noise(10_000 * source + 1000 * target + number, (size,), torch.uint8)


def pipeline_buffer(rank, group, size, inflight):
    buffer = make(rank, group, Elastic.get_pp_buffer_size_hint(size, inflight))
    buffer.pp_set_config(size, inflight)
    return buffer


def pipeline_both_ways(rank, group):
    """Every rank fills both its queues before any receives, so a send that waited too soon would never end."""
    me, neighbours = rank.number, sorted({(rank.number + step) % rank.count for step in (1, -1)})
    buffer, results = pipeline_buffer(rank, group, 200_000, 3), []
    for step, sizes in enumerate([(200_000, 16, 4128), (32, 200_000, 200_000), (48,), (1024, 1008, 16, 32, 1024)]):
        if len(sizes) > 3:
            buffer.pp_set_config(1024, 5)
        for n, size in enumerate(sizes):
            for peer in neighbours:
                sent = message(me, peer, 10 * step + n, size).to(rank.device)
                buffer.pp_send(sent.view(F32).view(-1, 2), peer, num_sms=n)
                sent.zero_()
        for peer in neighbours:
            for n, size in enumerate(sizes):
                got = torch.zeros(size // 2, dtype=BF16, device=rank.device)
                buffer.pp_recv(got, peer, num_sms=step)
                want = message(peer, me, 10 * step + n, size).view(BF16)
                results.append((got.clone(), want, f"message {n} of step {step} from rank {peer}"))
    for result in results:
        same(*result)
    finish(buffer)


def pipeline_with_slow_stages(rank, group):
    """Nine messages go down a chain whose queues hold two. First the last stage is late, then the first."""
    buffer, last = pipeline_buffer(rank, group, 4096, 2), rank.count - 1
    for late in (last, 0):
        want = torch.stack([message(late, 0, n, 4096) for n in range(9)])
        rows = want.to(rank.device) if rank.number == 0 else torch.zeros_like(want, device=rank.device)
        if rank.number == late:
            dawdle(rank)
        for row in rows:
            if rank.number > 0:
                buffer.pp_recv(t=row, src_rank_idx=rank.number - 1)
            if rank.number < last:
                buffer.pp_send(t=row, dst_rank_idx=rank.number + 1)
        same(rows, want, f"rank {late} is late")
    finish(buffer)


def pipeline_errors(rank, group):
    buffer = make(rank, group, Elastic.get_pp_buffer_size_hint(64, 2))
    after, before = (rank.number + 1) % rank.count, (rank.number - 1) % rank.count
    data = torch.full((96,), rank.number + 1, dtype=torch.uint8, device=rank.device)
    with refused("pp_set_config"):
        buffer.pp_send(data[:32], after)
    for word, arguments in (("num_max_tensor_bytes", (0, 2)), ("num_max_inflight_tensors", (64, 0))):
        with refused(word):
            buffer.pp_set_config(*arguments)
    buffer.pp_set_config(64, 2)
    if rank.number == 0:
        for call, word in ((buffer.pp_send, "dst_rank_idx"), (buffer.pp_recv, "src_rank_idx")):
            for size in (96, 24):
                with refused(str(size)):
                    call(data[:size], after)
            for peer in (0, rank.count, *range(2, rank.count - 1)):
                with refused(word):
                    call(data[:32], peer)
    buffer.pp_send(data[:32], after)
    with refused("receive them"):
        buffer.pp_set_config(64, 2)
    buffer.pp_recv(data[32:64], before)
    assert data.tolist() == [rank.number + 1] * 32 + [before + 1] * 32 + [rank.number + 1] * 32
    dist.barrier(group)
    if rank.number == 0:
        buffer.pp_send(data[:64], 1)
    if rank.number == 1:
        with pytest.raises(RuntimeError, match=r"(?s)\b32\b.*\b64\b|\b64\b.*\b32\b"):
            buffer.pp_recv(data[:32], 0)
            buffer.runtime.check()
    dist.barrier(group)
    buffer.destroy()


def gather_buffer(rank, group, size, count):
    buffer = make(rank, group, Elastic.get_agrs_buffer_size_hint(group, size))
    buffer.agrs_set_config(size, count)
    return buffer


def parts(rank, seed, shape, dtype=BF16):
    """This rank's part, and the whole."""
    whole = noise(seed, (rank.count, *shape), dtype)
    return whole[rank.number].to(rank.device, copy=True), whole


def gathers(rank, group):
    shapes = [(5, 3), (1,), (64, 520), (2, 3, 7)]
    for shape in shapes:
        assert Elastic.get_agrs_num_max_session_bytes(group, shape, F32) == up(rank.count * math.prod(shape) * 4, 32)
    size = Elastic.get_agrs_num_max_session_bytes(group, shapes, F32)
    assert size == sum(up(rank.count * math.prod(shape) * 4, 32) for shape in shapes)
    assert Elastic.get_agrs_buffer_size_hint(group, 2 * MIB + 32) == 4 * MIB

    buffer, results = gather_buffer(rank, group, size, 3), []
    for session, dtype in enumerate([F32, BF16, torch.uint8, F32, torch.int32]):
        own, wholes = zip(*(parts(rank, 10 * session + n, shape, dtype) for n, shape in enumerate(shapes)), strict=True)
        late = rank.number == session % rank.count
        with buffer.agrs_new_session():
            if late:
                dawdle(rank)
            first, first_wait = buffer.all_gather(own[0])
            second, third, list_wait = buffer.all_gather([own[1], own[2]])
            fourth, last_wait = buffer.all_gather((own[3],))
            for wait in (first_wait, list_wait, last_wait):
                wait()
            # The others must not start the next session over what this rank has yet to read.
            if late:
                dawdle(rank)
            for got, whole in zip((first, second, third, fourth), wholes, strict=True):
                results.append((got.clone(), whole, f"session {session}, shape {whole.shape}"))
    for result in results:
        same(*result)

    buffer.agrs_set_config(32 * up(rank.count * 8, 32), 32)
    buffer.create_agrs_session()
    pairs = [parts(rank, n, (), torch.int64) for n in range(32)]
    with buffer.agrs_new_session(enabled=False):
        pending = [buffer.all_gather(own) for own, _ in pairs]
    for n in reversed(range(32)):
        pending[n][1]()
        same(pending[n][0], pairs[n][1], f"gather {n} of 32")
    buffer.destroy_agrs_session()
    finish(buffer)


def gathers_in_place(rank, group):
    shapes = ((7, 9), (4, 32), (3,))
    buffer = gather_buffer(rank, group, Elastic.get_agrs_num_max_session_bytes(group, shapes, BF16), 2)
    # In-place tensors lie on the device of the last call.
    with buffer.agrs_new_session():
        buffer.all_gather(parts(rank, 0, (1,))[0])[1]()
    for session in range(2):
        own, wholes = zip(*(parts(rank, 10 * session + n, shape) for n, shape in enumerate(shapes)), strict=True)
        with buffer.agrs_new_session():
            one = buffer.agrs_get_inplace_tensor(shapes[0], BF16)
            assert (one.shape, one.dtype, one.device) == (shapes[0], BF16, own[0].device)
            assert buffer.agrs_get_inplace_tensor(shapes[0], BF16).data_ptr() == one.data_ptr(), "it reserves nothing"
            first, first_wait = buffer.all_gather(one.copy_(own[0]))
            two = buffer.agrs_get_inplace_tensor(shapes[1:], BF16)
            assert isinstance(two, tuple)
            *rest, wait = buffer.all_gather([place.copy_(part) for place, part in zip(two, own[1:], strict=True)])
            first_wait()
            wait()
            for got, place, whole in zip((first, *rest), (one, *two), wholes, strict=True):
                assert got[rank.number].data_ptr() == place.data_ptr(), f"shape {place.shape} is not in place"
                same(got, whole, f"session {session}, shape {place.shape}")
    finish(buffer)


def gather_errors(rank, group):
    buffer, (own, whole) = make(rank, group, 2 * MIB), parts(rank, 0, (16,))
    with refused("agrs_set_config"):
        buffer.create_agrs_session()
    buffer.agrs_set_config(3 * 32 * rank.count, 2)
    with refused("session"):
        buffer.all_gather(own)
    with refused("session"):
        buffer.destroy_agrs_session()
    with buffer.agrs_new_session():
        with refused("session"):
            buffer.create_agrs_session()
        with refused("bytes"):
            buffer.all_gather(own.repeat(4))
        with refused("bytes"):
            buffer.agrs_get_inplace_tensor((64,), BF16)
        for _ in range(2):
            got, wait = buffer.all_gather(own)
            wait()
            same(got, whole, "a gather after refusals")
        with refused("gathers"):
            buffer.all_gather(own)
    with buffer.agrs_new_session():
        *results, wait = buffer.all_gather([own] * 3)
        wait()
        same(torch.stack(results), torch.stack([whole] * 3), "a full session")
    if rank.count > 1:
        with pytest.raises(RuntimeError, match="size"):
            with buffer.agrs_new_session():
                buffer.all_gather(own[: 3 + rank.number % 2])
            buffer.runtime.check()
    buffer.destroy()


def everything_on_one_buffer(rank, group):
    buffer = make(rank, group, 4 * MIB, num_cpu_bytes=2 * MIB, num_max_tokens_per_rank=6)
    after, before = (rank.number + 1) % rank.count, (rank.number - 1) % rank.count
    own, whole = parts(rank, 0, (6, 64))
    buffer.engram_write(own)
    buffer.pp_set_config(own.nbytes, 1)
    buffer.agrs_set_config(whole.nbytes, 1)
    with buffer.agrs_new_session():
        gathered, wait = buffer.all_gather(own)
        buffer.pp_send(own, after)
        rows = buffer.dispatch(own, torch.full((6, 1), before, device=rank.device), num_experts=rank.count)[0]
        piped = torch.zeros_like(own)
        buffer.pp_recv(piped, before)
        fetched = buffer.engram_fetch(torch.arange(6 * rank.count, dtype=torch.int32, device=rank.device).view(-1, 6))()
        wait()
        same(gathered, whole, "all-gather")
    same(rows, whole[after], "dispatch")
    same(piped, whole[before], "pipeline")
    same(fetched[0], whole.flatten(1), "Engram")
    finish(buffer)


ON_ANY_GROUP = [engram_rows, engram_scales, engram_errors, gathers, gathers_in_place, gather_errors]
CHECKS = [*ON_ANY_GROUP, pipeline_both_ways, pipeline_with_slow_stages, pipeline_errors, everything_on_one_buffer]


def _on_all_ranks(rank, *, check):
    check(rank, dist.group.WORLD)


def on_all_ranks(*checks):
    return [partial(_on_all_ranks, check=check) for check in checks]
