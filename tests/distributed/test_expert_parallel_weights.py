"""Expert-parallel weights say which experts they are, in states and as arguments."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import expertway as ew
from support import reference, two_layers
from support.problems import BF16, Data
from support.ranks import on_ranks
from support.reference import assert_matches, assert_same_bits
from support.two_layers import TOKENS, H, I, K

FORMATS = (None, "fp8", "int4", "mxfp4")


def emptied(layer):
    for key, entry in layer.state_dict().items():
        if not key.endswith("header"):
            entry.copy_(torch.zeros_like(entry))
    return layer


def states(rank, folder, experts, quantize):
    # A rank with fewer experts may compile a GEMM of its own while the others wait.
    ep = rank.group(experts, TOKENS, H, K, timeout=60)
    options = {"layer": 0, "quantize": quantize, "device": rank.device, "dtype": BF16}
    layer, alone = ew.MoE.from_pretrained(folder, ep=ep, **options), ew.MoE.from_pretrained(folder, **options)
    x = Data(rank.device, seed=rank.number).normal(5, H)
    want, whole, path = layer(x), alone.state_dict(), folder / str(quantize)

    def assert_loads(load):
        assert not emptied(layer)(x).any()
        load()
        assert_same_bits(layer(x), want)

    dcp.save(layer.state_dict(), checkpoint_id=path)
    torch.save(layer.state_dict(), path / f"{rank.number}.pt")
    dist.barrier()
    assert_loads(lambda: dcp.load(layer.state_dict(), checkpoint_id=path))
    assert_loads(lambda: layer.load_state_dict(torch.load(path / f"{rank.number}.pt")))
    assert_loads(lambda: layer.load_state_dict(torch.load(path / f"{rank.number}.pt", rank.device), assign=True))
    copied = copy.deepcopy(layer.state_dict())
    assert_loads(lambda: layer.load_state_dict(copied))
    with torch.inference_mode():
        assert_loads(lambda: [entry.copy_(copied[key]) for key, entry in layer.state_dict().items()])
    assert_loads(lambda: layer.load_state_dict(whole))
    with pytest.raises(ValueError, match=rf"is shard {(rank.number + 1) % 3} of 3 .* needs shard {rank.number} of 3"):
        layer.load_state_dict(torch.load(path / f"{(rank.number + 1) % 3}.pt"))
    assert_same_bits(layer(x), want)
    other = emptied(ew.MoE.from_pretrained(folder, **options))
    dcp.load(other.state_dict(), checkpoint_id=path)
    assert_same_bits(other(x), alone(x))

    def plain(first, end):
        routed = [key for key in whole if key.startswith(("gate_up", "down")) and not key.endswith("header")]
        return whole | {key: whole[key][first:end] for key in routed}

    assert_loads(lambda: layer.load_state_dict(plain(ep.local_experts.start, ep.local_experts.stop)))
    with pytest.raises(ValueError, match=r"the ranks' states hold \[\[2\], \[2\], \[2\]\]"):
        layer.load_state_dict(plain(0, 2))
    with pytest.raises(ValueError, match="ranks 0 and 1 were given the same"):
        layer.load_state_dict(plain(0, len(ep.local_experts)))
    assert_same_bits(layer(x), want)

    if rank.device == "cpu" and quantize != "fp8":
        # Gloo moves no FP8 tensors.
        full = get_model_state_dict(layer, options=StateDictOptions(full_state_dict=True))
        torch.testing.assert_close(full, dict(whole), rtol=0, atol=0)
        broadcast = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        assert_loads(lambda: set_model_state_dict(layer, dict(whole) if rank.number == 0 else {}, options=broadcast))
    # DDP sends rank 0's buffers to all, as it starts and before each call. Gloo cannot send the shared expert's FP8.
    layer._ddp_params_and_buffers_to_ignore = ["shared_gate_up", "shared_down"] if quantize == "fp8" else []
    assert_same_bits(DistributedDataParallel(layer.requires_grad_())(x).detach(), layer(x).detach())
    assert_same_bits(layer.requires_grad_(False)(x), want)
    ep.close()


@pytest.mark.parametrize("experts", [7, 4])
@pytest.mark.parametrize("quantize", FORMATS)
def test_a_state_holds_every_expert_and_a_shard_is_never_taken_for_another(pool, tmp_path, device, experts, quantize):
    pool(3, device, states, two_layers.write(tmp_path, experts), experts, quantize)


def optimiser_states(rank, folder):
    with rank.group(4, TOKENS, H, K) as ep:
        model = two_layers.model(folder, "cpu", ep=ep)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        two_layers.train(model, optimizer, [0], "cpu", rank.number, 2)
        torch.save(optimizer.state_dict(), folder / f"{rank.number}.pt")
        dist.barrier()
        optimizer.load_state_dict(torch.load(folder / f"{rank.number}.pt"))
        optimizer.step()
        assert optimizer.state[model[0].moe.down]["step"] == 2
        optimizer.load_state_dict(torch.load(folder / f"{1 - rank.number}.pt"))
        with pytest.raises(ValueError, match="comes from another rank's file"):
            optimizer.step()


@pytest.mark.cpu
def test_an_optimisers_state_from_another_rank_is_refused(tmp_path):
    on_ranks(2, "cpu", optimiser_states, two_layers.write(tmp_path, 4))


def writes(rank, folder):
    with rank.group(4, TOKENS, H, K) as ep, torch.no_grad():
        w = ew.MoE.from_pretrained(folder, layer=0, ep=ep).down
        cuts = [lambda: w[0], lambda: w.data[:1], lambda: w[[0]], lambda: w.mT[1, ...], lambda: list(w)]
        cuts += [lambda: w.chunk(2), lambda: w.narrow(-3, 0, 1), lambda: w.transpose(0, 2)[..., 0]]
        for cut in (*cuts, lambda: w.__setitem__(0, 1.0)):
            with pytest.raises(ValueError, match=r"cannot be indexed or split here; index `to_local\(\)`"):
                cut()
        want = w.to_local().clone()
        w[:, 0].zero_(), w[..., 1].mul_(2), want[:, 0].zero_(), want[..., 1].mul_(2)
        assert torch.equal(w.to_local(), want)
        for factor, new in enumerate((lambda: w.data * 2, lambda: ep.shard(3 * want), lambda: 4 * want), 2):
            w.data = new()
            assert torch.equal(w.to_local(), factor * want)
        with pytest.raises(ValueError, match=r"`data` has shape \[4, 32, 32\], but must .* this rank's 2 experts"):
            w.data = w.full_tensor()
        w.fill_(1 + rank.number)
        dist.all_reduce(w)
        assert (w.to_local() == 3).all()

    entry = ew.MoE.from_pretrained(folder, layer=0, quantize="int4").state_dict()["down.codes"]
    other = 1 - rank.number
    for collective in (lambda: dist.broadcast(entry, other), lambda: dist.recv(entry), lambda: dist.all_reduce(entry)):
        with pytest.raises(ValueError, match="would not reach the module"):
            collective()
    for move in (
        partial(dist.broadcast, src=0),
        partial(dist.recv, src=0) if rank.number else partial(dist.send, dst=1),
    ):
        moved = torch.zeros_like(entry) if rank.number else entry
        move(moved)
        assert torch.equal(moved, entry)
    with pytest.raises(ValueError, match="read-only"):
        entry.numpy()[0] = 0


@pytest.mark.cpu
def test_no_write_is_lost_in_silence(tmp_path):
    on_ranks(2, "cpu", writes, two_layers.write(tmp_path, 4))


def arguments(rank, experts):
    data, ep = Data(rank.device), rank.group(experts, TOKENS, H, K)
    layer, own = data.layer(T=TOKENS, H=H, I=I, E=experts, biases=True), ep.local_experts
    tokens = {name: layer.pop(name).chunk(3)[rank.number] for name in ("x", "ids", "topk_weights")}
    mesh = init_device_mesh(rank.device, (3,))

    def sharded(w, placement=Shard(0)):  # noqa: B008
        return distribute_tensor(w, mesh, [placement], src_data_rank=None)

    want = reference.experts(**tokens, **layer)
    for wrap in (sharded, lambda w: ep.shard(w[own.start : own.stop])):
        weights = {name: wrap(w) for name, w in layer.items()}
        assert_matches(ew.experts(**tokens, **weights, ep=ep), want)
        received = ep.dispatch(**tokens)
        rows = ew.experts(received.x, received.ids, received.topk_weights, **weights)
        assert_matches(ep.combine(rows, received.route), want)

        received = ep.dispatch(**tokens, by_expert=True)
        w, bias = (weights[name].requires_grad_() for name in ("gate_up", "gate_up_bias"))
        y = ew.grouped_linear(received.x, w, received.counts, bias=bias)
        y.sum().backward()
        assert y.shape == (len(received.x), 2 * I) and isinstance(w.grad, DTensor) and w.grad.placements == (Shard(0),)
        assert torch.equal(bias.grad.to_local(), received.counts[:, None].expand(-1, 2 * I).to(BF16))
        if own:
            local = w.detach().to_local(), received.counts
            assert_same_bits(y.detach(), ew.grouped_linear(received.x, *local, bias=bias.detach().to_local()))

    for placement in (Shard(1), Replicate()):
        with pytest.raises(ValueError, match=r"`w` is a DTensor with placements .* must be sharded by expert"):
            ew.grouped_linear(received.x, sharded(layer["gate_up"], placement), received.counts)
    with pytest.raises(ValueError, match=rf"`local` has shape \[5, 8\], but must hold this rank's {len(own)} experts"):
        ep.shard(torch.zeros(5, 8))
    with pytest.raises(ValueError, match=rf"`gate_up` is shard {rank.number} of 3 of 3 experts, but `ep` needs"):
        ew.experts(**tokens, **{name: sharded(w[:3]) for name, w in layer.items()}, ep=ep)


@pytest.mark.parametrize("experts", [7, 4])
def test_operations_take_dtensors_that_are_sharded_by_expert(pool, device, experts):
    pool(3, device, arguments, experts)
