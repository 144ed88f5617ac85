"""LoRA inside the layer, against float64 with merged weights."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from support import lora, quantized, reference
from support.formats import every_format, layer_in
from support.lora import FACTORS, factors
from support.problems import BF16, F32, HALVES, Data, assert_same_step, differentiate, embedded, memcheck
from support.reference import TOLERANCE, assert_gradients_match, assert_same_bits
from support.steps import allocations

# Few rows and many, which get different kernels, with an expert that has none.
FEW, MANY = [9, 0, 21, 14], [131, 0, 390, 47]


def problem(device, dtype=BF16, ranks=(5, 5), adapters=(), counts=FEW, **options):
    data = Data(device, dtype)
    layer = data.layer(counts=counts, **options)
    return layer | factors(data, layer, ranks, adapters), data.normal(*layer["x"].shape)


def check(arguments, grad, names=None, exact=None):
    inferred = lora.experts(**arguments)
    y, got = differentiate(lora.experts, arguments, grad, names)
    assert_same_bits(y, inferred)
    reference.assert_matches(y, lora.merged(**exact or arguments))
    assert_gradients_match(got, reference.gradients(lora.merged, exact or arguments, grad), TOLERANCE[y.dtype])
    assert all(got[name].dtype == arguments[name].dtype for name in got)
    return y, got


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("counts", [memcheck(FEW), memcheck(MANY)], ids=["few", "many"])
@pytest.mark.parametrize("ranks", [(1, 1), (16, 16), (40, 0), (0, 7), (33, 17)], ids=str)
def test_results_and_gradients(device, dtype, counts, ranks):
    arguments, grad = problem(device, dtype, ranks, counts=counts, H=328, I=136, biases=True)
    _, got = check(arguments | {"scale": (0.75, 1.5)}, grad)
    assert not any(got[name][1].any() for name in FACTORS if name in got)


@pytest.mark.parametrize("counts", [FEW, MANY], ids=["few", "many"])
@pytest.mark.parametrize(
    "options", [{"interleaved": True, "transposed": True}, {"activation": "relu2"}, {"activation": "geglu"}], ids=str
)
def test_activations_and_layouts(device, counts, options):
    check(*problem(device, counts=counts, **options))


def test_float32_rows():
    check(*problem("cpu", F32))


def test_many_experts(device):
    check(*problem(device, ranks=(8, 8), counts=[(7 * e) % 5 * 20 for e in range(75)], H=40, I=24))


def test_small_gpus(small_gpu):
    check(*problem(small_gpu, counts=MANY))


@every_format
@pytest.mark.parametrize("counts", [FEW, MANY], ids=["few", "many"])
def test_every_format(device, format, counts):
    data = Data(device)
    layer, values = layer_in(format, data, counts=counts, H=256, I=128, biases=True)
    casts = values.pop("casts")
    values |= {name: quantized.decoded(values[name]) for name in lora.WEIGHTS}
    terms, grad = factors(data, layer, (16, 3)), data.normal(*layer["x"].shape)
    if not (any(casts) and multiplies_fp8(layer["x"])):
        check(layer | terms, grad, ["x", "topk_weights", *FACTORS], values | terms)
        return
    y, got = differentiate(lora.experts, layer | terms, grad, ["x", *FACTORS])
    assert_each_gemm_matches(y, layer | terms, values, casts)
    assert_close_as_fp8(got, reference.gradients(lora.merged, values | terms, grad))


def assert_each_gemm_matches(y, layer, values, casts):
    """One at a time, since the last bit of a block's amax decides how the cast between them rounds the whole block.

    An identity for `down` shows the activations of a slot.
    """
    products = [layer[f"{name}_b"].double() @ layer[f"{name}_a"].double() for name in lora.WEIGHTS]
    (experts, H, I), slots = values["down"].shape, []
    eye = {"down": torch.eye(H, I).repeat(experts, 1, 1).to(y), "down_bias": None}
    first = {name: value for name, value in layer.items() if name not in ("down_a", "down_b")}
    for slot in range(layer["ids"].shape[1]):
        weights = torch.zeros_like(layer["topk_weights"])
        weights[:, slot] = 1
        probe = eye | {"topk_weights": weights}
        slots.append(lora.experts(**first | probe)[:, :I])
        want = quantized.experts(**values | probe, casts=(casts[0], False), terms=[products[0], 0 * products[1]])
        reference.assert_matches(slots[-1], want[:, :I])
    activated = torch.stack(slots, dim=1)
    reference.assert_matches(y, quantized.experts(**values, casts=casts, terms=products, activated=activated))


def assert_close_as_fp8(got, want):
    """Within the noise of casts that the reference does not make. Leaving out a term is off by over half."""
    for name, value in got.items():
        exact = want[name].cpu()
        assert (value.cpu().double() - exact).norm() < 0.1 * exact.norm(), name


@pytest.mark.parametrize("scaling", ["block", "current"])
def test_with_a_recipe(casting_device, scaling):
    arguments, grad = problem(casting_device, counts=MANY, H=272, I=144)
    y, got = differentiate(lora.experts, arguments | {"recipe": ew.Recipe(scaling, gradients="e4m3")}, grad)
    want = reference.gradients(lora.merged, arguments, grad) | {"y": lora.merged(**arguments)}
    assert_close_as_fp8(got | {"y": y}, want)


def test_factors_of_any_type_and_strides_give_the_same_bits(device):
    arguments, grad = problem(device, ranks=(16, 5))
    want = differentiate(lora.experts, arguments, grad)
    for order in itertools.permutations(range(3)):
        back = [order.index(dim) for dim in range(3)]
        moved = {name: arguments[name].permute(order).contiguous().permute(back) for name in FACTORS}
        assert_same_step(differentiate(lora.experts, arguments | moved, grad), want)
    assert_same_step(
        differentiate(lora.experts, arguments | {n: embedded(arguments[n], 3) for n in FACTORS}, grad), want
    )
    y, _ = check(arguments | {name: arguments[name].float() for name in FACTORS}, grad)
    assert_same_bits(y, want[0])


def test_each_gradient_alone_has_the_bits_of_all_together(device):
    arguments, grad = problem(device, biases=True)
    _, want = differentiate(lora.experts, arguments, grad)
    for name in want:
        assert_same_bits(differentiate(lora.experts, arguments, grad, [name])[1][name], want[name])


def test_a_second_factor_of_zeros_changes_nothing(device):
    arguments, _ = problem(device, counts=MANY)
    zeros = {name: torch.zeros_like(arguments[name]) for name in ("gate_up_b", "down_b")}
    plain = {name: value for name, value in arguments.items() if name not in FACTORS}
    assert torch.equal(lora.experts(**arguments | zeros), ew.experts(**plain))


@pytest.mark.parametrize("counts", [memcheck(FEW), MANY], ids=["few", "many"])
@pytest.mark.parametrize("ranks", [(3, 5), (16, 32)], ids=str)
def test_each_token_takes_its_own_adapter(device, counts, ranks):
    arguments, grad = problem(device, ranks=ranks, adapters=[4], counts=counts)
    ids = torch.tensor([0, 3, -1, 1, 3], device=device).repeat(len(grad))[: len(grad)]
    check(arguments | {"adapter_ids": ids, "scale": 2}, grad, ["x", "topk_weights"])
    _, got = differentiate(lora.experts, arguments | {"adapter_ids": ids}, grad, FACTORS)
    for adapter in range(4):
        own = {name: arguments[name][adapter] for name in FACTORS}
        _, want = differentiate(lora.experts, arguments | own, grad * (ids == adapter)[:, None], FACTORS)
        want = {name: gradient.double() for name, gradient in want.items()}
        assert_gradients_match({name: got[name][adapter] for name in FACTORS}, want, TOLERANCE[BF16])


def test_an_adapter_that_does_not_exist(device):
    arguments, grad = problem(device, adapters=[2])
    ids = torch.zeros(len(grad), dtype=torch.int32, device=device).index_fill(0, torch.tensor(3, device=device), 2)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"`adapter_ids` has 2 for token 3.* adapters, 2"):
            lora.experts(**arguments, adapter_ids=ids)
    else:
        assert lora.experts(**arguments, adapter_ids=ids).isnan().any(dim=1).nonzero().tolist() == [[3]]


def test_a_token_has_the_same_bits_in_any_batch(device):
    arguments, _ = problem(device, counts=MANY, batch_invariant=True)
    whole = lora.experts(**arguments)
    for tokens in (1, 20):
        few = {name: arguments[name][:tokens] for name in ("x", "ids", "topk_weights")}
        assert_same_bits(lora.experts(**arguments | few), whole[:tokens])


def test_serving_options_and_grouped_rows(device):
    arguments, _ = problem(device)
    mapped = {"ids": arguments["ids"] + 2, "expert_map": torch.tensor([-1, -1, 0, 1, 2, 3], device=device)}
    reference.assert_matches(lora.experts(**arguments | mapped, output_scale=0.5), lora.merged(**arguments) / 2)

    weights = {name: arguments[name] for name in (*lora.WEIGHTS, *FACTORS)}
    rows, counts = arguments["x"][:12], torch.tensor([5, 0, 3, 4], device=device)
    slots = {"ids": torch.repeat_interleave(counts)[:, None], "topk_weights": torch.ones(12, 1, device=device)}
    got = lora.experts(operation=ew.grouped_experts, rows=rows, counts=counts, **weights)
    reference.assert_matches(got, lora.merged(x=rows, **slots, **weights))


@pytest.mark.parametrize("ids", [torch.zeros(0, 2), torch.full((5, 2), -1)], ids=["no tokens", "no slots"])
def test_no_rows(device, ids):
    arguments, _ = problem(device)
    arguments |= Data(device).tokens(ids.long().to(device), 136)
    y, got = differentiate(lora.experts, arguments, torch.ones_like(arguments["x"]))
    assert not y.any() and not any(gradient.any() for gradient in got.values())


@pytest.mark.parametrize("format", ["plain", "int4"])
def test_nothing_of_a_weights_size_is_made(device, format):
    arguments, grad = problem(device, ranks=(4, 4), H=512, I=256)
    least = arguments["down"].numel()
    if format != "plain":
        arguments |= {name: ew.quantize(arguments[name], format) for name in lora.WEIGHTS}
    with allocations() as made:
        differentiate(lora.experts, arguments, grad, ["x", *FACTORS])
    assert 0 < max(each.numel() for each in made) <= least / 2


def test_it_compiles_whole(device, fresh_compiler):
    arguments, grad = problem(device)
    compiled = torch.compile(lora.experts, fullgraph=True, backend="aot_eager")
    assert_same_step(differentiate(compiled, arguments, grad), differentiate(lora.experts, arguments, grad))


@pytest.mark.parametrize("trained", [(), ("x",), ("down_b",), ("gate_up_a",), ("x", *FACTORS)], ids=str)
def test_flops(device, trained):
    def unmerged(x, ids, topk_weights, **w):
        def project(rows, name):
            return F.linear(rows, w[name][0]) + F.linear(F.linear(rows, w[f"{name}_a"][0]), w[f"{name}_b"][0])

        return project(reference.activate(project(x, "gate_up"), "swiglu"), "down")

    def count(operation):
        with FlopCounterMode(display=False) as counter:
            y = operation(**{name: value.requires_grad_(name in trained) for name, value in arguments.items()})
            if trained:
                y.sum().backward()
        return counter.get_total_flops()

    arguments, _ = problem(device, counts=[6], k=1)
    assert count(lora.experts) == count(unmerged)


def bad_arguments(a, b):
    ids = torch.zeros(22, dtype=torch.int64)
    yield {"gate_up": a}, TypeError, "`lora.gate_up` is of type Tensor, but must be a pair"
    yield {"gate_up": (a, None)}, TypeError, r"`lora.gate_up\[1\]` is of type NoneType"
    yield {"gate_up": (a[0], b[0])}, ValueError, r"`lora.gate_up\[0\]` has shape \[5, 136\], but must be \[experts"
    yield {"down": (a, b)}, ValueError, r"`lora.down\[0\]` has shape \[4, 5, 136\], but must be \[4, 5, 72\]"
    yield {"gate_up": (a, b[..., :4])}, ValueError, r"`lora.gate_up\[1\]` .* must be \[4, 144, 5\]"
    yield {"gate_up": (a[:, :0], b[..., :0])}, ValueError, "has rank 0, but must have 1 to"
    yield {"gate_up": (a.double(), b)}, TypeError, "`lora.gate_up` is torch.float64"
    yield {"gate_up": (a, b), "scale": torch.tensor(1.0)}, TypeError, "`lora.scale` is tensor"
    yield {"gate_up": (a, b), "scale": float("nan")}, ValueError, "`lora.scale` is NaN"
    yield {"gate_up": (a, b), "adapter_ids": ids}, ValueError, r"must be \[adapters, experts"
    yield {"gate_up": (a[None], b[None]), "adapter_ids": ids[1:]}, ValueError, r"`adapter_ids` has shape \[21\]"
    yield {"gate_up": (a[None], torch.stack([b, b])), "adapter_ids": ids}, ValueError, r"have \[1, 2\] adapters"


def test_bad_arguments():
    arguments, _ = problem("cpu", ranks=(5, 0))
    pair = arguments.pop("gate_up_a"), arguments.pop("gate_up_b")
    for options, error, message in bad_arguments(*pair):
        with pytest.raises(error, match=message):
            ew.experts(**arguments, lora=ew.LoRA(**options))
    with pytest.raises(TypeError, match=r"`lora` is of type tuple, but must be an ew\.LoRA"):
        ew.experts(**arguments, lora=pair)
    with pytest.raises(TypeError, match="`lora` and `out` are both given"):
        ew.experts(**arguments, lora=ew.LoRA(gate_up=pair), out=torch.empty_like(arguments["x"]))
