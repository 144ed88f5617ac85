"""`ew.linear` and `ew.grouped_linear` against float64."""

import math

import pytest
import torch

import expertway as ew
from support import reference
from support.problems import BF16, F32, HALVES, Data, assert_margins_untouched, embedded, memcheck
from support.reference import assert_gemm, assert_same_bits


def check_linear(x, w, bias=None, out=None):
    got = ew.linear(x, w, bias=bias, out=out)
    assert got is out if out is not None else got.dtype == x.dtype
    assert_gemm(got, reference.linear, x, w, bias=bias)
    return got


def check_grouped(x, w, counts, bias=None, out=None):
    got = ew.grouped_linear(x, w, counts, bias=bias, out=out)
    assert got is out if out is not None else got.dtype == x.dtype
    assert_gemm(got, reference.grouped_linear, x, w, counts, bias=bias)
    return got


def grouped(data, counts, outputs=136, inputs=72, tail=0, transposed=False):
    x, w = data.normal(sum(counts) + tail, inputs), data.weights(len(counts), outputs, inputs, transposed=transposed)
    return x, w, torch.tensor(counts, device=data.device)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (0, 8, 8),
        memcheck(1, 8, 8),
        (1, 264, 7168),
        (7, 2880, 200),
        memcheck(17, 136, 2056),
        (500, 128, 4104),
        (33, 64, 64),
        memcheck(193, 136, 72),
        (3300, 520, 136),
    ],
)
def test_linear(device, dtype, transposed, rows, outputs, inputs):
    data = Data(device, dtype)
    x, w = data.normal(rows, inputs), data.weights(outputs, inputs, transposed=transposed)
    check_linear(x, w)
    check_linear(x, w, data.normal(outputs))


@pytest.mark.parametrize("out_dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("rows", [3, 20, 300])
@pytest.mark.parametrize("outputs", [1, memcheck(3), 60, memcheck(129), 384])
def test_any_number_of_outputs(device, out_dtype, rows, outputs):
    data = Data(device)
    x, w, bias = data.normal(rows, 264), data.weights(outputs, 264), data.normal(outputs, dtype=F32)
    check_linear(x, w, bias, out=torch.full((rows, outputs), math.nan, dtype=out_dtype, device=device))


@pytest.mark.parametrize("out_dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("rows", [3, 20, 300])
@pytest.mark.parametrize(("transposed", "out_margin"), [(False, 8), (False, 1), (True, 3)])
def test_slices_of_larger_tensors(device, out_dtype, rows, transposed, out_margin):
    data = Data(device)
    x, w = embedded(data.normal(rows, 72)), embedded(data.weights(136, 72, transposed=transposed))
    out = embedded(torch.empty(rows, 136, dtype=out_dtype, device=device), out_margin)
    assert_margins_untouched(check_linear(x, w, embedded(data.normal(136), margin=1), out))


def test_transposed_weights_with_an_odd_number_of_outputs(device):
    data = Data(device)
    w = data.weights(72, 136, transposed=True)
    w[67:] = math.nan
    check_linear(data.normal(20, 136), w[:67])


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 4, 3), (2, 0, 3)], ids=str)
def test_leading_dimensions(device, leading):
    data = Data(device)
    x, w = data.normal(*leading, 72), data.weights(24, 72)
    check_linear(x, w)
    check_linear(x, w, out=torch.full((*leading, 24), math.nan, device=device))
    check_linear(x.transpose(0, -2) if leading else x.repeat_interleave(2)[::2], w)


@pytest.mark.cpu
@pytest.mark.parametrize("transposed", [False, True])
def test_float32_on_the_cpu(transposed):
    data = Data("cpu", F32)
    x, w, counts = grouped(data, [1, 0, 200, 7], transposed=transposed)
    check_grouped(x, w, counts, data.normal(4, 136))
    check_linear(x, w[1], data.normal(136))


@pytest.mark.parametrize(("dtype", "transposed"), [(BF16, False), (torch.float16, True)], ids=str)
@pytest.mark.parametrize(
    "counts",
    [
        [0, 0, 0, 0],
        [16, 16, 16, 0],
        memcheck([1, 7, 33, 129]),
        [0, 3200, 1, 0, 193],
        [1] * 60 + [600, 31, 32, 33],
        [e % 3 for e in range(2048)],
        [rows + step for rows in range(16, 193, 16) for step in (-1, 0, 1)],
    ],
    ids=lambda counts: f"{len(counts)}experts-{sum(counts)}rows",
)
def test_grouped(device, dtype, transposed, counts):
    data = Data(device, dtype)
    outputs = 136 if len(counts) < 100 else 8
    x, w, counts = grouped(data, counts, outputs, transposed=transposed)
    check_grouped(x, w, counts)
    check_grouped(x, w, counts.int(), data.normal(len(w), outputs))


@pytest.mark.memcheck
@pytest.mark.parametrize("out_dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("counts", "tail"), [([0, 0, 0], 5), ([3, 0, 2], 1), ([200, 7, 0], 450)], ids=str)
def test_rows_beyond_the_counts_are_zero(device, out_dtype, counts, tail):
    data = Data(device)
    x, w, counts = grouped(data, counts, outputs=67, tail=tail)
    x[-tail:] = math.nan
    out = embedded(torch.empty(len(x), 67, dtype=out_dtype, device=device).fill_(1))
    check_grouped(x, w, counts, data.normal(3, 67), out)
    assert not out[-tail:].any()
    assert_margins_untouched(out)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "counts",
    [[5, -1, 5], [10, 10, 1], [2**31 - 1, 2**31 - 1, 4], [2**32 + 1, 1, 1], [2**63 - 1, 2**63 - 1, 4]],
    ids=str,
)
@pytest.mark.parametrize("rows", [12, 20])
def test_bad_counts_are_never_a_plausible_result(device, counts, rows):
    x, w, _ = grouped(Data(device), [rows, 0, 0])
    counts, out = torch.tensor(counts, device=device), x.new_zeros(rows, 136)
    if device == "cpu":
        with pytest.raises(ValueError, match="`counts"):
            ew.grouped_linear(x, w, counts, out=out)
    else:
        assert ew.grouped_linear(x, w, counts, out=out).isnan().all()


def test_strided_counts(device):
    x, w, counts = grouped(Data(device), [4, 0, 9])
    check_grouped(x, w, counts.repeat_interleave(2)[::2])


@pytest.mark.parametrize("counts", [[1, 2, 0, 1], [150, 7, 0, 400]], ids=str)
def test_nan_rows_stale_memory_and_repeats(device, memory, counts):
    x, w, counts = grouped(Data(device), counts, inputs=2056)
    want = check_grouped(x, w, counts)
    for memory.byte in (0x00, 0x01, 0x7F, 0xFF) * 5:
        assert_same_bits(ew.grouped_linear(x, w, counts), want)
    x[2] = math.nan
    got = ew.grouped_linear(x, w, counts)
    assert got[2].isnan().all()
    got[2] = want[2]
    assert_same_bits(got, want)


@pytest.mark.parametrize("counts", [[1, 0, 2], [900, 0, 193, 5]], ids=str)
def test_small_gpus(small_gpu, counts):
    x, w, counts = grouped(Data(small_gpu), counts, outputs=520, inputs=1032, tail=3)
    check_grouped(x, w, counts)
    check_linear(x, w[0])
