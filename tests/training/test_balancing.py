"""The auxiliary losses and the bias updates of `ew.MoE`, on one rank."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import expertway as ew
from support import checkpoints, reference
from support.problems import BF16, Data
from support.reference import assert_same_bits

H, I, E, K = 32, 16, 8, 2


def new(device, **options):
    torch.manual_seed(0)
    return ew.MoE(H, I, E, K, dtype=BF16, init_std=0.3, **options).to(device)


@pytest.mark.parametrize("score", reference.SCORES)
@pytest.mark.parametrize("shift", [0, -20, -200])
def test_the_losses_and_their_gradients_match_float64(device, score, shift):
    """At -200, every sigmoid and softplus is 0 in float32."""
    layer = new(device, score=score)
    logits, counts = layer(Data(device).normal(50, H), return_routing=True)[1]
    logits = (logits.detach() + shift).requires_grad_()
    exact = logits.detach().double().requires_grad_()
    scores = reference.SCORES[score](exact)
    balancing = E * (counts.double() / (50 * K) * (scores / scores.sum(dim=1, keepdim=True)).mean(dim=0)).sum()
    for loss, want in ((layer.balancing_loss, balancing), (layer.z_loss, exact.exp().sum(dim=1).log().square().mean())):
        with torch.autocast(device, BF16):
            got = loss((logits, counts))
        assert got.dtype == torch.float32 and abs(got.item() / want.item() - 1) < 1e-5
        (grad,), (want_grad,) = torch.autograd.grad(got, logits), torch.autograd.grad(want, exact)
        reference.assert_matches(grad, want_grad)


def test_the_losses_are_those_of_transformers(device):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    switch = pytest.importorskip("transformers.models.switch_transformers.modeling_switch_transformers")
    layer, x = new(device), Data(device).normal(3, 7, H)
    mask = (torch.arange(7) < torch.tensor([[7], [2], [4]])).long().to(device)
    routing = layer(x, return_routing=True)[1]
    torch.testing.assert_close(layer.z_loss(routing), switch.router_z_loss_func(routing.logits.view(3, 7, E)))
    for given in (None, mask):
        got = layer.balancing_loss(layer(x, mask=given, return_routing=True)[1])
        torch.testing.assert_close(K * got, mixtral.load_balancing_loss_func((routing.logits,), E, K, given))


def test_the_bias_moves_once_by_the_load_of_all_training_calls(device):
    layer, data = new(device, bias_update_rate=0.25), Data(device)
    layer(data.normal(5, H))
    layer.reset_parameters()
    batches = [data.normal(count, H).requires_grad_() for count in (30, 3, 0, 11)]
    load = sum(layer.eval()(x, return_routing=True)[1].counts for x in batches)
    calls = [partial(checkpoint, layer, use_reentrant=each) for each in (True, False)]
    layer.train()
    for call, x in zip([*calls, layer, layer], batches, strict=True):
        call(x).sum().backward()
        layer.bfloat16()
    assert not layer.correction_bias.any() and layer.update_bias().tolist() == load.tolist()
    want = 0.25 * (load.double().mean() - load).sign()
    assert layer.correction_bias.tolist() == want.tolist() and want.min() < 0 < want.max()
    assert not layer.update_bias().any() and layer.correction_bias.tolist() == want.tolist()


@pytest.mark.parametrize("by", ["loss", "bias"])
def test_a_skewed_router_becomes_balanced(device, by):
    layer, x = new(device, score="sigmoid", bias_update_rate=0.01), Data(device).normal(256, H) + 1
    optimizer, busiest = torch.optim.Adam([layer.router], lr=0.004), []
    for _ in range(80):
        routing = layer(x, return_routing=True)[1]
        busiest.append(routing.counts.max().item() / (len(x) * K / E))
        if by == "bias":
            layer.update_bias()
        else:
            optimizer.zero_grad()
            layer.balancing_loss(routing).backward()
            optimizer.step()
    assert busiest[0] > 2 and busiest[-1] < 1.4


@pytest.mark.parametrize("checkpointing", ["none", "inside", "outside"])
def test_a_step_compiles_to_one_graph_and_counts_once(device, checkpointing, fresh_compiler):
    layer = new(device, score="sigmoid", shared_intermediate=16, bias_update_rate=0.1)
    eager, compile = copy.deepcopy(layer), partial(torch.compile, fullgraph=True, backend="aot_eager")

    def loss(layer, x, mask):
        y, routing = layer(x, mask=mask, return_routing=True)
        return y.float().square().mean() + layer.balancing_loss(routing) + layer.z_loss(routing)

    step = {
        "none": compile(loss),
        "inside": compile(lambda *arguments: checkpoint(loss, *arguments, use_reentrant=False)),
        "outside": partial(checkpoint, compile(loss), use_reentrant=False),
    }[checkpointing]
    for seed in range(2):
        x = Data(device, seed=seed).normal(20, H)
        got = torch.autograd.grad(step(layer, x, x[:, 0] > 0), list(layer.parameters()))
        want = torch.autograd.grad(loss(eager, x, x[:, 0] > 0), list(eager.parameters()))
        torch.testing.assert_close(got, want)
        assert layer.update_bias().tolist() == eager.update_bias().tolist()


def test_a_loaded_layer_updates_its_bias_once_it_has_a_rate(tmp_path, device):
    layer = ew.MoE.from_pretrained(checkpoints.write(tmp_path), layer=1, quantize="int8", device=device)
    x, before = Data(device).normal(21, layer.router.shape[1]), layer.correction_bias.clone()
    counts = layer(x, return_routing=True)[1].counts
    with pytest.raises(ValueError, match="`bias_update_rate` is None, so no load was counted"):
        layer.update_bias()
    layer.bias_update_rate = 0.5
    layer(x)
    assert torch.equal(layer.update_bias(), counts)
    assert_same_bits(layer.correction_bias, before + 0.5 * (counts.float().mean() - counts).sign())


def test_a_loss_that_reentrant_checkpointing_has_cut_off_is_refused(device):
    layer, x = new(device), Data(device).normal(9, H).requires_grad_()
    _, routing = checkpoint(partial(layer, return_routing=True), x, use_reentrant=True)
    for loss in (layer.balancing_loss, layer.z_loss):
        with pytest.raises(ValueError, match=r"`routing` has no gradient, .* use_reentrant=False"):
            loss(routing)
        with torch.no_grad():
            assert loss(routing) > 0


def test_bad_arguments_are_refused(device):
    layer = new(device)
    result = layer(Data(device).normal(9, H), return_routing=True)
    logits, counts = routing = result[1]
    with pytest.raises(TypeError, match="`routing` is of type tuple, but must be what the layer returns beside"):
        layer.balancing_loss(result)
    with pytest.raises(ValueError, match=r"logits of shape \[9, 4\] .* this layer's are \[tokens, 8\]"):
        layer.z_loss((logits[:, :4], counts))
    with pytest.raises(TypeError, match="`process_group` is 'world', but must be a process group"):
        layer.z_loss(routing, process_group="world")
    with pytest.raises(ValueError, match="`local` is True, but `process_group` is given too"):
        layer.balancing_loss(routing, process_group="world", local=True)
    with pytest.raises(ValueError, match=r"`bias_update_rate` is 0\.1, but no `correction_bias` chooses"):
        layer.bias_update_rate = 0.1
    layer = new(device, bias_update_rate=0.1)
    layer.load_state_dict({key: each.bfloat16() for key, each in layer.state_dict().items()}, assign=True)
    with pytest.raises(TypeError, match=r"`correction_bias` is torch\.bfloat16, which would round"):
        layer.update_bias()
