"""The permutations of `expertway.te`, and a layer made of them and `GroupedLinear`."""

import contextlib

import pytest
import torch

from expertway import te
from support.problems import BF16, F16, Data, memcheck
from support.reference import assert_matches, assert_same_bits
from support.te_modules import in_float64, make


def routing(device, tokens, experts, top_k):
    """Ids of which some are unused, among them all of one token's, and the same as a mask."""
    ids = Data("cpu").ids(tokens, experts, top_k)
    ids[1::3, 0], ids[2:3] = -1, -1
    mask = torch.zeros(tokens, experts + 1, dtype=torch.int32).scatter_(1, ids + 1, 1)[:, 1:]
    return ids.int().to(device), mask.to(device)


def test_the_maps_have_transformer_engines_layouts(device):
    x = Data(device).normal(3, 8)
    mask = torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 1]], dtype=torch.int32, device=device)
    got, row_id_map = te.moe_permute(x, mask, 4)
    assert_same_bits(got, x[[2, 0, 0, 2]])
    assert row_id_map.tolist() == [[1, 2, -1, 1, 2, -1, 2], [-1] * 6 + [0], [0, 3, -1, 0, 2, -1, 2]]
    # Another producer may order a token's rows otherwise, and leave anything after them.
    other = row_id_map.new_tensor([[2, 1, 99, 2, 1, 99, 2], [99] * 6 + [0], [3, 0, -5, 2, 0, -5, 2]])
    assert_same_bits(te.moe_unpermute(got, other, mask.float()), x * mask.sum(dim=1, keepdim=True) + 0)

    ids = mask.new_tensor([[2, 1], [1, 7], [0, 2]])
    got, flat = te.moe_permute(x, ids, 5, map_type="index")
    assert_same_bits(got, x[[2, 0, 1, 0, 2]])
    assert flat.tolist() == [3, 2, 0, 1, -1, 4] and flat.dtype == row_id_map.dtype == torch.int32
    assert (
        len(te.moe_permute(x, ids, 0, map_type="index")[0]) == len(te.moe_unpermute(got, flat, map_type="index")) == 6
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "experts", "top_k", "spare", "dtype"),
    [memcheck(37, 264, 6, 3, 0, BF16), (9, 13, 300, 32, 5, F16), (20, 8, 40, 2, -4, BF16), (0, 8, 4, 2, 0, BF16)],
)
def test_a_round_trip_matches_float64(device, map_type, weighted, tokens, hidden, experts, top_k, spare, dtype):
    """`spare` rows more than the map fills are asked for."""
    data, (ids, mask) = Data(device, dtype), routing(device, tokens, experts, top_k)
    routing_map, count = mask if map_type == "mask" else ids, int(mask.sum()) + spare
    x, probs = data.normal(tokens, hidden), data.normal(*routing_map.shape, dtype=torch.float32)
    gains, y_grad = data.normal(count, hidden), data.normal(tokens, hidden)
    expert, token = mask.cpu().T.nonzero()[:count].unbind(1)
    column = expert if map_type == "mask" else (ids.cpu()[token] == expert[:, None]).nonzero()[:, 1]

    def plainly(x, gains, probs):
        shares = probs[token, column, None] ** int(weighted)
        return torch.zeros_like(x).index_add(0, token, x[token] * gains[: len(token)] * shares)

    inputs = [tensor.requires_grad_() for tensor in (x, gains, probs)]
    sorted_rows, row_id_map = te.moe_permute(x, routing_map, count, map_type=map_type)
    assert_same_bits(sorted_rows, torch.cat([x[token], x.new_zeros(max(spare, 0), hidden)]))
    y = te.moe_unpermute(sorted_rows * gains, row_id_map, probs if weighted else None, x.shape, map_type)
    grads = torch.autograd.grad(y, inputs, y_grad, materialize_grads=True)
    for got, want in zip((y, *grads), in_float64(plainly, inputs, y_grad), strict=True):
        assert_matches(got.to(dtype), want)


@pytest.mark.parametrize("align_size", [None, 1, 16])
def test_probabilities_and_padding(device, align_size):
    data, mask = Data(device), routing(device, 21, 5, 2)[1].bool()
    mask[:, 3] = False
    x, probs = data.normal(21, 16).requires_grad_(), data.normal(21, 5, dtype=torch.float32).requires_grad_()
    counts, offsets = mask.sum(dim=0), None
    padding = -counts % (align_size or 1)
    if align_size:
        got, shares, row_id_map, offsets, padded = te.moe_permute_and_pad_with_probs(x, probs, mask, counts, align_size)
        assert torch.equal(padded, counts + padding)
        assert offsets is None if align_size == 1 else offsets.tolist() == [0, *padding.cumsum(0).tolist()[:-1]]
    else:
        got, shares, row_id_map = te.moe_permute_with_probs(x, probs, mask)
    for result, source in [(got, [x] * 5), (shares, probs.T)]:
        parts = [(own[mask[:, e]], own.new_zeros(padding[e], *own.shape[1:])) for e, own in enumerate(source)]
        want, grad = torch.cat(sum(parts, ())), data.normal(*result.shape, dtype=result.dtype)
        assert_same_bits(result, want)
        leaf = x if result is got else probs
        assert torch.equal(*(torch.autograd.grad(each, leaf, grad)[0] for each in (result, want)))
    y = te.moe_unpermute(got.masked_fill(shares[:, None] == 0, torch.nan), row_id_map, probs=probs, pad_offsets=offsets)
    assert_matches(y, x.double() * (probs * mask).double().sum(dim=1, keepdim=True))


@pytest.mark.parametrize(("experts", "missing", "message"), [(33, 0, "token 1 has over 32"), (2, 1, "names row 3")])
def test_a_token_that_cannot_be_summed_is_an_error_or_nan(device, experts, missing, message):
    x, mask = Data(device).normal(3, 8), torch.zeros(3, 40, dtype=torch.bool, device=device)
    mask[:, 0], mask[1, :experts] = True, True
    got, row_id_map = te.moe_permute(x, mask)
    with pytest.raises(ValueError, match=message) if device == "cpu" else contextlib.nullcontext():
        y = te.moe_unpermute(got[: len(got) - missing], row_id_map)
        assert y[1].isnan().all() and torch.equal(y[::2], x[::2])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("wrong", "dtype"), [(2049, torch.int32), (2**32 + 1, torch.int64)])
def test_an_id_that_no_layer_can_have_is_an_error_or_nan(device, wrong, dtype, weighted):
    x = Data(device).normal(3, 8).requires_grad_()
    ids = torch.tensor([[2047, -2], [0, 0], [2048, 1]], dtype=dtype, device=device)

    def round_trip():
        got, row_id_map = te.moe_permute(x, ids, map_type="index")
        probs = torch.ones(3, 2, device=device) if weighted else None
        y = te.moe_unpermute(got, row_id_map, probs, x.shape, "index")
        return y.detach(), torch.autograd.grad(y, x, x.detach())[0]

    assert all(torch.equal(result, x * x.new_tensor([[1], [2], [1]])) for result in round_trip())
    ids[1, 1] = wrong
    with pytest.raises(ValueError, match=f"`routing_map` has {wrong}") if device == "cpu" else contextlib.nullcontext():
        assert all(result[1].isnan().all() and torch.equal(result[::2], x[::2]) for result in round_trip())


def test_bad_permutations_are_explained(device):
    x, (ids, mask) = Data(device).normal(6, 8), routing(device, 6, 4, 2)
    (got, row_id_map), flat = te.moe_permute(x, mask), te.moe_permute(x, ids, map_type="index")[1]
    probs, counts = mask.float(), mask.sum(dim=0)
    for name, function, *args in [
        ("map_type", te.moe_permute, x, mask, 4, -1, "dense"),
        ("inp", te.moe_permute, x.double(), mask),
        ("routing_map", te.moe_permute, x, mask[1:]),
        ("routing_map", te.moe_permute, x, probs),
        ("routing_map", te.moe_permute, x, ids.repeat(1, 17), 0, -1, "index"),
        ("num_out_tokens", te.moe_permute, x, mask, 4.0),
        ("probs", te.moe_permute_with_probs, x, probs[:, :2], mask),
        ("tokens_per_expert", te.moe_permute_and_pad_with_probs, x, probs, mask, counts + 1, 16),
        ("align_size", te.moe_permute_and_pad_with_probs, x, probs, mask, counts, 0),
        ("row_id_map", te.moe_unpermute, got, flat),
        ("merging_probs", te.moe_unpermute, got, flat, probs, None, "index"),
        ("merging_probs", te.moe_unpermute, got, row_id_map, probs, None, "mask", probs),
        ("restore_shape", te.moe_unpermute, got, row_id_map, None, (5, 8)),
        ("pad_offsets", te.moe_unpermute, got, row_id_map, None, None, "mask", None, counts[1:]),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"`{name}`"):
            function(*args)


class Layer:
    def __init__(self, device):
        data, self.module, self.mask = Data(device), make(device), routing(device, 19, 4, 2)[1]
        self.x, self.probs = data.normal(19, 48).requires_grad_(), data.normal(19, 4).requires_grad_()

    def forward(self):
        sorted_rows, row_id_map = te.moe_permute(self.x, self.mask, 38)
        return te.moe_unpermute(self.module(sorted_rows, self.mask.sum(dim=0)), row_id_map, self.probs)

    def step(self, forward):
        y = forward()
        return y.detach(), *torch.autograd.grad(y.square().sum(), [self.x, self.module.weight2, self.module.bias3])


def test_a_whole_layer_compiles(device):
    layer = Layer(device)
    compiled = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
    for pair in zip(layer.step(compiled), layer.step(layer.forward), strict=True):
        assert_same_bits(*pair)


@pytest.mark.cuda
def test_a_graph_replays_with_new_routing():
    layer, graph = Layer("cuda"), torch.cuda.CUDAGraph()
    layer.step(layer.forward)
    with torch.cuda.graph(graph):
        got = layer.step(layer.forward)
        with pytest.raises(ValueError, match="in a CUDA graph"):
            layer.module(layer.x, [19, 0, 0, 0])
    layer.mask.copy_(layer.mask.flip(1))
    graph.replay()
    for pair in zip(got, layer.step(layer.forward), strict=True):
        assert_same_bits(*pair)
