"""What V2's `ElasticBuffer` must make of a batch, computed on the CPU."""

import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from support.deep_ep_reference import FP8, MIB, Case, arrivals, goes_to, local_ids, partial_sums, random_bits, same, up
from support.problems import BF16

MOST = 40


class Mode(NamedTuple):
    do_expand: bool = False
    do_cpu_sync: bool = True
    expert_alignment: int = 1


PLAIN, EXPANDED = Mode(), Mode(True)
MODES = [PLAIN, Mode(False, False, 4), Mode(True, True, 8), Mode(True, False, 3)]


def timeouts(rank):
    return dict.fromkeys(["num_cpu_timeout_secs", "num_gpu_timeout_secs"], 10 if rank.device == "cuda" else 30)


def v2_buffer(rank, group=None, **options):
    from expertway.deep_ep import ElasticBuffer

    usual = {"num_bytes": 2 * MIB, "num_max_tokens_per_rank": MOST, "explicitly_destroy": True} | timeouts(rank)
    return ElasticBuffer(group or dist.group.WORLD, **usual | options)


def upstream_hint(ranks, most, hidden, top_k=0, fp8=False, multiple_reduction=True):
    top_k = top_k or 32
    payload = up(hidden, 32) + up(up(hidden, 32) // 8, 32) if fp8 else up(2 * hidden, 32)
    there = ranks * most * (payload + up(12 * top_k + 4, 32))
    back = (min(ranks, top_k) if multiple_reduction else top_k) * most * (up(2 * hidden, 32) + up(8 * top_k, 32))
    return up(max(there, back), 2 * MIB)


def pick(rows, index):
    return arrivals([rows.detach().cpu()], [index])


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def merged(rows, owners):
    """For float32 [T, K, H]: the rounded sum of each owner's rows in its last slot, and zeros in all others."""
    result = torch.zeros_like(rows)
    for k in range(rows.shape[1]):
        same_owner = owners == owners[:, k, None]
        last = (owners[:, k] >= 0) & ~same_owner[:, k + 1 :].any(dim=1)
        total = sum(torch.where(same_owner[:, j, None], rows[:, j], 0) for j in range(k + 1))
        result[:, k] = torch.where(last[:, None], total.to(BF16).float(), 0)
    return result


class Elastic(Case):
    """V2. `arrived` holds the local ids of the tokens that this rank receives, and `sizes` each expert's share.

    `hybrid` is the `allow_hybrid_mode` of the buffers that it goes through.
    """

    def __init__(self, rank, *sizes, most=MOST, hybrid=True, **options):
        super().__init__(rank, *sizes, **options)
        self.most, self.top_k, self.hybrid = most, self.ids.shape[1], hybrid
        self.chosen = [goes_to(batch.ids, self.experts, rank.count)[:, rank.number] for batch in self.batches]
        self.arrived = local_ids(self.arrivals([b.ids for b in self.batches]), self.experts, rank.count, rank.number)
        self.received, self.mine = len(self.arrived), self.arrived >= 0
        self.last_slots = (self.mine * torch.arange(self.top_k)).amax(dim=1)
        self.sizes = self.arrived[self.mine].bincount(minlength=self.held).tolist()
        self.arguments = {"x": self.x, "topk_idx": self.ids, "topk_weights": self.weights}
        self.arguments |= {"num_experts": self.experts, "num_max_tokens_per_rank": most}

    def arrivals(self, tensors):
        return arrivals(tensors, self.chosen)

    def dispatch(self, buffer, mode=PLAIN, **options):
        return buffer.dispatch(**self.arguments | mode._asdict() | options)

    def offsets(self, mode):
        return [0, *itertools.accumulate(up(size, mode.expert_alignment) for size in self.sizes)]

    def rows(self, mode):
        if mode.do_cpu_sync:
            return self.offsets(mode)[-1] if mode.do_expand else self.received
        tokens, alignment = self.rank.count * self.most, mode.expert_alignment
        pairs = tokens * min(self.top_k, self.held)
        return up(pairs + (alignment - 1) * self.held, alignment) if mode.do_expand else tokens

    def places(self, mode):
        """[N, K]: the expanded row of each slot, or -1."""
        places = torch.full_like(self.arrived, -1)
        for expert, (start, size) in enumerate(zip(self.offsets(mode)[:-1], self.sizes, strict=True)):
            places[self.arrived == expert] = torch.arange(start, start + size)
        return places

    def in_use(self, mode):
        """The rows that hold tokens, and which of the received tokens each holds."""
        if mode.do_expand:
            return self.places(mode)[self.mine], self.mine.nonzero()[:, 0]
        return torch.arange(self.received), torch.arange(self.received)

    def check_dispatch(self, result, mode=PLAIN, x=None, weights=(), zeroed=False, column_major=False):
        """`x` and `weights` are every rank's, where they are not those of the batches. `weights` is None if unsent."""
        got, ids, got_weights, handle, _ = result
        sent, count, (rows, tokens) = x or [batch.x for batch in self.batches], self.rows(mode), self.in_use(mode)
        pairs = isinstance(sent[0], tuple)
        assert isinstance(got, tuple) == pairs
        parts = list(zip(got, zip(*sent, strict=True), strict=True)) if pairs else [(got, sent)]
        wanted = [("recv_x", part, pick(self.arrivals(sources), tokens)) for part, sources in parts]
        assert parts[0][0].is_contiguous()
        if pairs and count:
            strides = (1, up(count, 4)) if column_major else (got[1].shape[1], 1)
            assert got[1].stride() == strides, f"the scales' strides are {got[1].stride()}, not {strides}"
        assert (got_weights is None) == (weights is None)
        if weights is not None:
            want = self.arrivals(weights or [batch.weights for batch in self.batches])
            wanted.append(("recv_topk_weights", got_weights, want[self.mine] if mode.do_expand else want))
        for name, part, want in wanted:
            assert (len(part), part.device.type) == (count, self.rank.device), f"{name}: {len(part)} rows, not {count}"
            same(pick(part, rows), want, f"{name} of {want.dtype}")
            if zeroed:
                every = torch.arange(self.offsets(mode)[-1])
                gaps = pick(part, every[~torch.isin(every, rows)])
                same(gaps, torch.zeros_like(gaps), f"the gaps in {name} of {want.dtype}")
        if mode.do_expand:
            assert ids is None
        else:
            same(ids, F.pad(self.arrived, (0, 0, 0, count - self.received), value=-1), "recv_topk_idx")
        self.check_handle(handle, mode)

    def check_handle(self, handle, mode):
        offsets, tokens = self.offsets(mode), self.rows(mode._replace(do_expand=False))
        aligned = [end - start for start, end in itertools.pairwise(offsets)]
        for name, want in {
            "num_experts": self.experts,
            "expert_alignment": mode.expert_alignment,
            "num_max_tokens_per_rank": self.most,
            "num_recv_tokens": tokens,
            "num_expanded_tokens": self.rows(mode._replace(do_expand=True)),
            "num_recv_tokens_per_expert_list": aligned if mode.do_cpu_sync else [],
            "token_metadata_at_forward": None,
            "channel_linked_list": None,
        }.items():
            got = getattr(handle, name)
            assert type(got) is type(want) and got == want, f"{name} is {got!r}, not {want!r}"
        assert handle.do_expand == mode.do_expand and handle.num_sms > 0
        assert isinstance(handle.dst_buffer_slot_idx, torch.Tensor)
        same(handle.topk_idx.long(), self.own.ids, "the handle's topk_idx")

        ends = ints(offsets[:-1]) + ints(self.sizes) if mode.do_expand else ints(offsets[1:])
        by_source = ints(int(chosen.sum()) for chosen in self.chosen).view(self.rank.domains(self.hybrid))
        tensors = {
            "psum_num_recv_tokens_per_scaleup_rank": by_source.sum(dim=0).cumsum(0).int(),
            "psum_num_recv_tokens_per_expert": ends,
        }
        if mode.do_expand:
            tensors["num_unaligned_recv_tokens_per_expert"] = ints(self.sizes)
        for name, want in tensors.items():
            assert getattr(handle, name).device.type == self.rank.device, name
            same(getattr(handle, name), want, name)

        metadata = handle.recv_src_metadata
        assert (metadata.shape, metadata.device.type) == ((tokens, self.top_k + 2), self.rank.device)
        sources = self.arrivals([torch.full((len(c),), source) for source, c in enumerate(self.chosen)])
        numbers = self.arrivals([torch.arange(len(chosen)) for chosen in self.chosen])
        want = torch.stack([sources * self.most + numbers, sources * self.top_k + self.last_slots], dim=1)
        want = torch.cat([want, self.places(mode)], dim=1) if mode.do_expand else want
        same(metadata[: self.received, : want.shape[1]], want.int(), "recv_src_metadata")

    def partial_sum(self, source):
        """[T, K, H]: what the expert of each slot makes of its token. A rank's one row is that of its last slot."""
        ids = self.batches[source].ids
        return partial_sums(ids.numel(), self.hidden, self.seed, source).view(*ids.shape, self.hidden)

    def lay_out(self, values, mode):
        """`values` in the rows in use, and NaN in all others."""
        rows = values.new_full((self.rows(mode), *values.shape[1:]), torch.nan)
        rows[self.in_use(mode)[0]] = values
        return self.here(rows)

    def outputs(self, mode=PLAIN):
        every = self.arrivals([self.partial_sum(source) for source in range(self.rank.count)])
        return self.lay_out(every[self.mine if mode.do_expand else (torch.arange(len(every)), self.last_slots)], mode)

    def gradient(self, source):
        """[T, K]. Some are -0, which a sum in place of a selection would lose."""
        values = partial_sums(len(self.batches[source].ids), self.top_k, self.seed, source, -1).float() / 3
        return torch.where(values < -1, -0.0, values)

    def gradients(self, mode=PLAIN):
        """Weights for combine, with NaN in the slots of other ranks."""
        every = self.arrivals([self.gradient(source) for source in range(self.rank.count)])
        return self.lay_out(every[self.mine] if mode.do_expand else torch.where(self.mine, every, torch.nan), mode)

    def selected(self, weights=None):
        return torch.where(self.own.ids >= 0, self.gradient(self.rank.number) if weights is None else weights, 0)

    def addends(self, mode=PLAIN, multiple_reduction=True):
        """[T, K, H] in float32: each partial sum at the slot that orders it, and zeros in the other slots."""
        rows, owners = self.partial_sum(self.rank.number).float(), self.own.ids // self.held
        used = owners >= 0
        if not mode.do_expand:
            used &= ~(owners[:, :, None] == owners[:, None]).triu(1).any(dim=2)
        rows = torch.where(used[:, :, None], rows, 0)
        if mode.do_expand and multiple_reduction:
            rows = merged(rows, owners)
        if self.rank.spans_nodes and self.hybrid and multiple_reduction:
            rows = merged(rows, torch.tensor([*self.rank.nodes, -1])[owners])
        return rows

    def combined(self, mode=PLAIN, *biases, multiple_reduction=True, by_node=True):
        """With `by_node`, terms that no node has rounded are added node by node."""
        terms = self.addends(mode, multiple_reduction).unbind(1)
        if by_node and self.rank.spans_nodes and not (self.hybrid and multiple_reduction):
            nodes = [torch.isin(self.own.ids // self.held, torch.tensor(members)) for members in self.rank.members]
            terms = [sum(torch.where(here[:, k, None], term, 0) for k, term in enumerate(terms)) for here in nodes]
        addends = [bias.cpu().float() for bias in biases] + list(terms)
        return sum(addends, torch.zeros_like(addends[0])).to(BF16)

    def check_combine(self, buffer, handle, mode=PLAIN):
        y, weights, _ = buffer.combine(self.outputs(mode), handle)
        buffer.runtime.check()
        assert weights is None and y.device.type == self.rank.device
        same(y, self.combined(mode, multiple_reduction=buffer.allow_multiple_reduction), f"combined_x in {mode}")

    def there_and_back(self, buffer, mode=PLAIN, **options):
        result = self.dispatch(buffer, mode, **options)
        self.check_combine(buffer, result[3], mode)
        self.check_dispatch(result, mode)
        return result[3]


def scaled(case, width, kind, count):
    """Every rank's FP8 rows and scales, and this rank's own on its device."""
    tokens = [len(batch.x) for batch in case.batches]
    sent = [(random_bits(T, width, FP8, s), random_bits(T, count, kind, s, 1)) for s, T in enumerate(tokens)]
    return sent, tuple(map(case.here, sent[case.rank.number]))


def large(rank, seed=0):
    """Rank 0's rows alone are larger than the buffer."""
    case = Elastic(rank, [530, 90, 0, 9, 1, 30, 0, 3][: rank.count], 2048, 3, seed=seed, most=530)
    assert case.batches[0].x.nbytes > 2 * MIB
    return case
