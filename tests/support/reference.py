"""The operations in float64, written to be too simple to doubt, and the element-by-element comparison with them."""

import math

import torch
import torch.nn.functional as F

import expertway as ew

TOLERANCE = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2**-14}
UNGATED = {"relu2": lambda y: y.clamp(min=0) ** 2, "silu": F.silu, "gelu": F.gelu}
SCORES = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits, threshold=50).sqrt(),
}


def activate(y, activation, interleaved=False):
    if isinstance(activation, str):
        activation = ew.Activation(activation)
    kind, limit, alpha = activation.kind, activation.limit, activation.alpha
    if kind in UNGATED:
        return UNGATED[kind](y)
    if limit is None:
        limit = {"swiglu_oai": 7.0, "situ": 25.0}.get(kind, math.inf)
    gate, up = (y[:, 0::2], y[:, 1::2]) if interleaved else y.chunk(2, dim=1)
    if kind == "situ":
        b = 4.0 if alpha is None else alpha
        return (
            b
            * torch.tanh(gate / b)
            * torch.sigmoid(gate)
            * (up if limit == math.inf else limit * torch.tanh(up / limit))
        )
    g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
    if kind == "swiglu_oai":
        return g * torch.sigmoid((1.702 if alpha is None else alpha) * g) * (u + 1)
    if kind == "swiglu_post_clamp":
        return F.silu(gate).clamp(max=limit) * u
    if kind == "sreglu":
        return F.relu(g).square() * u
    if kind == "swiglu":
        return F.silu(g) * u
    return F.gelu(g, approximate={"geglu": "none", "geglu_tanh": "tanh"}[kind]) * u


def _workplace(x, weights, multiplications):
    """Small references run on the CPU, so that compute-sanitizer and a shared GPU see little but our own kernels."""
    return x.device if multiplications > 2**28 or weights.numel() > 2**23 else torch.device("cpu")


def _affine(rows, w, bias):
    result = rows @ w.to(rows.device).double().T
    return result if bias is None else result + bias.to(rows.device).double()


def experts(
    x, ids, topk_weights, gate_up, down, activation="swiglu", interleaved=False, gate_up_bias=None, down_bias=None
):
    place = _workplace(x, gate_up, ids.numel() * gate_up[0].numel())
    # Autograd would make a whole gradient for each expert that is taken by its index.
    gate_up, down = gate_up.to(place).unbind(), down.to(place).unbind()
    gate_up_bias, down_bias = (None if bias is None else bias.to(place) for bias in (gate_up_bias, down_bias))
    x, topk_weights = x.to(place).double(), topk_weights.to(place).double().flatten()
    sorted_ids, slots = ids.flatten().to(place).sort()
    used, counts = sorted_ids.unique_consecutive(return_counts=True)
    y = torch.zeros_like(x)
    for e, slot in zip(used.tolist(), slots.split(counts.tolist()), strict=True):
        if 0 <= e < len(gate_up):
            token = slot // ids.shape[1]
            h = _affine(x[token], gate_up[e], None if gate_up_bias is None else gate_up_bias[e])
            h = _affine(activate(h, activation, interleaved), down[e], None if down_bias is None else down_bias[e])
            y.index_add_(0, token, h * topk_weights[slot, None])
    return y


def linear(x, w, bias=None):
    return _affine(x.to(_workplace(x, w, x.numel() * len(w))).double(), w, bias)


def grouped_linear(x, w, counts, bias=None):
    x = x.to(_workplace(x, w, len(x) * w[0].numel())).double()
    w, bias = w.to(x.device), None if bias is None else bias.to(x.device)
    y, start = x.new_zeros(len(x), w.shape[1]), 0
    for e, count in enumerate(counts.tolist()):
        if count:
            y[start : start + count] = _affine(x[start : start + count], w[e], None if bias is None else bias[e])
        start += count
    return y


def gradients(operation, arguments, grad):
    """The gradient of each floating argument of one of the operations above, by float64 autograd."""
    leaves = {name: arguments[name].detach().double().requires_grad_() for name in floats(arguments)}
    y = operation(**arguments | leaves)
    if y.requires_grad:
        y.backward(grad.to(y))
    return {name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()}


def floats(arguments):
    return [name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()]


def assert_gradients_match(got, want, tolerance):
    """`assert_matches` for each gradient, with two other choices of the row.

    A row of a layer's weight gradient can be a single rounded factor times a vector, and that factor can be close to
    zero, so the larger of the row's and the column's RMS counts. And k routing weights are too few for a row, so they
    take the whole tensor's. By rows alone, PyTorch's own BF16 autograd fails both.
    """
    for name, gradient in got.items():
        squares = want[name].square()
        mean = squares.mean() if name == "topk_weights" else squares.mean(dim=-1, keepdim=True)
        if name.removesuffix("_a").removesuffix("_b") in ("gate_up", "down"):
            mean = mean.maximum(squares.mean(dim=-2, keepdim=True))
        try:
            assert_within(gradient, want[name], tolerance * (want[name].abs() + mean.sqrt()))
        except AssertionError as error:
            raise AssertionError(f"the gradient of `{name}`: {error}") from None


def assert_matches(got, want, slack=1.0):
    """For every element, |got - want| <= tolerance * (|want| + the RMS of want's row). NaN fails."""
    rms = want.square().mean(dim=-1, keepdim=True).sqrt()
    assert_within(got, want, slack * TOLERANCE[got.dtype] * (want.abs() + rms))


def assert_gemm(got, gemm, x, w, *counts, bias=None):
    """One GEMM has a tighter bound than a layer: FP32 sums, and then a single rounding."""
    want = gemm(x, w, *counts, bias)
    magnitude = gemm(x.abs(), w.abs(), *counts, None if bias is None else bias.abs())
    assert_within(got, want, torch.finfo(got.dtype).eps * want.abs() + 2**-18 * magnitude)


def assert_within(got, want, bound):
    assert got.shape == want.shape
    got = got.detach().to(want.device).double()
    _assert_everywhere((got - want).abs() <= bound, got, want)


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[got.element_size()]
    _assert_everywhere(got.view(integers) == want.view(integers), got, want)


def _assert_everywhere(good, got, want):
    if good.all():
        return
    bad, got, want = (t.reshape(-1, t.shape[-1]).cpu() for t in (~good, got, want))
    samples = [f"[{r}, {c}] is {got[r, c]:.6g}, not {want[r, c]:.6g}" for r, c in bad.nonzero()[:4].tolist()]
    raise AssertionError(
        f"{int(bad.sum())} of {list(bad.shape)} elements differ"
        f" ({int(got[bad].isnan().sum())} NaN, {int((got[bad] == 0).sum())} zero)\n"
        f"rows {_runs(bad.any(dim=1))}\ncolumns {_runs(bad.any(dim=0))}\n" + "; ".join(samples)
    )


def _runs(flags):
    """Such as `0-63, 128 (65 in all)`."""
    edges = F.pad(flags.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    runs = [str(start) if end == start + 1 else f"{start}-{end - 1}" for start, end in edges[:12]]
    return f"{', '.join(runs)}{', ...' if len(edges) > 12 else ''} ({int(flags.sum())} in all)"
