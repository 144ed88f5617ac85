"""`ew.grouped_experts`, on sorted and on padded rows."""

import math

import pytest
import torch

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from support import quantized, reference
from support.formats import FORMATS, every_format, layer_in, weights_of
from support.problems import BF16, F16, F32, HALVES, Data, assert_margins_untouched, differentiate, embedded, memcheck
from support.quantized import E4M3
from support.reference import assert_same_bits

SIZES = {"H": 272, "I": 144, "k": 1}
CAPACITY = 200
# These get the small-M plan if sorted, the plan for few rows, and that for many.
TINY, FEW, MANY = [1, 0, 2, 0, 3], [0, 9, 40, 1, 17], [200, 0, 131, 7, 180]


def grouped(format, data, counts, **options):
    """The weights, sorted rows, and a function that gives the reference's result for such rows and their weights."""
    layer, decoded = layer_in(format, data, counts=counts, **SIZES | options)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[:, None].to(data.device)

    def want(rows, weights=None):
        weights = torch.ones(len(rows)) if weights is None else weights
        return quantized.experts(**decoded | {"x": rows, "ids": ids, "topk_weights": weights[:, None]})

    return weights_of(layer) | {"counts": torch.tensor(counts, device=data.device)}, layer["x"], want


def used(counts, capacity=CAPACITY):
    return torch.arange(capacity, device=counts.device) < counts[:, None]


def padded(rows, counts, capacity=CAPACITY):
    """With all ones, which is NaN, in the unused rows."""
    result = torch.full((len(counts), capacity, rows[0].nbytes), 255, dtype=torch.uint8, device=rows.device)
    result[used(counts, capacity)] = rows.reshape(len(rows), -1).contiguous().view(torch.uint8)
    return result.view(rows.dtype).view(len(counts), capacity, *rows.shape[1:])


def assert_matches(got, want, format):
    casts = FORMATS[format][2] or {"fp8", "channel"} & set(FORMATS[format])
    (quantized if casts else reference).assert_matches(got, want)


@pytest.mark.memcheck
@every_format
@pytest.mark.parametrize("counts", [TINY, FEW, MANY], ids=["tiny", "few", "many"])
def test_sorted_and_padded_rows(device, format, counts):
    data = Data(device)
    call, rows, want = grouped(format, data, counts, biases=True)
    got = ew.grouped_experts(rows, **call)
    if counts == TINY and call["input_format"]:
        # The smallest batches keep their activations in 16 bits.
        assert_same_bits(got, ew.grouped_experts(rows, **call | {"input_format": None}))
    else:
        assert_matches(got, want(rows), format)

    weights, mask = data.normal(len(rows), dtype=F32), used(call["counts"])
    got = ew.grouped_experts(rows, **call, row_weights=weights, output_scale=2.5, batch_invariant=True)
    assert_matches(got, want(rows, 2.5 * weights), format)
    out = torch.full((len(counts), CAPACITY, rows.shape[1]), 7.0, dtype=rows.dtype, device=device)
    options = {"row_weights": padded(weights, call["counts"]), "output_scale": 2.5, "batch_invariant": True}
    assert ew.grouped_experts(padded(rows, call["counts"]), **call, **options, out=out) is out
    assert_same_bits(out[mask], got)
    assert (out[~mask] == 7).all()


def to_fp8(rows):
    return (part.to(rows.device) for part in quantized.cast_rows(rows))


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", ["plain", "fp8", "channel", "mxfp4", "mxfp4-a8", "int4-64-integer-f16-reordered"])
@pytest.mark.parametrize("counts", [TINY, MANY], ids=["tiny", "many"])
def test_fp8_rows_with_scales_in_either_order(device, format, counts, dtype):
    data = Data(device, dtype)
    call, rows, _ = grouped(format, data, counts)
    # Scales differ enough for a wrong one to show.
    rows = rows * (2 ** data.normal(len(rows), 3, std=0.7)).repeat_interleave(128, 1)[:, : rows.shape[1]]
    codes, scales = to_fp8(rows)
    # A GEMM that casts makes these very codes. Any other gets their values.
    casts = (
        multiplies_fp8(rows, "4-bit") if format == "mxfp4-a8" else multiplies_fp8(rows) and format in ("fp8", "channel")
    )
    values = rows if casts else quantized.decode(codes, scales, (1, 128)).float().to(device, dtype)
    call["batch_invariant"], mask = True, used(call["counts"])
    want = ew.grouped_experts(values, **call)
    for own in (scales, scales.mT.contiguous().mT):
        assert_same_bits(ew.grouped_experts(codes, **call, scales=own, out=torch.empty_like(rows)), want)
    codes, scales = padded(codes, call["counts"]), padded(scales, call["counts"])
    for own in (scales, scales.mT.contiguous().mT):
        out = ew.grouped_experts(codes, **call, scales=own, out=torch.empty_like(codes, dtype=dtype))
        assert_same_bits(out[mask], want)
    assert ew.grouped_experts(codes, **call, scales=scales).dtype == call["down"].dtype


@pytest.mark.parametrize(
    "options", [{"activation": "swiglu_oai", "interleaved": True}, {"activation": "relu2"}], ids=str
)
def test_it_has_the_bits_of_experts_with_one_slot(device, options):
    data = Data(device, F16)
    layer = data.layer(counts=MANY, k=1, biases=True, transposed=True, **options)
    order = layer["ids"][:, 0].argsort()
    got = ew.grouped_experts(
        layer["x"][order],
        torch.tensor(MANY, device=device),
        **weights_of(layer),
        row_weights=layer["topk_weights"][order, 0],
    )
    assert torch.equal(got, ew.experts(**layer)[order])


def test_every_number_of_rows_near_the_change_of_plan(device):
    data = Data(device)
    call, rows, want = grouped("plain", data, [CAPACITY] * 5)
    want, rows = want(rows).view(5, CAPACITY, -1), rows.view(5, CAPACITY, -1)
    for total in [0, 1, *range(78, 84)]:
        call["counts"] = torch.tensor([total // 2, 0, 0, 0, total - total // 2], device=device, dtype=torch.int32)
        mask = used(call["counts"])
        reference.assert_matches(ew.grouped_experts(rows, **call)[mask], want[mask.cpu()])


@pytest.mark.parametrize("shape", [(40, 272), memcheck((0, 272)), (5, 0, 272), memcheck((5, 1, 272))], ids=str)
def test_no_rows_in_use(device, shape):
    call, rows, _ = grouped("plain", Data(device), TINY)
    out = torch.ones(shape, dtype=BF16, device=device)
    ew.grouped_experts(rows.new_full(shape, math.nan), **call | {"counts": 0 * call["counts"]}, out=out)
    assert (out == (len(shape) == 3)).all()


def test_no_experts(device):
    call, rows, _ = grouped("plain", Data(device), TINY)
    call |= {name: call[name][:0] for name in ("counts", "gate_up", "down")}
    assert not ew.grouped_experts(rows, **call).any()
    assert ew.grouped_experts(rows.new_empty(0, 4, 272), **call).shape == (0, 4, 272)


@pytest.mark.memcheck
def test_spare_sorted_rows_become_zeros_and_slices_work(device):
    call, rows, want = grouped("fp8", Data(device), FEW)
    more = embedded(torch.cat([rows, rows.new_full((300, rows.shape[1]), math.nan)]))
    weights = torch.cat([torch.ones(len(rows)), torch.full((300,), math.nan)]).to(device)
    out = ew.grouped_experts(more, **call, row_weights=weights, out=embedded(torch.empty_like(more)))
    quantized.assert_matches(out[: len(rows)], want(rows))
    assert not out[len(rows) :].any()
    assert_margins_untouched(out)
    mask, wide = used(call["counts"]), padded(torch.cat([rows, rows], dim=1), call["counts"])
    for sliced in (wide[..., 272:], embedded(wide[..., 272:])):
        quantized.assert_matches(ew.grouped_experts(sliced, **call)[mask], want(rows))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("is_padded", "counts"),
    [
        (False, [1, -1, 2, 0, 3]),
        (False, [1, 0, 2, 0, 4]),
        memcheck(True, [9, 0, 0, 0, 0]),
        (True, [1, 0, -(2**32), 0, 0]),
    ],
)
def test_counts_that_do_not_fit(device, is_padded, counts, trains):
    call, rows, _ = grouped("plain", Data(device), TINY)
    rows = (padded(rows, call["counts"], 8) if is_padded else rows).requires_grad_(trains)
    call["counts"] = torch.tensor(counts, device=device)
    if device == "cuda":
        assert ew.grouped_experts(rows, **call).isnan().all()
    else:
        with pytest.raises(ValueError, match="`counts`"):
            ew.grouped_experts(rows, **call)


@pytest.mark.parametrize("is_padded", [False, True])
def test_gradients(device, is_padded):
    data = Data(device)
    call, rows, _ = grouped("plain", data, FEW, biases=True)
    counts, weights, grad = call.pop("counts"), data.normal(len(rows), dtype=F32), data.normal(*rows.shape)
    ids = torch.arange(len(FEW), device=device).repeat_interleave(counts)[:, None]
    del call["input_format"]
    arguments = call | {"x": rows, "ids": ids, "topk_weights": weights[:, None]}
    want = reference.gradients(reference.experts, arguments, 0.5 * grad)

    def operation(x, topk_weights, ids, **call):
        weights, mask = topk_weights[:, 0], used(counts)
        if not is_padded:
            return ew.grouped_experts(x, counts, **call, row_weights=weights, output_scale=0.5)
        x, weights = (
            own.new_full((*mask.shape, *own.shape[1:]), math.nan).index_put((mask,), own) for own in (x, weights)
        )
        return ew.grouped_experts(x, counts, **call, row_weights=weights, output_scale=0.5)[mask]

    y, got = differentiate(operation, arguments, grad)
    assert torch.equal(y, operation(**arguments))
    reference.assert_gradients_match(got, want, reference.TOLERANCE[BF16])


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["plain", "fp8", "mxfp4-a8"])
def test_a_graph_follows_its_counts(format):
    call, rows, want = grouped(format, Data("cuda"), [CAPACITY] * 5)
    want, rows = want(rows).view(5, CAPACITY, -1), rows.view(5, CAPACITY, -1)
    ew.warm_up(call["gate_up"], call["down"], input_format=call["input_format"])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ew.grouped_experts(rows, **call)
    for counts in (MANY, TINY, FEW, MANY):
        mask = used(call["counts"].copy_(torch.tensor(counts)))
        y.fill_(math.nan)
        graph.replay()
        assert_matches(y[mask], want[mask.cpu()], format)


def test_on_few_sms(small_gpu):
    for counts in (FEW, MANY):
        call, rows, want = grouped("plain+fp8", Data(small_gpu), counts)
        got = ew.grouped_experts(padded(rows, call["counts"]), **call)
        quantized.assert_matches(got[used(call["counts"])], want(rows))


@pytest.mark.usefixtures("fresh_compiler")
def test_torch_compile(device):
    call, rows, _ = grouped("fp8", Data(device), FEW)
    codes, scales = to_fp8(rows)
    compiled = torch.compile(ew.grouped_experts, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(codes, **call, scales=scales), ew.grouped_experts(codes, **call, scales=scales))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda call: {"rows": None}, TypeError, "`rows` is of type NoneType"),
        (
            lambda call: {"rows": call["rows"][0]},
            ValueError,
            r"`rows` has shape \[272\], but must be \[rows, hidden\] or",
        ),
        (
            lambda call: {"rows": call["rows"].view(2, 3, -1)},
            ValueError,
            r"`rows` has shape \[2, 3, 272\], but must be \[5, 3",
        ),
        (lambda call: {"rows": call["rows"].to(E4M3)}, TypeError, "`rows` is float8_e4m3fn, which needs `scales`"),
        (lambda call: {"rows": call["rows"].double()}, TypeError, "`rows` is torch.float64"),
        (lambda call: {"scales": torch.ones(6, 3)}, TypeError, "`rows` is bfloat16, but must be float8_e4m3fn"),
        (
            lambda call: {"rows": call["rows"].to(E4M3), "scales": torch.ones(6, 1)},
            ValueError,
            r"`scales` has shape \[6, 1\]",
        ),
        (
            lambda call: {"rows": call["rows"].to(E4M3), "scales": torch.ones(6, 3).int()},
            TypeError,
            "`scales` is int32",
        ),
        (lambda call: {"counts": call["counts"][:4]}, ValueError, r"`counts` has shape \[4\], but must be \[5\]"),
        (lambda call: {"counts": TINY}, TypeError, "`counts` is of type list"),
        (
            lambda call: {"row_weights": torch.ones(6, 1)},
            ValueError,
            r"`row_weights` has shape \[6, 1\], but must be \[6\]",
        ),
        (lambda call: {"output_scale": math.inf}, ValueError, "`output_scale` is inf, but must be finite"),
        (lambda call: {"down": None}, TypeError, "`down` is of type NoneType"),
        (lambda call: {"out": call["rows"]}, ValueError, "`out` overlaps `rows`"),
    ],
)
def test_bad_arguments(change, error, message):
    call, rows, _ = grouped("plain", Data("cpu"), TINY)
    call["rows"] = rows
    with pytest.raises(error, match=message):
        ew.grouped_experts(**call | change(call))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda call: {"rows": call["rows"][0]}, ValueError, r"`rows` has shape \[272\]"),
        (lambda call: {"rows": call["rows"].to(E4M3)}, TypeError, "`rows` is torch.float8_e4m3fn"),
        (lambda call: {"rows": call["rows"].to(E4M3), "scales": torch.ones(6, 3)}, TypeError, "`scales` is given"),
        (lambda call: {"down": call["down"][0]}, ValueError, r"`down` has shape \[272, 144\]"),
        (lambda call: {"counts": call["counts"][:4]}, ValueError, r"`counts` has shape \[4\]"),
        (lambda call: {"row_weights": torch.ones(6, 1)}, ValueError, r"`row_weights` has shape \[6, 1\]"),
        (lambda call: {"output_scale": torch.ones(())}, TypeError, "`output_scale` is tensor"),
    ],
)
def test_bad_arguments_in_training(change, error, message):
    call, rows, _ = grouped("plain", Data("cpu"), TINY)
    call |= {"rows": rows, "gate_up": call["gate_up"].requires_grad_()}
    with pytest.raises(error, match=message):
        ew.grouped_experts(**call | change(call))
