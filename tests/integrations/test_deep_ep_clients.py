"""Megatron-Core and torchtitan, as released, against a plain all-to-all."""

import pytest

from support.deep_ep_clients import NEWER_MEGATRON, fetch, megatron, megatron_v2, torchtitan
from support.ranks import label, on_ranks

LAUNCHES = [
    pytest.param("cpu", 2, marks=pytest.mark.cpu),
    pytest.param("cpu", 4, marks=[pytest.mark.cpu, pytest.mark.slow]),
    *(pytest.param("cuda", ranks, marks=pytest.mark.cuda) for ranks in (2, 4, 8)),
]


@pytest.mark.parametrize(("device", "ranks"), LAUNCHES)
def test_megatron_trains_as_with_an_all_to_all(device, ranks):
    on_ranks(ranks, device, megatron, fetch())


@pytest.mark.slow
@pytest.mark.parametrize("body", [megatron, megatron_v2], ids=label)
@pytest.mark.parametrize(("device", "ranks"), LAUNCHES[:4])
def test_so_does_the_newer_megatron_with_either_interface(device, ranks, body):
    on_ranks(ranks, device, body, f"{fetch()}/{NEWER_MEGATRON}")


@pytest.mark.parametrize(("device", "ranks"), LAUNCHES)
def test_torchtitan_trains_and_infers_as_with_an_all_to_all(device, ranks):
    on_ranks(ranks, device, torchtitan, fetch())
