"""Bad arguments get an error that names them."""

import math

import pytest
import torch

import expertway as ew
from support.problems import F16, Data


class Hollow(torch.Tensor):
    """Like a DTensor: it has a shape and a device, but no memory of its own, and knows only its own operations."""

    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs):
        raise NotImplementedError(op)


def without_storage(tensor):
    """A slice of a tensor whose memory was given back, as FSDP leaves its parameters between uses."""
    tensor = torch.cat([tensor, tensor])[len(tensor) :]
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_LAYERS = [
    ("x", lambda x: x[0], ValueError),
    ("x", lambda x: x[None, None], ValueError),
    ("x", lambda x: x.double(), TypeError),
    ("x", lambda x: x.int(), TypeError),
    ("x", lambda x: x.tolist(), TypeError),
    ("x", lambda x: None, TypeError),
    ("x", lambda x: x.to_sparse(), TypeError),
    ("x", Hollow, TypeError),
    ("x", without_storage, ValueError),
    ("ids", lambda ids: ids.float(), TypeError),
    ("ids", lambda ids: ids.short(), TypeError),
    ("ids", lambda ids: ids[1:], ValueError),
    ("ids", lambda ids: ids[:, :0], ValueError),
    ("ids", lambda ids: ids.repeat(1, 17), ValueError),
    ("topk_weights", lambda weights: weights[:, :1], ValueError),
    ("topk_weights", lambda weights: weights.long(), TypeError),
    ("gate_up", lambda w: w.to(F16), TypeError),
    ("gate_up", lambda w: w.to(torch.float8_e4m3fn), TypeError),
    ("gate_up", lambda w: w.tolist(), TypeError),
    ("gate_up", lambda w: w[1:], ValueError),
    ("gate_up", lambda w: w.mT, ValueError),
    ("gate_up", lambda w: w.repeat_interleave(2, dim=2)[:, :, ::2], ValueError),
    ("gate_up", Hollow, TypeError),
    ("gate_up", without_storage, ValueError),
    ("down", lambda w: w[0], ValueError),
    ("down", lambda w: w[:, :, :68], ValueError),
    ("gate_up_bias", lambda bias: bias[:, 1:], ValueError),
    ("down_bias", lambda bias: bias[0], ValueError),
    ("activation", lambda _: "tanh", ValueError),
    ("activation", lambda _: torch.nn.SiLU(), TypeError),
    ("interleaved", lambda _: "yes", TypeError),
    ("out", lambda out: out[1:], ValueError),
    ("out", lambda out: out.float(), TypeError),
    ("out", lambda out: out.T.contiguous().T, ValueError),
    ("out", lambda out: out[:1].expand_as(out), ValueError),
    ("out", lambda out: [], TypeError),
    ("out", Hollow, TypeError),
]


def test_experts(device):
    layer = Data(device).layer(biases=True)
    layer["out"] = torch.zeros_like(layer["x"])
    for name, corrupt, error in BAD_LAYERS:
        with pytest.raises(error, match=f"`{name}`"):
            ew.experts(**layer | {name: corrupt(layer.get(name))})
    with pytest.raises(ValueError, match="`out` overlaps `x`"):
        ew.experts(**layer | {"out": layer["x"]})
    with pytest.raises(ValueError, match="on one device"):
        ew.experts(**layer | {"down": layer["down"].to("meta")})
    assert not layer["out"].any()


def test_experts_with_a_gradient(device):
    layer = Data(device).layer(biases=True)
    layer["down_bias"].requires_grad_()
    for name, corrupt, error in BAD_LAYERS:
        if name != "out":
            with pytest.raises(error, match=f"`{name}`"):
                ew.experts(**layer | {name: corrupt(layer.get(name))})
    with pytest.raises(ValueError, match="on one device"):
        ew.experts(**layer | {"down": layer["down"].to("meta")})


def test_fp8_values_need_their_scales(device):
    x = Data(device).normal(16, 16)
    with pytest.raises(TypeError, match=r"`w` is torch.float8_e4m3fn.* ew.QuantizedWeight.fp8\(w, scales\)"):
        ew.linear(x, x.to(torch.float8_e4m3fn))


@pytest.mark.cuda
def test_what_only_a_gpu_refuses():
    layer = Data("cuda").layer(biases=True)
    for name, tensor in layer.items():
        with pytest.raises(ValueError, match="move it there"):
            ew.experts(**layer | {name: tensor.cpu()})
    with pytest.raises(TypeError, match="`x` is float32"):
        ew.linear(layer["x"].float(), layer["gate_up"][0].float())
    with pytest.raises(ValueError, match=r"`w` .* 16-byte boundary"):
        ew.linear(layer["x"][:, :128], layer["gate_up"][0, :, 4:132])


@pytest.mark.parametrize("trains", [False, True])
def test_linears(device, trains):
    data = Data(device)
    x, w, counts = data.normal(6, 16), data.weights(2, 8, 16), torch.tensor([2, 4], device=device)
    w.requires_grad_(trains)
    for name, error, call in [
        ("x", ValueError, lambda: ew.linear(x[0, 0], w[0])),
        ("x", ValueError, lambda: ew.linear(x[:, :8], w[0])),
        ("w", ValueError, lambda: ew.linear(x, w)),
        ("w", ValueError, lambda: ew.linear(x[:, :12], w[0, :, :12])),
        ("bias", ValueError, lambda: ew.linear(x, w[0], bias=x[0])),
        ("out", ValueError, lambda: ew.linear(x.view(2, 3, 16), w[0], out=x.new_empty(3, 2, 8))),
        ("out", ValueError, lambda: ew.linear(x.view(2, 3, 16), w[0], out=x.new_empty(2, 4, 8)[:, :3])),
        ("out", TypeError, lambda: ew.linear(x, w[0], out=x.new_empty(6, 8, dtype=F16))),
        ("x", ValueError, lambda: ew.grouped_linear(x[None], w, counts)),
        ("w", ValueError, lambda: ew.grouped_linear(x, w[0], counts)),
        ("w", ValueError, lambda: ew.grouped_linear(x, w.new_empty(2049, 8, 16), counts.new_zeros(2049))),
        ("counts", ValueError, lambda: ew.grouped_linear(x, w, counts[:1])),
        ("counts", TypeError, lambda: ew.grouped_linear(x, w, counts.float())),
        ("counts", TypeError, lambda: ew.grouped_linear(x, w, [2, 4])),
        ("counts", TypeError, lambda: ew.grouped_linear(x, w[0], None)),
    ]:
        with pytest.raises(ew.Error if trains and name == "out" else error, match=f"`{name}`"):
            call()


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(), (16,)])
def test_meta_weights_that_are_no_matrix(shape):
    x, w = torch.empty(6, 16, device="meta"), torch.empty(shape, device="meta")
    with pytest.raises(ValueError, match=r"`w` .* must be \[outputs, inputs\]"):
        ew.linear(x, w)
    with pytest.raises(ValueError, match=r"`w` .* must be \[experts, outputs, inputs\]"):
        ew.grouped_linear(x, w, x.new_empty(2, dtype=torch.int64))


def test_route(device):
    logits = Data(device).normal(3, 64)
    for name, value, error in [
        ("logits", logits[0], ValueError),
        ("logits", logits.long(), TypeError),
        ("logits", logits.repeat(1, 33), ValueError),
        *(("top_k", top_k, ValueError) for top_k in (0, -1, 33, 65, 2**40)),
        *(("top_k", top_k, TypeError) for top_k in (2.0, None, 2**70)),
        ("score", "tanh", ValueError),
        *((option, None, TypeError) for option in ("score", "renormalize", "groups", "keep_groups", "scale")),
        ("bias", logits[0, 1:], ValueError),
        *(("groups", groups, ValueError) for groups in (0, -2, 5, 64)),
        ("keep_groups", 2, ValueError),
        ("scale", math.nan, ValueError),
    ]:
        with pytest.raises(error, match=f"`{name}`"):
            ew.route(**{"logits": logits, "top_k": 2, name: value})


@pytest.mark.parametrize(
    ("kind", "options", "name", "error"),
    [
        ("mish", {}, "activation", ValueError),
        (None, {}, "kind", TypeError),
        ("swiglu", {"limit": 0}, "limit", ValueError),
        ("swiglu", {"limit": math.nan}, "limit", ValueError),
        ("swiglu", {"limit": "7"}, "limit", TypeError),
        ("swiglu", {"alpha": 1.702}, "alpha", ValueError),
        ("situ", {"alpha": 0}, "alpha", ValueError),
        ("relu2", {"limit": 7}, "limit", ValueError),
    ],
)
def test_activation(kind, options, name, error):
    with pytest.raises(error, match=f"`{name}`"):
        ew.Activation(kind, **options)
