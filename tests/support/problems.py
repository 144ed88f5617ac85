"""Seeded inputs for the tests."""

import math

import pytest
import torch

import expertway as ew
from support import reference

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
HALVES = [pytest.param(BF16, id="bf16"), pytest.param(F16, id="f16")]
# Each device with each type of rows that it takes.
DEVICES_AND_DTYPES = [
    pytest.param(device, dtype, marks=getattr(pytest.mark, device), id=f"{device}-{name}")
    for device in ("cpu", "cuda")
    for name, dtype in (("bf16", BF16), ("f16", F16), ("f32", F32))
    if (device, dtype) != ("cuda", F32)
]
ACTIVATIONS = {
    "swiglu": "swiglu",
    "swiglu_limit": ew.Activation("swiglu", limit=1.5),
    "swiglu_post_clamp": ew.Activation("swiglu_post_clamp", limit=1.5),
    "swiglu_oai": "swiglu_oai",
    "swiglu_oai_custom": ew.Activation("swiglu_oai", limit=2.0, alpha=0.5),
    "geglu": "geglu",
    "geglu_tanh": ew.Activation("geglu_tanh", limit=3.0),
    "relu2": "relu2",
    "situ": "situ",
    "situ_custom": ew.Activation("situ", limit=float("inf"), alpha=1.0),
    # Without a limit, the tests' largest values would overflow float16.
    "sreglu": ew.Activation("sreglu", limit=3.0),
    "silu": "silu",
    "gelu": "gelu",
}


def memcheck(*values):
    return pytest.param(*values, marks=pytest.mark.memcheck)


class Data:
    """A source of random tensors. Small ones hold the same values on every device."""

    def __init__(self, device, dtype=BF16, seed=0):
        self.device, self.dtype, self.seed = device, dtype, seed
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape, std=1.0, dtype=None):
        dtype = dtype or self.dtype
        if math.prod(shape) <= 2**21:
            return (torch.randn(shape, generator=self.generator) * std).to(dtype).to(self.device)
        self.seed += 1
        generator = torch.Generator(self.device).manual_seed(self.seed)
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(std=std, generator=generator)

    def weights(self, *shape, transposed=False, gain=1.0):
        """[..., outputs, inputs], scaled so that outputs are `gain` times as large as inputs."""
        *groups, outputs, inputs = shape
        if transposed:
            return self.normal(*groups, inputs, outputs, std=gain / inputs**0.5).transpose(-1, -2)
        return self.normal(*shape, std=gain / inputs**0.5)

    def ids(self, tokens, experts, top_k):
        return torch.rand(tokens, experts, generator=self.generator).topk(top_k).indices.to(self.device)

    def ids_with_counts(self, counts, top_k):
        """Shuffled slots that give expert `e` exactly `counts[e]` rows. Slots left over are -1."""
        ids = [e for e, count in enumerate(counts) for _ in range(count)] + [-1] * (-sum(counts) % top_k)
        ids = torch.tensor(ids, dtype=torch.int64)[torch.randperm(len(ids), generator=self.generator)]
        return ids.view(-1, top_k).to(self.device)

    def tokens(self, ids, hidden):
        """The arguments of `ew.experts` that change from call to call."""
        topk_weights = (0.25 + torch.rand(ids.shape, generator=self.generator)) / ids.shape[1] ** 0.5
        return {"x": self.normal(len(ids), hidden), "ids": ids, "topk_weights": topk_weights.to(self.device)}

    def layer(self, T=37, H=136, I=72, E=6, k=2, *, counts=None, transposed=False, biases=False, gain=1.0, **options):
        """Keyword arguments for `ew.experts`. `counts` sets each expert's rows, and so replaces `T` and `E`."""
        E = E if counts is None else len(counts)
        ids = self.ids(T, E, k) if counts is None else self.ids_with_counts(counts, k)
        projected = I if options.get("activation") in reference.UNGATED else 2 * I
        layer = self.tokens(ids, H) | options
        layer["gate_up"] = self.weights(E, projected, H, transposed=transposed, gain=gain)
        layer["down"] = self.weights(E, H, I, transposed=transposed)
        if biases:
            layer |= {"gate_up_bias": self.normal(E, projected), "down_bias": self.normal(E, H)}
        return layer


def check_layer(layer):
    got = ew.experts(**layer)
    assert (got.dtype, got.device) == (layer["x"].dtype, layer["x"].device)
    reference.assert_matches(got, reference.experts(**layer))
    return got


def differentiate(operation, arguments, grad, names=None):
    """The result of `operation`, and the gradients of `names`, by default all of its floating arguments."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in names or reference.floats(arguments)}
    y = operation(**arguments | leaves)
    return y.detach(), dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad), strict=True))


def check_gradients(arguments, operation="experts", grad=None):
    """Holds every gradient to float64, and the result to the bits of inference."""
    inferred = getattr(ew, operation)(**arguments)
    if grad is None:
        grad = Data(inferred.device, inferred.dtype, seed=1).normal(*inferred.shape)
    y, got = differentiate(getattr(ew, operation), arguments, grad)
    reference.assert_same_bits(y, inferred)
    want = reference.gradients(getattr(reference, operation), arguments, grad)
    reference.assert_gradients_match(got, want, reference.TOLERANCE[y.dtype])
    return got


def assert_same_step(got, want):
    """Two results of `differentiate` have the same bits."""
    assert got[1].keys() == want[1].keys()
    reference.assert_same_bits(got[0], want[0])
    for name, gradient in got[1].items():
        reference.assert_same_bits(gradient, want[1][name])


def embedded(tensor, margin=8):
    """An equal tensor that is a slice of a larger one, with NaN on every side of it in every dimension."""
    if tensor.dim() > 1 and tensor.stride(-1) != 1:
        return embedded(tensor.transpose(-1, -2), margin).transpose(-1, -2)
    margins = [1] * (tensor.dim() - 1) + [margin]
    whole = tensor.new_full([size + 2 * m for size, m in zip(tensor.shape, margins, strict=True)], math.nan)
    return whole[tuple(slice(m, -m) for m in margins)].copy_(tensor)


def assert_margins_untouched(inner):
    """Nothing was written around a result that lies in an `embedded` tensor."""
    assert int(inner._base.isnan().sum()) == inner._base.numel() - inner.numel()


def draw(device, *shape, dtype=BF16):
    """Rows and columns differ widely in magnitude, so that a scale from the wrong place shows."""
    generator = torch.Generator().manual_seed(sum(shape))
    sizes = (shape, (*shape[:-1], 1), (*shape[:-2], 1, shape[-1]))
    x, of_row, of_column = (torch.randn(size, generator=generator) for size in sizes)
    return (x * (of_row + of_column).exp()).to(device, dtype)
