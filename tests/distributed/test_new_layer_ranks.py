"""A new `ew.MoE` on several ranks starts, trains and balances as it does on one."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import expertway as ew
from support.ranks import label
from support.two_layers import assert_close, whole

# Three ranks hold 2, 2 and 0 experts, and have 9, 0 and 5 tokens.
H, I, E, K, TOKENS = 48, 24, 4, 2, [9, 0, 5]


def new(device, seed=0, ep=None):
    torch.manual_seed(seed)
    options = {"score": "sigmoid", "shared_intermediate": I, "bias_update_rate": 0.05, "init_std": 0.2}
    return ew.MoE(H, I, E, K, **options, device=device, ep=ep)


def assert_same_state(layer, want):
    for key, entry in layer.state_dict().items():
        assert torch.equal(whole(entry), want.state_dict()[key]), key


def sharded(rank, seed, ep, **options):
    with torch.device("meta"):
        layer = new(None, seed, ep)
    ew.fully_shard(layer, mesh=init_device_mesh(rank.device, (rank.count,)), **options)
    layer.to_empty(device=rank.device).reset_parameters()
    return layer


def starts_as_on_the_first_rank(rank, ep, folder):
    """Each rank has another seed."""
    want = new(rank.device)
    assert_same_state(new(None, rank.number, ep), want)
    assert_same_state(sharded(rank, rank.number, ep), want)
    assert_same_state(sharded(rank, rank.number, None), want)
    by_rows = sharded(rank, rank.number, None, shard_placement_fn=lambda each: Shard(each.dim() - 2))
    assert_same_state(by_rows, want)


class Model(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.options = layer, options

    def losses(self, x, mask):
        # A GPU has no float32 GEMM.
        with torch.autocast("cuda", torch.float16, enabled=x.is_cuda):
            y, routing = self.layer(x, mask=mask, return_routing=True)
        auxiliary = [loss(routing, **self.options) for loss in (self.layer.balancing_loss, self.layer.z_loss)]
        return y.float().square().sum() / 100, torch.stack(auxiliary)

    def forward(self, x, mask):
        return checkpoint(self.losses, x, mask, use_reentrant=False)


def trains_as_one_rank(rank, ep, folder):
    """Two steps of two microbatches, with padding and activation checkpointing."""
    device, world = rank.device, {"process_group": dist.group.WORLD}
    own_group = [dist.new_group([each]) for each in range(rank.count)][rank.number]
    for layer, wrap, options in (
        (new(device, ep=ep), DistributedDataParallel, {}),
        (new(device), DistributedDataParallel, world),
        (sharded(rank, 0, ep), lambda model: model, world),
        (sharded(rank, 0, None), lambda model: model, world),
    ):
        model, alone = wrap(Model(layer, **options)), Model(new(device), local=True)
        for step in range(2):
            for microbatch in range(2):
                x = torch.randn(sum(TOKENS), H, generator=torch.Generator().manual_seed(2 * step + microbatch))
                batch = x.to(device), (x[:, 0] > -0.5).to(device)
                main, got = model(*(each.split(TOKENS)[rank.number] for each in batch))
                (main * rank.count + got.sum()).backward()
                main, want = alone(*batch)
                (main + want.sum()).backward()
                dist.all_reduce(got := got.detach() / rank.count)
                assert_close(got, want.detach(), device)
            for got, want in zip(layer.parameters(), alone.parameters(), strict=True):
                assert_close(whole(got.grad), want.grad, device)
            assert torch.equal(layer.update_bias(**options), alone.layer.update_bias(process_group=own_group))
            assert torch.equal(layer.correction_bias, alone.layer.correction_bias) and layer.correction_bias.any()


def a_checkpoint_loads_without_the_group(rank, ep, folder):
    layer, other = sharded(rank, 0, ep), new(rank.device, seed=1)
    layer.correction_bias += 0.125
    dcp.save(layer.state_dict(), checkpoint_id=folder)
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert_same_state(layer, other)


def the_ranks_flops_add_up(rank, ep, folder):
    layer, x = new(None, ep=ep).half(), torch.ones(TOKENS[rank.number], H, dtype=torch.float16, device=rank.device)
    with FlopCounterMode(display=False) as inference, torch.no_grad():
        layer(x)
    with FlopCounterMode(display=False) as training:
        layer(x.requires_grad_()).sum().backward()
    per_token = 2 * H * (E + 3 * (K + 1) * I)
    dist.all_reduce(total := torch.tensor(training.get_total_flops()))
    assert inference.get_total_flops() == len(x) * per_token and total == 3 * sum(TOKENS) * per_token


def doubtful_groups_are_refused(rank, ep, folder):
    own_group = [dist.new_group([each]) for each in range(rank.count)][rank.number]
    with pytest.raises(ValueError, match="`process_group` is None, but must say which of the 3 ranks"):
        new(rank.device).update_bias()
    with pytest.raises(ValueError, match=r"`process_group` has ranks \[\d\], but must include .* \[0, 1, 2\]"):
        new(None, ep=ep).update_bias(process_group=own_group)
    with pytest.raises(ValueError, match="`ep` was made for 4 experts, but `num_experts` is 8"):
        ew.MoE(H, I, 8, K, ep=ep)


def different_layers_are_noticed(rank, ep, folder):
    layers = [new(None, ep=ep).half() for _ in range(2)]
    with pytest.raises(ew.Error, match=r"50000[01]"), torch.no_grad():
        layers[rank.number % 2](torch.ones(3, H, dtype=torch.float16, device=rank.device))
        ep.check()


def in_a_group(rank, check, folder):
    with rank.group(E, max(TOKENS), H, K) as ep:
        check(rank, ep, folder)


@pytest.mark.parametrize(
    "check",
    [
        starts_as_on_the_first_rank,
        trains_as_one_rank,
        a_checkpoint_loads_without_the_group,
        the_ranks_flops_add_up,
        doubtful_groups_are_refused,
        different_layers_are_noticed,
    ],
    ids=label,
)
def test_on_three_ranks(pool, device, check, tmp_path):
    """PyTorch's own collectives on a GPU need NCCL, and that needs each rank to pass for a machine."""
    ranks, backend = ([0, 1, 2], "cpu:gloo,cuda:nccl") if device == "cuda" else (3, "gloo")
    pool(ranks, device, in_a_group, check, tmp_path, backend=backend)
