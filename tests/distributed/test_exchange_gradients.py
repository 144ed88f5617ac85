"""The gradients of dispatch and combine. The data are small integers, for which no step rounds."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import expertway as ew
from support.problems import F16
from support.ranks import UNEQUAL, topologies

E, H, K = 7, 24, 3
# Whether rows are sorted by expert, the terms, and whether there are `row_weights` and `topk_weights`.
SUMS = [(False, terms, False, False) for terms in ("ranks", "ranks_by_slot")]
SUMS += [(True, terms, weighs, False) for terms in ("ranks", "ranks_by_slot", "slots") for weighs in (False, True)]
SUMS += [(True, "slots", weighs, True) for weighs in (False, True)]
LEAVES = ("x", "sent", "topk_weights", "bias")


class Trip:
    """One rank's tokens, to which expert `e` applies a factor of `e + 1`."""

    def __init__(self, rank, tokens, trained=LEAVES, experts=E):
        generator = torch.Generator().manual_seed(rank.number)
        shapes = {"x": H, "sent": K, "topk_weights": K, "bias": H, "grad": H}
        values = {name: torch.randint(-2, 3, (tokens, width), generator=generator) for name, width in shapes.items()}
        self.ids = torch.randint(-1, experts, (tokens, K), generator=generator).to(rank.device)
        self.got, self.want = (
            {name: value.to(rank.device, dtype).requires_grad_(name in trained) for name, value in values.items()}
            for dtype in (F16, torch.float64)
        )

    def dispatch(self, group, by_expert):
        got = self.got
        return group.start_dispatch(got["x"], self.ids, got["sent"], by_expert=by_expert, alignment=1 + 3 * by_expert)

    def combine(self, group, received, by_expert, terms, weighs_rows, weighs_slots):
        got, first, rows = self.got, group.local_experts.start + 1, torch.arange(len(received.x), device=group.device)
        if by_expert:
            expert = torch.bucketize(rows, received.offsets[1:-1], right=True)
            factors, self.used = first + expert, rows < received.offsets[expert] + received.counts[expert]
        else:
            # The weights of other ranks' slots are 0, but a gradient comes to them too.
            factors, self.used = (
                (received.topk_weights * (first + received.ids)).sum(dim=1),
                rows < received.offsets[-1],
            )
        self.rows = torch.where(self.used[:, None], received.x * factors[:, None], torch.nan).to(F16)
        self.row_weights = torch.where(self.used, received.topk_weights, torch.nan) if weighs_rows else None
        self.middle = [each for each in (self.rows, self.row_weights) if each is not None and each.requires_grad]
        for each in self.middle:
            each.retain_grad()
        self.factors = ["sent"] * (weighs_rows or not by_expert) + ["topk_weights"] * weighs_slots
        weights = {"row_weights": self.row_weights, "topk_weights": got["topk_weights"] if weighs_slots else None}
        return group.start_combine(self.rows, received.route, terms=terms, **weights, bias=(got["bias"], got["x"]))

    def check(self, y):
        """After the backward pass."""
        slots = (self.ids + 1).double()
        for name in self.factors:
            slots = slots * self.want[name]
        want = self.want["x"] * (1 + slots.sum(dim=1, keepdim=True)) + self.want["bias"]
        assert torch.equal(y.double(), want)
        if want.requires_grad:
            want.backward(self.want["grad"])
        for name in LEAVES:
            got, wanted = self.got[name].grad, self.want[name].grad
            assert torch.equal(got.double(), wanted) if wanted is not None else got is None or not got.any(), name
        assert not any(each.grad[~self.used].any() for each in self.middle)

    def run(self, group, kind):
        y = self.combine(group, self.dispatch(group, kind[0]).wait(), *kind).wait()
        if y.requires_grad:
            y.backward(self.got["grad"])
        self.check(y)


def every_sum(rank):
    for sizes, most in (("worst", 20), ("exact", 6)):
        with rank.group(E, most, H, K, sizes=sizes) as group:
            for kind in SUMS:
                Trip(rank, rank.cycle(20, 9, 0)[rank.number]).run(group, kind)
            for kind, first in itertools.product((SUMS[0], SUMS[-1]), (1, 0)):
                Trip(rank, first * (rank.number == 0)).run(group, kind)
            for kind in (SUMS[0], SUMS[-1]):
                # Only rank 0 receives anything.
                Trip(rank, 5, experts=1).run(group, kind)
                for name in LEAVES:
                    Trip(rank, 5, [name]).run(group, kind)


def overlapped(rank):
    with rank.group(E, 40, H, K) as group:
        trips, kinds = [Trip(rank, 9), Trip(rank, 4)], [SUMS[0], SUMS[-1]]
        arriving = [trip.dispatch(group, kind[0]) for trip, kind in zip(trips, kinds, strict=True)]
        with torch.no_grad():
            received = [each.wait() for each in arriving]
        leaving = [trip.combine(group, got, *kind) for trip, got, kind in zip(trips, received, kinds, strict=True)]
        results = [each.wait() for each in leaving]
        unfinished = group.start_dispatch(trips[0].got["grad"], trips[0].ids)
        torch.autograd.backward(results, [trip.got["grad"] for trip in trips])
        for trip, y in zip(trips, results, strict=True):
            trip.check(y)
        assert torch.equal(unfinished.wait().counts, received[0].counts)


def partly_used(rank):
    """What a rank leaves unused has a gradient of 0 there. FP8 rows do not keep their weights from having one."""
    with rank.group(E, 20, H, K, sizes="worst") as group:
        trip = Trip(rank, 11)
        x, sent, again = trip.got["x"], trip.got["sent"], trip.got["bias"]
        in_rank_0 = (trip.ids >= 0) & (trip.ids < -(-E // rank.count))
        received = group.dispatch(x, trip.ids, sent, by_expert=True)
        assert not received.x[int(received.offsets[-1]) :].any()
        loss = received.x.sum() if rank.number == 0 else received.topk_weights.sum()
        (loss + 2 * group.dispatch(again, route=received.route).x.sum()).backward()
        assert torch.equal(x.grad, in_rank_0.sum(dim=1, keepdim=True).expand(-1, H).to(F16))
        assert torch.equal(sent.grad, ((trip.ids >= 0) & ~in_rank_0).to(F16))
        assert torch.equal(again.grad, 2 * (trip.ids >= 0).sum(dim=1, keepdim=True).expand(-1, H).to(F16))

        received = group.dispatch(x.detach(), trip.ids, sent, cast=True)
        assert not received.x.requires_grad
        assert torch.equal(torch.autograd.grad(received.topk_weights.sum(), sent)[0], (trip.ids >= 0).to(F16))


def keeps_only_what_it_needs(rank):
    with rank.group(E, 20, H, K) as group:
        trip, saved = Trip(rank, 11), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            received = trip.dispatch(group, True).wait()
            group.combine(received.x, received.route, row_weights=received.topk_weights.detach(), bias=trip.got["bias"])
        assert [each.shape for each in saved] == [received.topk_weights.shape]


def disagreements(rank):
    odd, trip = rank.number == 0, Trip(rank, 5)
    x, ids, sent = trip.got["x"], trip.ids, trip.got["sent"]

    def one_of_two_combines(group):
        received = group.dispatch(x.detach(), ids)
        [group.combine(received.x.clone().requires_grad_(), received.route) for _ in range(2)][odd].sum().backward()

    def one_of_two_dispatches(group):
        route = group.dispatch(x.detach(), ids).route
        [group.dispatch(x, route=route) for _ in range(2)][odd].x.sum().backward()

    def slot_weights(group):
        received = group.dispatch(x, ids, by_expert=True)
        weights = sent if odd else sent.detach()
        group.combine(received.x, received.route, terms="slots", topk_weights=weights).sum().backward()

    for call in [
        lambda group: group.dispatch(x if odd else x.detach(), ids),
        lambda group: group.dispatch(x, ids, sent if odd else sent.detach()),
        *(one_of_two_combines, one_of_two_dispatches, slot_weights),
    ]:
        with rank.group(E, 5, H, K) as group:
            with pytest.raises(ew.Error, match=r"the same calls .* (tracks gradients for|the backward pass of call)"):
                call(group)
                group.check()
            dist.barrier()


def failures(rank):
    trip = Trip(rank, 5)
    with rank.group(E, 5, H, K) as group:
        received = group.dispatch(trip.got["x"], trip.ids)
        rows = 2 * received.x
        rows.register_hook(lambda grad: grad + 1 / rank.number)
        with pytest.raises(ew.Error if rank.number else ZeroDivisionError) as raised:
            group.combine(rows, received.route).sum().backward()
            group.check()
        assert rank.number == 0 or raised.match("rank 0 .*its backward pass has failed")
        dist.barrier()
    with rank.group(E, 5, H, K) as group, pytest.raises(ew.Error, match="combine has no second gradient"):
        y = trip.combine(group, trip.dispatch(group, True).wait(), *SUMS[-1]).wait()
        group.check()
        dist.barrier()
        torch.autograd.grad(y.sum(), trip.got["x"], create_graph=True)
    with rank.group(E, 5, H, K) as group, forward_ad.dual_level(), pytest.raises(ew.Error, match="no forward-mode"):
        group.dispatch(forward_ad.make_dual(trip.got["grad"], trip.got["grad"]), trip.ids)


@topologies(2, 3, UNEQUAL)
@pytest.mark.parametrize(
    "check", [every_sum, overlapped, partly_used, keeps_only_what_it_needs, disagreements, failures]
)
def test_gradients(pool, device, ranks, check):
    pool(ranks, device, check)
