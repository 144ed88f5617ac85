"""Delayed scaling, and the casts that make the operands of FP8 products."""

import copy
import io
import math
import pickle

import pytest
import torch

import expertway as ew
from expertway.quantization._recipe import HISTORY_HEADER
from support import cast_reference
from support.cast_reference import assert_cast, assert_same_bits
from support.problems import draw, memcheck
from support.steps import cast_operand

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BOTH = {"rows": True, "columns": True, "power_of_two": False}
EXPECTED, HIT_RATE = 0, 1


@pytest.mark.parametrize(
    ("format", "length", "margin", "algorithm"),
    [("e4m3", 4, 0, "max"), ("e5m2", 3, 2, "most_recent"), ("e4m3", 1, 1, "max"), ("e5m2", 2, 0, "max")],
)
def test_delayed_scaling_over_many_steps(device, format, length, margin, algorithm):
    history = ew.AmaxHistory(length=length, margin=margin, algorithm=algorithm)
    want = cast_reference.History(cast_reference.ELEMENTS[format][-1], length, margin, algorithm)
    calm = [[0.3], [0.01], [0.02], [0.7], [0.05]]
    # A step may have two casts or none. Tiny values make the multiplier overflow.
    for factors in [[0.0], [1.0], [90.0, 2.0], [], *calm, [torch.inf], [torch.nan], *calm, *[[1e-39]] * 5, [1.0]]:
        for factor in factors:
            x = draw(device, 3, 130) * factor
            got = ew.cast(x, format, history=history, transposed=True)
            assert_cast(got, x, format, multiplier=want.multiplier)
            want.record(x)
        assert_same_bits(history.amaxes, want.amaxes)
        history.update()
        want.update()
        assert_same_bits(history.multiplier, want.multiplier)


def test_a_history_is_saved_and_restored(device):
    history, x = ew.AmaxHistory(length=3), draw(device, 4, 8)
    history.update()
    with torch.inference_mode():
        ew.cast(x, "e5m2", history=history)
    history.update()
    ew.cast(x * 2, "e5m2", history=history)
    file, loaded = io.BytesIO(), ew.AmaxHistory(length=3)
    torch.save(history.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, copy.copy(history), copy.deepcopy(history), pickle.loads(pickle.dumps(history)), history):
        other.update()
        assert other.amaxes.tolist() == [0, x.abs().max().item(), 2 * x.abs().max().item()]
        assert_same_bits(ew.cast(x, "e5m2", history=other).scales, ew.cast(x * 2, "e5m2").scales)


def test_bad_histories():
    for options, message in (
        ({"length": 0}, "`length` is 0"),
        ({"margin": -1}, "`margin` is -1"),
        ({"algorithm": "mean"}, "`algorithm` is 'mean'"),
    ):
        with pytest.raises(ValueError, match=message):
            ew.AmaxHistory(**options)
    history = ew.AmaxHistory(length=2)
    with pytest.raises(ValueError, match=r"amaxes of shape \[1024\], but this history needs \[2\]"):
        history.load_state_dict(ew.AmaxHistory().state_dict())
    for multiplier in ("0.0", "inf", "nan"):
        with pytest.raises(ValueError, match=f"the multiplier {multiplier}"):
            history.load_state_dict(history.state_dict() | {"multiplier": torch.tensor(float(multiplier))})
    with pytest.raises(TypeError, match="`state` is of type NoneType"):
        history.load_state_dict(None)
    with pytest.raises(TypeError, match="`length` is True"):
        ew.AmaxHistory(length=True)
    ew.cast(torch.ones(2, 2), "e5m2", history=history)
    with pytest.raises(ValueError, match='has served casts to "e5m2"'):
        ew.cast(torch.ones(2, 2), history=history)


@pytest.mark.cuda
def test_a_graph_replays_casts_and_updates():
    def step(history):
        casts = ew.cast(x, history=history), ew.cast(x)
        history.update()
        return casts

    x, graph, captured, eager = draw("cuda", 130, 256), torch.cuda.CUDAGraph(), ew.AmaxHistory(), ew.AmaxHistory()
    step(captured), step(eager)
    with torch.cuda.graph(graph):
        results = step(captured)
    for _ in range(3):
        x *= 3
        graph.replay()
        for got, want in zip(results, step(eager), strict=True):
            assert_same_bits(got.data, want.data)
            assert_same_bits(got.scales, want.scales)


def assert_operand(got, x, format="e4m3", *, block_rows, **options):
    """`x` may be smaller than `got`, whose rest is not looked at."""
    codes, scales, *_ = cast_reference.cast(x, format, block=block_rows and (block_rows, 128), **options)
    assert got.block_rows == (block_rows or 128)
    assert got.data.data_ptr() % 16 == 0 and (got.data.stride(-2) % 16 == 0 or not got.data.numel())
    assert_same_bits(got.data[..., : x.shape[-2], : x.shape[-1]], codes)
    assert_same_bits(got.scales[..., : scales.shape[-2], : scales.shape[-1]], scales)


@pytest.mark.parametrize("block_rows", [None, 1, 128])
@pytest.mark.parametrize("shape", [(0, 16), (133, 24), (2, 144, 130)])
def test_operands(device, shape, block_rows):
    x = draw(device, *shape)
    options = {"block_rows": block_rows, "power_of_two": True}
    for stored in (x, x.mT.contiguous().mT):
        for rows, columns in ((True, True), (True, False), (False, True), (False, False)):
            got = cast_operand(stored, E5M2, rows=rows, columns=columns, **options)
            for side, wanted, values in zip(got, (rows, columns), (x, x.mT), strict=True):
                assert (side is not None) == wanted
                if wanted:
                    assert side.data.shape == values.shape
                    assert_operand(side, values, "e5m2", **options)


def new_history(device, length):
    return torch.zeros(HISTORY_HEADER + length, device=device)


def check_predicted(x, history, format="e4m3"):
    options = {"block_rows": None, "power_of_two": True}
    element = E4M3 if format == "e4m3" else E5M2
    plain, turned = cast_operand(x, element, rows=True, columns=True, history=history, **options)
    assert_operand(plain, x, format, **options)
    assert_operand(turned, x.mT, format, **options)


@pytest.mark.parametrize(("format", "length"), [memcheck("e4m3", 3), ("e5m2", 1), ("e4m3", 300)])
def test_a_history_predicts_from_its_last_magnitudes(device, format, length):
    history, seen, rate = new_history(device, length), [], 0.0
    x = draw(device, 2, 3, 136)
    x = x / x.abs().max()
    for factor in [1, 1, 1.25, 1, 0, 64, 1, 1, 1, 1, 1, 2**-20, 2**-20, 2**-20, 2**-20, 2**-20]:
        check_predicted(x * factor, history, format)
        if factor:
            # 448 and 57344 are both 1.75 times a power of two.
            binades = {math.ceil(math.log2(amax / 1.75)) for amax in (factor, max(seen[-length:], default=2**99))}
            rate = 0.75 * rate + 0.25 * (len(binades) == 1)
            seen.append(factor)
        assert history[:2].tolist() == [max(seen[-length:]), pytest.approx(rate)]


@pytest.mark.parametrize("garbage", [math.nan, math.inf, -math.inf, -3.0, 1e30, 1e-40])
def test_no_history_changes_a_bit(device, garbage):
    x = draw(device, 130, 136)
    for trusted in (False, True):
        history = torch.full((HISTORY_HEADER + 2,), garbage, device=device)
        if trusted:
            history[HIT_RATE] = 1
        for _ in range(5):
            check_predicted(x, history)
        assert history[EXPECTED] == x.abs().max() and history[HIT_RATE] > 0.4


def test_a_prediction_on_few_sms(small_gpu):
    """Each block has several tiles, and only one tile shows that the prediction is wrong."""
    x, history = draw(small_gpu, 1300, 400), new_history(small_gpu, 1)
    for _ in range(5):
        check_predicted(x, history)
    x[700, 3] = x.abs().max() * 16
    check_predicted(x, history)


def test_bad_histories_of_operands():
    x = draw("cpu", 4, 16)
    for block_rows, history, error, message in [
        (None, torch.zeros(3), ValueError, "`history` has 3 floats"),
        (None, torch.zeros(8)[::2], ValueError, "`history` has strides"),
        (None, torch.zeros(4).half(), TypeError, "`history` is"),
        (1, torch.zeros(4), ValueError, "`history` is given"),
    ]:
        with pytest.raises(error, match=message):
            cast_operand(x, E4M3, block_rows, **BOTH, history=history)


def check_groups(x, counts, gather, scaling, counts_type=torch.int32):
    rows, history = len(x) if gather is None else len(gather), None
    options = {"block_rows": 1 if scaling == "block" else None, "power_of_two": scaling == "delayed"}
    on_device = torch.tensor(counts, dtype=counts_type, device=x.device)
    if scaling == "delayed":
        history = new_history(x.device, 2)
    used = x[: sum(counts)]
    if gather is not None:
        used = torch.cat([x, torch.zeros_like(x[:1])])[gather[: sum(counts)].long()]
    padded = torch.cat([torch.nn.functional.pad(group, (0, 0, 0, -len(group) % 128)) for group in used.split(counts)])
    started = min(rows, len(counts))
    amax = float(cast_reference.amax(used.cpu().float().numpy()))
    # No prediction, the right one, and one that is wrong either way.
    for expected in (None,) if history is None else (None, amax, amax * 8, amax / 8):
        if expected is not None:
            history[EXPECTED], history[HIT_RATE] = expected, 1
        plain, turned = cast_operand(
            x, E4M3, rows=True, columns=True, history=history, counts=on_device, gather=gather, **options
        )
        assert plain.data.shape == (rows, x.shape[1])
        assert turned.data.shape == (x.shape[1], 128 * (started + (rows - started) // 128))
        assert_operand(plain, used, **options)
        assert_operand(turned, padded.mT, **options)
        assert history is None or history[EXPECTED] == amax


@pytest.mark.parametrize("scaling", ["block", "current", "delayed"])
@pytest.mark.parametrize(
    "counts", [memcheck([1, 7, 0, 33, 129, 128]), [0, 0, 0, 0], [16, 16, 16, 0], [2200, 3]], ids=str
)
def test_groups(device, counts, scaling):
    used = sum(counts)
    x = draw(device, used + 40, 136 if used < 1000 else 24)
    # An amax skips NaN, so huge values must stand guard too.
    x[used::2], x[used + 1 :: 2] = torch.nan, 1e30
    check_groups(x, counts, None, scaling, torch.int64)
    gather = torch.randint(-1, min(used, 50), (used + 9,), generator=torch.Generator().manual_seed(0)).int()
    gather[used:] = used + 1
    check_groups(x, counts, gather.to(device), scaling)


@pytest.mark.parametrize("scaling", ["block", "current", "delayed"])
def test_groups_of_no_rows(device, scaling):
    check_groups(draw(device, 0, 16), [0, 0], None, scaling)
    check_groups(draw(device, 5, 16), [0, 0], torch.zeros(0, dtype=torch.int32, device=device), scaling)


def test_a_gather_from_more_than_fits_in_l2(device):
    x = torch.empty(12000, 600, dtype=torch.bfloat16, device=device)
    x[::100] = draw(device, 120, 600)
    check_groups(x, [130, 20], torch.arange(150, dtype=torch.int32, device=device) % 120 * 100, "block")


def test_a_gather_never_reads_outside(device):
    x = draw(device, 4, 16)
    gather = torch.tensor([3, -1, 4, 2**31 - 1, -(2**31), 0], dtype=torch.int32, device=device)
    want = torch.cat([x[3:], x.new_zeros(4, 16), x[:1]])
    plain, turned = cast_operand(x, E4M3, 1, **BOTH, gather=gather)
    assert_operand(plain, want, block_rows=1)
    assert_operand(turned, want.mT, block_rows=1)


@pytest.mark.parametrize("counts", [[-1, 2], [3, 2]], ids=str)
def test_bad_counts(device, counts):
    x, counts = draw(device, 4, 16), torch.tensor(counts, device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match="`counts`"):
            cast_operand(x, E4M3, 1, **BOTH, counts=counts)
    else:
        # A GPU cannot report them without a wait, and writes nothing.
        assert all(side.scales.isnan().all() for side in cast_operand(x, E4M3, 1, **BOTH, counts=counts))
    with pytest.raises(ValueError, match="would cross its groups"):
        cast_operand(x, E4M3, 128, **BOTH, counts=counts)
