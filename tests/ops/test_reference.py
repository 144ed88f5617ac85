"""The comparison is only worth something if the faults it is meant for fail it."""

import math

import pytest

from support import reference
from support.problems import HALVES, Data


@pytest.fixture(params=HALVES)
def layer(request):
    return Data("cpu", request.param).layer(T=64, H=2048, I=128, E=8, k=8)


def assert_caught(layer, faulty, message):
    want = reference.experts(**layer)
    reference.assert_matches(want.to(layer["x"].dtype), want)
    with pytest.raises(AssertionError, match=message):
        reference.assert_matches(faulty.to(layer["x"].dtype), want)


def test_one_dropped_slot_fails(layer):
    ids = layer["ids"].clone()
    ids[17, layer["topk_weights"][17].argmin()] = -1
    assert_caught(layer, reference.experts(**layer | {"ids": ids}), r"rows 17 \(1 in all\)")


@pytest.mark.parametrize("name", ["gate_up", "down"])
def test_one_dropped_k_tile_of_one_expert_fails(layer, name):
    weights = layer[name].clone()
    weights[3, :, 64:80] = 0
    assert_caught(layer, reference.experts(**layer | {name: weights}), "elements differ")


def test_one_nan_fails(layer):
    faulty = reference.experts(**layer)
    faulty[5, 9] = math.nan
    assert_caught(layer, faulty, r"columns 9 \(1 in all\)")
