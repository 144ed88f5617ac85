"""The sort, the sum and the two gradients that training puts around the products."""

import math

import pytest
import torch

import expertway as ew
from expertway._ops import _route
from support import reference, steps
from support.problems import BF16, DEVICES_AND_DTYPES, F16, F32, Data, memcheck

GATED = [
    ("swiglu", None, None),
    ("swiglu", 1.5, None),
    ("swiglu_post_clamp", 1.5, None),
    ("swiglu_oai", None, None),
    ("swiglu_oai", 1.5, 1.25),
    ("geglu", None, None),
    ("geglu", 1.5, None),
    ("geglu_tanh", None, None),
    ("geglu_tanh", 1.5, None),
    ("situ", None, None),
    ("situ", 1.5, 0.5),
    ("situ", math.inf, None),
    ("sreglu", None, None),
    ("sreglu", 1.5, None),
]
SWIGLU, RELU2 = GATED[0], ("relu2", None, None)
UNGATED = [(kind, None, None) for kind in reference.UNGATED]


def some_ids(data, tokens, experts, top_k):
    """Ids with repeats, and with unused slots on both sides of the range."""
    return torch.randint(-1, experts + 1, (tokens, top_k), generator=data.generator).to(data.device)


def plain_sort(ids, experts, rows):
    flat = ids.flatten().cpu()
    slots = ((flat >= 0) & (flat < experts)).nonzero().flatten()
    slots = slots[flat[slots].sort(stable=True).indices]
    token_of_row, row_of_slot = torch.full((rows,), -1), torch.full((len(flat),), -1)
    token_of_row[: len(slots)], row_of_slot[slots] = slots // ids.shape[1], torch.arange(len(slots))
    return flat[slots].bincount(minlength=experts).int(), token_of_row.int(), row_of_slot.view(ids.shape).int()


def assert_rounded(got, want, magnitude):
    """FP32 arithmetic on terms of the size `magnitude`, and then one rounding."""
    kind = torch.finfo(got.dtype)
    reference.assert_within(got, want, kind.eps * (want.abs() + kind.smallest_normal) + 2**-18 * magnitude)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("T", "E", "k"), [memcheck(0, 4, 2), (1, 1, 1), memcheck(37, 6, 3), (300, 2048, 32), memcheck(2100, 33, 4)]
)
def test_sort(device, memory, dtype, T, E, k):
    memory.byte = 0x55  # so that no -1 is there by chance
    ids = some_ids(Data(device), T, E, k).to(dtype)
    used = int(((ids >= 0) & (ids < E)).sum())
    for most_rows in (None, used, used + 3):
        want = plain_sort(ids, E, T * k if most_rows is None else most_rows)
        for got, expected in zip(steps.sort(ids, E, most_rows), want, strict=True):
            reference.assert_same_bits(got.cpu(), expected)


def test_sort_on_few_sms(small_gpu):
    ids = some_ids(Data(small_gpu), 5000, 40, 8)
    for got, want in zip(steps.sort(ids, 40), plain_sort(ids, 40, ids.numel()), strict=True):
        reference.assert_same_bits(got.cpu(), want)


@pytest.mark.memcheck
def test_sort_with_too_few_rows(device):
    ids = Data(device).ids(50, 4, 2)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"`most_rows` is 60, .* 100"):
            steps.sort(ids, 4, 60)
        return
    counts, token_of_row, row_of_slot = plain_sort(ids, 4, 100)
    want = counts, token_of_row[:60], row_of_slot.where(row_of_slot < 60, -1)
    for got, expected in zip(steps.sort(ids, 4, 60), want, strict=True):
        reference.assert_same_bits(got.cpu(), expected)


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(("T", "H", "k"), [(0, 8, 2), memcheck(37, 136, 3), (20, 520, 32), (150, 1032, 1)])
def test_sum_slots(device, dtype, weighted, T, H, k):
    data = Data(device, dtype)
    counts, _, row_of_slot = steps.sort(some_ids(data, T, 4, k), 4)
    rows, used = data.normal(T * k, H), row_of_slot >= 0
    rows[int(counts.sum()) :] = math.nan
    weights = data.normal(T, k, dtype=F32).where(used, math.nan) if weighted else None
    terms = rows.double()[row_of_slot.long()] * (weights.double()[..., None] if weighted else 1)
    terms = terms.where(used[..., None], 0)
    got = steps.sum_slots(rows, row_of_slot, weights)
    assert got.dtype == dtype
    assert_rounded(got, terms.sum(1), terms.abs().sum(1))


def activation_problem(data, T, I, k, activation):
    counts, _, row_of_slot = steps.sort(some_ids(data, T, 4, k), 4)
    pre_activation, grads = data.normal(T * k, I if activation in UNGATED else 2 * I, std=3), data.normal(T * k, I)
    # The clamps' bounds and the corner of relu2, in every position of both layouts.
    for start, value in enumerate([1.5, -1.5, 7.0, -7.0, 0.0]):
        pre_activation.view(-1)[start::23] = value
    used = int(counts.sum())
    pre_activation[used:], grads[used:] = math.nan, math.nan
    return pre_activation, grads, row_of_slot, data.normal(T, k, dtype=F32).where(row_of_slot >= 0, math.nan)


def check_activation_gradient(problem, activation, interleaved):
    results = steps.activation_gradient(*problem, activation, interleaved)
    assert [result.dtype for result in results] == [problem[0].dtype, problem[0].dtype, F32]
    (pre_activation_grads, weighted, weight_grads), (pre_activation, grads, row_of_slot, weights) = (
        [tensor.cpu() for tensor in tensors] for tensors in (results, problem)
    )
    used = row_of_slot >= 0
    rows = row_of_slot[used].long()
    assert pre_activation_grads[len(rows) :].isnan().all()
    assert weighted[len(rows) :].isnan().all()
    assert (weight_grads[~used] == 0).all()

    y, w, grads = (
        pre_activation[rows].double().requires_grad_(),
        weights[used].double().requires_grad_(),
        grads[rows].double(),
    )
    kind, limit, alpha = activation
    want = w[:, None] * reference.activate(y, ew.Activation(kind, limit=limit, alpha=alpha), interleaved)
    y_grads, w_grads = torch.autograd.grad(want, (y, w), grads)

    size, w = 1 + y.detach().abs(), w.detach().abs()[:, None]
    if activation not in UNGATED:
        size = size[:, 0::2] * size[:, 1::2] if interleaved else math.prod(size.chunk(2, dim=1))
    assert_rounded(weighted[rows], want.detach(), w * size)
    assert_rounded(weight_grads[used], w_grads, (grads.abs() * size).sum(1))
    size = w * grads.abs() * size
    if activation not in UNGATED:
        size = size.repeat_interleave(2, dim=1) if interleaved else size.repeat(1, 2)
    assert_rounded(pre_activation_grads[rows], y_grads, size)


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
@pytest.mark.parametrize(
    ("activation", "interleaved"),
    [*((each, False) for each in UNGATED), *((each, layout) for each in GATED for layout in (False, True))],
)
def test_gradient_of_every_activation(device, dtype, activation, interleaved):
    check_activation_gradient(activation_problem(Data(device, dtype), 19, 264, 3, activation), activation, interleaved)


@pytest.mark.parametrize(("activation", "interleaved"), [(SWIGLU, False), (SWIGLU, True), (RELU2, False)])
@pytest.mark.parametrize(
    ("T", "I", "k"), [(0, 8, 2), memcheck(5, 8, 1), (9, 768, 8), memcheck(7, 2056, 2), (3, 72, 32)]
)
def test_activation_gradient_shapes(device, activation, interleaved, T, I, k):
    check_activation_gradient(activation_problem(Data(device), T, I, k, activation), activation, interleaved)


def test_activation_gradient_on_few_sms(small_gpu):
    check_activation_gradient(activation_problem(Data(small_gpu), 700, 72, 4, SWIGLU), SWIGLU, False)


@pytest.mark.parametrize("activation", [GATED[1], GATED[6], RELU2, ("situ", None, None)])
def test_a_nan_stays_in_its_row(device, activation):
    pre_activation, grads, row_of_slot, weights = activation_problem(Data(device), 19, 72, 3, activation)
    clean = steps.activation_gradient(pre_activation, grads, row_of_slot, weights, activation, False)
    pre_activation[5, 3] = math.nan
    spoilt = steps.activation_gradient(pre_activation, grads, row_of_slot, weights, activation, False)
    for got, want, place in zip(spoilt, clean, (5, 5, row_of_slot == 5), strict=True):
        assert got[place].isnan().any()
        got[place] = want[place]
        reference.assert_same_bits(got, want)


@pytest.mark.memcheck
def test_no_slot_is_used(device):
    data = Data(device)
    counts, token_of_row, row_of_slot = steps.sort(torch.full((3, 2), -1, device=device), 4, 0)
    assert (counts.tolist(), token_of_row.tolist(), row_of_slot.tolist()) == ([0] * 4, [], [[-1, -1]] * 3)
    weights = data.normal(3, 2)
    assert (steps.sum_slots(data.normal(0, 8), row_of_slot, weights) == 0).all()
    results = steps.activation_gradient(data.normal(0, 16), data.normal(0, 8), row_of_slot, weights, SWIGLU, False)
    assert results[2].tolist() == [[0, 0]] * 3


@pytest.mark.memcheck
def test_a_row_that_does_not_exist(device):
    data = Data(device)
    row_of_slot, weights = torch.tensor([[0], [2]], dtype=torch.int32, device=device), data.normal(2, 1)
    pre_activation, grads = data.normal(2, 16), data.normal(2, 8)
    for call in (
        lambda: steps.sum_slots(grads, row_of_slot, weights),
        lambda: steps.activation_gradient(pre_activation, grads, row_of_slot, weights, SWIGLU, False)[2],
    ):
        if device == "cpu":
            with pytest.raises(ValueError, match="`row_of_slot` is 2 for token 1"):
                call()
        else:
            assert call().isnan().any(dim=1).tolist() == [False, True]


def route_gradient(logits, ids, grads, score, renormalize, scale):
    return _route.backward(ids, grads, *_route.Route(logits, ids.shape[1], score, renormalize, None, 1, 1, scale))


def check_route_gradient(logits, ids, grads, score, renormalize, scale):
    got = route_gradient(logits, ids, grads, score, renormalize, scale)
    assert got.dtype == logits.dtype
    x, ids, grads = logits.cpu().double().requires_grad_(), ids.cpu().long(), grads.cpu().double()
    used, index = ids >= 0, ids.clamp(min=0)
    scores, grads = reference.SCORES[score](x), grads.where(used, 0)
    weights = scores.gather(1, index) * used
    weights = scale * (weights / (weights.sum(dim=1, keepdim=True) + 1e-20) if renormalize else weights)
    # PyTorch's gradient of a square root is NaN at 0.
    want = torch.autograd.grad(weights, x, grads)[0].where(x > -math.inf, 0)
    # No term is larger than the token's largest gradient times the expert's weight or score.
    shares = scores.detach().scatter_add(1, index, weights.detach() / scale)
    assert_rounded(got, want, scale * grads.abs().amax(dim=1, keepdim=True) * shares)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("score", reference.SCORES)
@pytest.mark.parametrize(("T", "E", "k"), [(0, 8, 2), (5, 1, 1), memcheck(37, 33, 4), (70, 128, 1), (3, 2048, 32)])
def test_route_gradient(device, dtype, renormalize, score, T, E, k):
    data = Data(device, dtype)
    logits = data.normal(T, E, std=2)
    ids, _ = ew.route(logits, k, score=score, bias=data.normal(E, std=0.05))
    check_route_gradient(logits, ids, data.normal(T, k, dtype=F32), score, renormalize, 2.5)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("score", reference.SCORES)
def test_route_gradient_with_masked_experts_and_odd_ids(device, renormalize, score):
    data = Data(device, F32)
    logits, ids = data.normal(40, 6), (some_ids(data, 40, 4, 3)).int()
    logits[:, 5], logits[7] = -math.inf, -60.0
    check_route_gradient(logits, ids, data.normal(40, 3).where(ids >= 0, math.nan), score, renormalize, 1.0)


def test_route_gradient_on_few_sms(small_gpu):
    data = Data(small_gpu)
    check_route_gradient(data.normal(1100, 16), data.ids(1100, 16, 2), data.normal(1100, 2), "softmax", True, 1.0)


def test_bad_arguments(device):
    data = Data(device)
    ids, pre_activation, grads, weights = data.ids(3, 4, 2), data.normal(6, 16), data.normal(6, 8), data.normal(3, 2)
    slots = steps.sort(ids, 4)[2]
    for error, message, function, *args in [
        (ValueError, "`experts` is 0", steps.sort, ids, 0),
        (ValueError, "`experts` is 2049", steps.sort, ids, 2049),
        (ValueError, "`most_rows` is 2147483648", steps.sort, ids, 4, 2**31),
        (ValueError, "`ids` has shape", steps.sort, ids[0], 4),
        (TypeError, "`row_of_slot` is int64", steps.sum_slots, grads, slots.long(), None),
        (ValueError, "`rows` has 4 columns", steps.sum_slots, grads[:, :4], slots, None),
        (ValueError, "`topk_weights` has shape", steps.sum_slots, grads, slots, weights[:2]),
        (
            ValueError,
            "`pre_activation` has shape",
            steps.activation_gradient,
            pre_activation,
            grads,
            slots,
            weights,
            RELU2,
            False,
        ),
        (ValueError, "`interleaved` is set", steps.activation_gradient, grads, grads, slots, weights, RELU2, True),
        (ValueError, "`grads` has shape", route_gradient, pre_activation[:3], ids, weights[:2], "softmax", True, 1.0),
        (ValueError, "`scale` is inf", route_gradient, pre_activation[:3], ids, weights, "softmax", True, math.inf),
    ]:
        with pytest.raises(error, match=message):
            function(*args)
