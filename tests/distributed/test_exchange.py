"""Dispatch, combine and whole layers between processes. `crates/expertway/tests/exchange` has every mix of options."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import expertway as ew
from support import checkpoints, exchange
from support.ranks import Rank, check_echo, check_received, on_ranks


@pytest.mark.parametrize("ranks", [2, 3, 4, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (6, 8))])
def test_rows_are_exact_and_layers_match_float64(device, ranks):
    on_ranks(ranks, device, exchange.rows_and_layers)


def large_batches(rank):
    """Several blocks place a batch of more than 8192 slots, or of more than 1280 with the most experts."""
    shapes = [(64, 8, [1025, 1024, 5000]), (2048, 32, [700, 41, 40]), (31, 3, [24001, 0, 2731]), (5, 17, [483, 999, 1])]
    for experts, top_k, tokens in shapes:
        batches = rank.batches(tokens[: rank.count], experts, 16, top_k)
        own = rank.own(batches)
        for sms, most in [(None, max(tokens)), (3, max(tokens) // 2)]:
            group = rank.group(experts, most, 16, top_k, sizes="exact", sms=sms)
            received = group.dispatch(**own)
            check_received(received, group, batches)
            check_echo(group.combine(received.x, received.route), group, own, experts)
            check_received(group.dispatch(**own, by_expert=True, alignment=2), group, batches, alignment=2)


@pytest.mark.cuda
@pytest.mark.parametrize("nodes", [[0, 0, 0], [0, 0, 1]], ids=["one node", "two nodes"])
def test_large_batches_keep_their_order(nodes):
    on_ranks(nodes, "cuda", large_batches)


def large_graph(rank):
    """More rows arrive than any L2 holds."""
    sizes, experts, hidden, top_k = [5000, 4500], 6, 8192, 4
    group = rank.group(experts, sizes[0], hidden, top_k, sizes="worst", timeout=150)
    own, graph = rank.own(rank.batches(sizes, experts, hidden, top_k)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        received = group.dispatch(**own)
    for seed in (1, 2):
        batches = rank.batches(sizes, experts, hidden, top_k, seed=seed)
        for name, tensor in rank.own(batches).items():
            own[name].copy_(tensor)
        graph.replay()
        check_received(received, group, batches)


@pytest.mark.cuda
def test_a_large_batch_replays_with_new_routes():
    on_ranks(2, "cuda", large_graph)


@pytest.mark.memcheck
def test_one_rank_in_this_process(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        exchange.rows_and_layers(Rank(0, 1, device))
        if device == "cuda":
            large_batches(Rank(0, 1, device))
    finally:
        torch.distributed.destroy_process_group()


def wide_rows_back(rank):
    """They take several rounds, of which a small batch needs only the first."""
    group = rank.group(4, 24, 16, 2, sizes="worst")
    for tokens in (24, 1):
        own = rank.own(rank.batches([tokens] * rank.count, 4, 16, 2))
        received = group.dispatch(**own)
        y = group.combine(received.x.repeat(1, 20), received.route)
        check_echo(y, group, own | {"x": own["x"].repeat(1, 20)}, 4)


def test_rows_may_come_back_wider_than_the_window(device):
    on_ranks(2, device, wide_rows_back)


def test_own_experts_between_dispatch_and_combine(device):
    on_ranks(2, device, exchange.own_experts_between_dispatch_and_combine)


def test_200_exchanges_with_random_sizes_and_delays(device):
    on_ranks(4, device, exchange.random_exchanges)


def test_repeats_give_the_same_bits(device):
    on_ranks(2, device, exchange.repeats)


def test_exchanges_overlap_in_deterministic_mode(device):
    on_ranks(3, device, exchange.overlaps)


@pytest.mark.cuda
def test_calls_keep_their_order_across_streams():
    on_ranks(2, "cuda", exchange.two_streams)


@pytest.mark.cuda
def test_a_graph_keeps_its_route_and_survives_the_end_of_another_group():
    on_ranks(2, "cuda", exchange.forgotten)


@pytest.mark.slow
def test_inductor_keeps_independent_layers_in_order(device):
    """Left to itself it would run the smaller call last on each rank."""
    on_ranks(2, device, exchange.compiled_order)


@pytest.mark.cuda
def test_graphs_replay_beside_eager_calls():
    on_ranks(4, "cuda", exchange.graphs)


def test_a_pretrained_layer_loads_only_its_own_experts_and_compiles(device, tmp_path):
    on_ranks(3, device, exchange.pretrained, checkpoints.write(tmp_path))


@pytest.mark.huge
@pytest.mark.xdist_group("huge")
def test_offsets_beyond_2_to_the_31(device):
    on_ranks(2, device, exchange.beyond_2_to_the_31)


def defaults(rank):
    with ew.ExpertGroup(num_experts=256, max_tokens=128, hidden=7168, top_k=8) as group:
        assert group.device == torch.device("cuda:0")
        assert group.window_bytes <= 64 * 2**20
        batches = rank.batches([128], 256, 7168, 8)
        check_received(group.dispatch(**rank.own(batches)), group, batches)


@pytest.mark.cuda
def test_a_group_starts_from_nccl():
    on_ranks(1, "cuda", defaults, backend="nccl")


@pytest.mark.cpu
@pytest.mark.slow
def test_the_example_runs_under_torchrun(tmp_path):
    example = Path(__file__).parents[2] / "examples/expert_parallel.py"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        example,
    ]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(Path(ew.__file__).parents[1]),
    }
    done = subprocess.run(
        [*command, f"--model={checkpoints.write(tmp_path)}", "--layer=1"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert "rank 1 holds experts 2 to 3" in done.stdout
