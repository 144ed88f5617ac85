"""`ew.route` against float64."""

import math

import pytest
import torch

import expertway as ew
from support.problems import BF16, F16, F32, Data, embedded, memcheck
from support.reference import SCORES, assert_same_bits, assert_within


def best(values, count):
    """The `count` best columns, ties to the lower, and the rows in which FP32 cannot rightly choose otherwise."""
    ranked, order = values.sort(dim=1, descending=True, stable=True)
    ranked = ranked[:, : count + 1]
    gaps = -ranked.diff(dim=1)
    return order[:, :count], ~((gaps > 0) & (gaps < 4e-6 * ranked[:, :-1].abs())).any(dim=1)


def check_route(logits, top_k, **options):
    ids, weights = ew.route(logits, top_k, **options)
    assert (ids.dtype, weights.dtype, ids.device, weights.device) == (torch.int64, F32, logits.device, logits.device)
    ids, logits = ids.cpu(), logits.cpu().double()
    scores = SCORES[options.get("score", "softmax")](logits)
    bias, groups, keep_groups = options.get("bias"), options.get("groups", 1), options.get("keep_groups", 1)

    ranks, clear_groups = scores if bias is None else scores + bias.cpu().double(), True
    if keep_groups < groups:
        runs = ranks.view(len(ranks), groups, -1)
        kept, clear_groups = best(runs.topk(2).values.sum(dim=2), keep_groups)
        dropped = torch.ones(len(ranks), groups, dtype=torch.bool).scatter(1, kept, False)
        ranks = runs.masked_fill(dropped[:, :, None], -math.inf).flatten(1)
    elif bias is None:
        ranks = logits
    want_ids, clear = best(ranks, top_k)
    clear &= clear_groups
    assert clear.sum() >= len(clear) / 2
    assert_same_bits(ids, torch.where(clear[:, None], want_ids, ids))

    want = scores.gather(1, ids)
    if options.get("renormalize", True):
        want = want / (want.sum(dim=1, keepdim=True) + 1e-20)
    want = want * options.get("scale", 1.0)
    assert_within(weights, want, 2e-5 * want.abs() + 1e-30)
    return ids


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize(
    ("T", "E", "k"),
    [(0, 8, 2), (1, 1, 1), memcheck(3, 8, 2), (70, 32, 32), (70, 33, 8), (1030, 128, 8), (70, 512, 10), (37, 2048, 32)],
)
def test_softmax(device, dtype, T, E, k):
    logits = Data(device, dtype).normal(T, E, std=2)
    check_route(logits, k)
    check_route(logits, k, renormalize=False, scale=1.5)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("E", "k", "groups", "keep_groups"),
    [
        memcheck(256, 8, 8, 4),
        (384, 8, 1, 1),
        (64, 6, 8, 8),
        memcheck(15, 6, 5, 2),
        (160, 6, 8, 3),
        (200, 5, 2, 1),
        (2048, 32, 4, 2),
        (2048, 32, 1024, 40),
    ],
)
def test_bias_and_groups(device, score, E, k, groups, keep_groups):
    data = Data(device, F32)
    logits, bias = data.normal(67, E), data.normal(E, std=1 / E if score == "softmax" else 0.1)
    options = {"score": score, "groups": groups, "keep_groups": keep_groups}
    check_route(logits, k, bias=bias, scale=2.5, **options)
    check_route(logits.to(BF16), k, bias=bias.to(BF16), renormalize=False, **options)
    check_route(logits, k, **options)


def test_dropped_groups_lose_even_to_negative_scores(device):
    data = Data(device, F32)
    check_route(data.normal(50, 64), 8, score="sigmoid", bias=data.normal(64, std=0.1) - 3, groups=8, keep_groups=1)


@pytest.mark.parametrize(
    "options", [{}, {"score": "sigmoid"}, {"score": "sigmoid", "groups": 8, "keep_groups": 3}], ids=str
)
def test_ties_go_to_the_lower_id(device, options):
    logits = Data(device).normal(40, 256).round().clamp(-1, 1)
    logits[0] = 0.5
    logits[1, 0::2], logits[1, 1::2] = -0.0, 0.0
    assert check_route(logits, 8, **options)[:2].tolist() == [list(range(8))] * 2


@pytest.mark.parametrize("score", SCORES)
def test_extreme_logits(device, score):
    """Scores that round alike still rank by their logits, and masked experts come last."""
    logits = Data(device, F32).normal(4, 100)
    logits[0] += 60
    logits[1] *= 1e4
    logits[2, 3:] = -math.inf
    logits[3] -= 30
    check_route(logits, 4, score=score)


@pytest.mark.memcheck
@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 8, "keep_groups": 4}], ids=str)
def test_a_nan_token_affects_only_itself(device, options):
    logits = Data(device).normal(9, 256)
    want_ids, want_weights = ew.route(logits, 8, **options)
    logits[4] = math.nan
    ids, weights = ew.route(logits, 8, **options)
    assert ids[4].tolist() == list(range(8))
    assert weights[4].isnan().all()
    ids[4], weights[4] = want_ids[4], want_weights[4]
    assert_same_bits(ids, want_ids)
    assert_same_bits(weights, want_weights)


@pytest.mark.parametrize("score", SCORES)
def test_nan_ranks_last(device, score):
    logits = torch.tensor([[math.nan, -math.inf, 1, -math.nan, 2]], device=device)
    assert ew.route(logits, 5, score=score)[0].tolist() == [[4, 2, 1, 0, 3]]


def test_strided_operands(device):
    data = Data(device, F32)
    check_route(embedded(data.normal(9, 40), margin=1), 3, bias=data.normal(80, std=0.02)[::2])
    check_route(data.normal(40, 9).T, 3)
