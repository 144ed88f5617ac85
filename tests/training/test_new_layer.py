"""`ew.MoE` as a new layer: its arguments, initial values, results, padding and saved forms."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import expertway as ew
from support import checkpoints, reference
from support.problems import F16, Data
from support.reference import assert_gradients_match, assert_matches, assert_same_bits

H, I, E, K = 64, 32, 8, 2
DEEPSEEK = {"score": "sigmoid", "groups": 4, "keep_groups": 2, "scale": 2.5}


def new(device, seed=0, **options):
    torch.manual_seed(seed)
    return ew.MoE(H, I, E, K, **{"device": device, "dtype": F16, "init_std": 0.2} | options)


def assert_same_state(got, want):
    assert list(got.state_dict()) == list(want.state_dict())
    for key, entry in want.state_dict().items():
        # A restored recipe's history moves to the layer's device in the next call.
        assert_same_bits(got.state_dict()[key].cpu(), entry.cpu())


@pytest.mark.parametrize(
    ("routing", "activation"),
    [({}, "swiglu"), (DEEPSEEK, ew.Activation("swiglu", limit=1.0)), ({"renormalize": False}, "relu2")],
)
def test_its_result_and_gradients_match_float64(device, routing, activation):
    layer = new(device, activation=activation, shared_intermediate=48, bias_update_rate=0.0, **routing)
    data = Data(device, F16)
    layer.correction_bias.copy_(torch.linspace(0, 0.2, E))
    x, grad = data.normal(40, H), data.normal(40, H)
    y, (logits, _) = layer(x, return_routing=True)
    y.backward(grad)
    ids = ew.route(logits, K, bias=layer.correction_bias, **routing)[0].cpu()

    def whole(router, gate_up, down, shared_gate_up, shared_down):
        rows = x.cpu().double()
        weights = reference.SCORES[routing.get("score", "softmax")](rows @ router.T).gather(1, ids)
        weights = weights / weights.sum(dim=1, keepdim=True) if routing.get("renormalize", True) else weights
        shared = reference.activate(rows @ shared_gate_up[0].T, activation) @ shared_down[0].T
        return reference.experts(rows, ids, weights * routing.get("scale", 1), gate_up, down, activation) + shared

    weights = {name: each.detach().cpu().double() for name, each in layer.named_parameters()}
    assert logits.dtype == torch.float32
    assert_matches(y, whole(**weights))
    # A clamp's gradient jumps where a rounding crosses the limit.
    names = [name for name in weights if isinstance(activation, str) or "gate_up" not in name]
    got = {name: getattr(layer, name).grad for name in names}
    assert_gradients_match(got, reference.gradients(whole, weights, grad), reference.TOLERANCE[F16])


@pytest.mark.parametrize("init_std", [None, 0.02])
def test_initial_values_have_their_spread_and_no_two_matrices_are_alike(device, init_std):
    torch.manual_seed(0)
    options = {"shared_intermediate": 128, "bias_update_rate": 0.001, "init_std": init_std, "device": device}
    layers = nn.ModuleList(ew.MoE(512, 128, 8, 2, **options) for _ in range(2))
    starts = []
    for parameter in layers.parameters():
        assert parameter.requires_grad and parameter.dtype == torch.float32 and parameter.device.type == device
        want = init_std or nn.Linear(parameter.shape[-1], 256).weight.std().item()
        for matrix in parameter.detach().view(-1, *parameter.shape[-2:]):
            assert abs(matrix.std() / want - 1) < 0.05 and abs(matrix.mean() / want) < 0.06
            starts.append(matrix.flatten()[:4096])
    assert torch.stack(starts).corrcoef().fill_diagonal_(0).abs().max() < 0.1
    assert not layers[0].correction_bias.any()


def test_a_seed_gives_the_same_layer_through_the_meta_device(device):
    options = {"shared_intermediate": 16, "bias_update_rate": 0.5}
    with torch.device("meta"):
        layer = new(None, **options)
        assert layer(torch.empty(3, H, dtype=F16)).is_meta
    assert all(entry.is_meta for entry in layer.state_dict().values())
    assigned = copy.deepcopy(layer)
    for entry in layer.to_empty(device=device).state_dict().values():
        entry.fill_(torch.nan)
    layer.reset_parameters()
    assigned.load_state_dict(new(device, **options).state_dict(), assign=True)
    for each in (layer, assigned):
        assert_same_state(each, new(device, **options))
        counts = each(Data(device, F16).normal(9, H), return_routing=True)[1].counts
        assert torch.equal(each.update_bias(), counts)
    assert not torch.equal(layer.down, new(device, seed=1, **options).down)


def test_it_can_be_made_of_fake_tensors(device):
    with FakeTensorMode():
        assert new(device, bias_update_rate=0.5)(torch.empty(3, H, dtype=F16, device=device)).shape == (3, H)


def test_it_saves_and_loads_with_a_recipe(device):
    options = {"shared_intermediate": 16, "bias_update_rate": 0.5, **DEEPSEEK}
    layer, other, x = new(device, **options), new(device, seed=1, **options), Data(device, F16).normal(9, H)
    plain = layer(x)
    layer.recipe, other.recipe = ew.Recipe("delayed"), ew.Recipe("delayed")
    assert 0 < (layer(x) - plain).float().norm() < 0.15 * plain.float().norm()
    layer.update_bias()
    other.load_state_dict(layer.state_dict())
    for each in (other, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert_same_state(each, layer)
        y, routing = each(x, return_routing=True)
        assert_same_bits(y, copy.deepcopy(layer)(x))
        assert each.bias_update_rate == 0.5 and torch.equal(each.update_bias(), routing.counts)


def test_it_takes_the_state_of_a_loaded_layer(tmp_path, device):
    loaded = ew.MoE.from_pretrained(checkpoints.write(tmp_path), layer=1, device=device)
    (experts, hidden, inner), shared = loaded.down.shape, loaded.shared_down.shape[2]
    options = {"shared_intermediate": shared, "bias_update_rate": 0.0, "dtype": torch.bfloat16, "device": device}
    routing = {"score": "sigmoid", "groups": 2, "scale": checkpoints.CONFIG["routed_scaling_factor"]}
    layer, x = ew.MoE(hidden, inner, experts, 2, **options, **routing), Data(device).normal(9, hidden)
    layer.load_state_dict(loaded.state_dict())
    assert_same_bits(layer(x), loaded(x))

    for each in (layer, loaded):
        torch.manual_seed(0)
        each.reset_parameters()
    assert_same_state(loaded, layer)
    with pytest.raises(TypeError, match=r"quantised weights .* cannot be reset"):
        ew.MoE.from_pretrained(tmp_path, layer=1, quantize="int8").reset_parameters()


def test_padding_changes_no_result_loss_or_gradient_even_if_it_is_nan(device):
    layer, x = new(device, shared_intermediate=16, bias_update_rate=0.1), Data(device, F16).normal(3, 7, H)
    mask = (torch.arange(7) < torch.tensor([[7], [0], [4]])).to(device)

    def step(x, **mask):
        y, routing = layer(x.requires_grad_(), **mask, return_routing=True)
        losses = torch.stack([layer.balancing_loss(routing), layer.z_loss(routing)])
        return y, routing, losses, torch.autograd.grad(y.float().sum() + losses.sum(), [x, *layer.parameters()])

    y, routing, losses, (x_grad, *grads) = step(x.where(mask[..., None], torch.nan), mask=mask.long())
    load = layer.update_bias()
    layer.correction_bias.zero_()
    want_y, want_routing, want_losses, want_grads = step(x[mask])
    assert not y[~mask].any() and not x_grad[~mask].any() and routing.logits[~mask.flatten()].isneginf().all()
    assert routing.counts.tolist() == load.tolist() == want_routing.counts.tolist()
    torch.testing.assert_close(losses, want_losses)
    for got, want in zip([y[mask], x_grad[mask], *grads], [want_y, *want_grads], strict=True):
        assert_matches(got, want.detach().double())

    for rows, options in ((x[:0], {}), (x, {"mask": torch.zeros_like(mask)})):
        _, _, losses, grads = step(rows.detach(), **options)
        assert losses.tolist() == [0, 0] and not any(grad.any() for grad in grads)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden": 60}, ValueError, "`hidden` is 60, but must be a multiple of 8"),
        ({"intermediate": 0}, ValueError, "`intermediate` is 0, but must be above 0"),
        ({"shared_intermediate": True}, TypeError, "`shared_intermediate` is True, but must be an integer"),
        ({"num_experts": 2049}, ValueError, "`num_experts` is 2049, but must be at most 2048"),
        ({"top_k": 9}, ValueError, "`top_k` is 9, but must be 1 to 8"),
        ({"groups": 3}, ValueError, "`groups` is 3, but must divide"),
        ({"score": "tanh"}, ValueError, '`score` is "tanh", but must be'),
        ({"renormalize": None}, TypeError, "`renormalize` is None"),
        ({"scale": torch.tensor(2.0)}, TypeError, r"`scale` is tensor\(2\.\), but must be of type float"),
        ({"activation": "swish"}, ValueError, '`activation` is "swish", but must be one of'),
        ({"activation": nn.SiLU()}, TypeError, r"`activation` is SiLU\(\), but must be a string"),
        ({"bias_update_rate": -0.1}, ValueError, "`bias_update_rate` is -0.1, but must be finite and not negative"),
        ({"init_std": "0.02"}, TypeError, "`init_std` is '0.02', but must be a number"),
        ({"dtype": torch.float64}, TypeError, "`dtype` is torch.float64, but must be"),
        ({"ep": 2}, TypeError, "`ep` is of type int, but must be an ew.ExpertGroup"),
    ],
)
@pytest.mark.cpu
def test_bad_arguments_are_refused_even_on_the_meta_device(options, error, message):
    with torch.device("meta"), pytest.raises(error, match=message):
        ew.MoE(**{"hidden": H, "intermediate": I, "num_experts": E, "top_k": K} | options)


def test_a_bad_mask_is_refused(device):
    layer, x = new(device), Data(device, F16).normal(3, 7, H)
    with pytest.raises(TypeError, match=r"`mask` is torch\.float16, but must be torch\.bool or"):
        layer(x, mask=x[..., 0])
    with pytest.raises(ValueError, match=r"`mask` is \[7, 3\] on .*, but must be \[3, 7\]"):
        layer(x, mask=x[..., 0].T > 0)
