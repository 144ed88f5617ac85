"""`ew.experts` against float64."""

import itertools
import math

import pytest
import torch

import expertway as ew
from support import reference
from support.problems import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    HALVES,
    Data,
    assert_margins_untouched,
    check_layer,
    embedded,
    memcheck,
)
from support.reference import assert_matches, assert_same_bits

# Token counts that give the default layer 3 rows per expert, 7 and 200: the three kinds of plan.
FEW_AND_MANY = [pytest.param(9, id="small_m"), pytest.param(21, id="few"), pytest.param(600, id="many")]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("T", "H", "I", "E", "k"),
    [
        memcheck(1, 8, 8, 1, 1),
        (5, 8, 264, 3, 2),
        (300, 264, 8, 3, 2),
        (700, 8, 8, 2, 2),
        (1, 2048, 768, 8, 8),
        (16, 2688, 232, 4, 2),
        (300, 2880, 360, 4, 4),
        (3, 6144, 200, 3, 2),
        (2, 72, 4104, 3, 2),
        (130, 64, 64, 4, 1),
        (130, 128, 128, 4, 3),
        (130, 56, 120, 4, 3),
        (70, 72, 40, 512, 10),
        (70, 72, 40, 512, 16),
        (1, 24, 16, 2048, 32),
        (400, 24, 16, 2048, 32),
        (33, 40, 24, 33, 31),
    ],
)
def test_shapes(device, dtype, T, H, I, E, k):
    check_layer(Data(device, dtype).layer(T, H, I, E, k))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "counts",
    [
        memcheck([1, 7, 33, 129]),
        [16, 16, 16, 0],
        [0, 0, 5, 0, 0],
        memcheck([0, 177, 0, 353, 176, 352, 16, 17]),
        [5700, 1, 0, 40],
        [2] * 100 + [3300],
        [1] * 60 + [600, 31, 32, 33],
        [rows + step for rows in range(16, 369, 16) for step in (-1, 0, 1)],
    ],
    ids=lambda counts: f"{len(counts)}experts-{sum(counts)}rows",
)
def test_rows_per_expert(device, counts, transposed):
    check_layer(Data(device).layer(counts=counts, H=264, I=136, transposed=transposed))


@pytest.mark.parametrize("rows", range(16, 193, 16))
def test_every_row_tile(device, rows):
    check_layer(Data(device).layer(counts=[rows, rows - 15, rows - 1, rows], k=1))


@pytest.mark.parametrize(("T", "E"), [(40, 96), (200, 96), (4000, 24)], ids=["small_m", "few", "many"])
def test_more_tiles_than_blocks(device, T, E):
    check_layer(Data(device).layer(T, 520, 328, E, 4))


@pytest.mark.parametrize("slots", [512, 513, memcheck(1025), 4097, 8192, 8193, memcheck(16385), 32769, 70001])
@pytest.mark.parametrize("E", [37, 1100])
def test_sort_sizes(device, slots, E):
    data = Data(device)
    layer = data.layer(H=8, I=16, E=E)
    ids = torch.randint(-1, E + 1, (slots, 1), generator=data.generator).to(device)
    check_layer(layer | data.tokens(ids, 8) | {"down_bias": data.normal(E, 8)})


def activation_cases():
    """The whole matrix on the CPU. A GPU compiles a kernel for each case, so it gets a quarter that has every pair."""
    flags = itertools.product([False, True], repeat=4)
    for (n, name), (interleaved, transposed, biases, half) in itertools.product(enumerate(ACTIVATIONS), flags):
        if interleaved and name in reference.UNGATED:
            continue
        case = (name, interleaved, transposed, biases, F16 if half else BF16)
        label = f"{name}{'-interleaved' * interleaved}{'-transposed' * transposed}{'-biases' * biases}"
        label += "-f16" if half else "-bf16"
        yield pytest.param("cpu", *case, marks=pytest.mark.cpu, id=f"cpu-{label}")
        if half == (interleaved + transposed + n) % 2 and biases == (transposed + interleaved * n + n // 2) % 2:
            marks = [pytest.mark.cuda] + [pytest.mark.memcheck] * (name in ("swiglu_oai", "relu2"))
            yield pytest.param("cuda", *case, marks=marks, id=f"cuda-{label}")


@pytest.mark.parametrize(("where", "name", "interleaved", "transposed", "biases", "dtype"), list(activation_cases()))
def test_activations(where, name, interleaved, transposed, biases, dtype):
    options = {"activation": ACTIVATIONS[name], "interleaved": interleaved, "transposed": transposed, "biases": biases}
    # A gain of 17 takes gates and ups past +-50, far beyond every clamp.
    for T, gain in itertools.product((9, 21, 600), (1.0, 17.0)):
        check_layer(Data(where, dtype).layer(T, gain=gain, **options))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_curves(device, name):
    """Identity weights expose each value of the activation, where sums would hide a slightly different curve."""
    values = torch.cat([torch.linspace(-8, 8, 60), torch.tensor([-50, -20, 20, 50])])
    x = torch.cartesian_prod(values, values).view(-1, 8, 2).transpose(1, 2).reshape(-1, 16).to(F16)
    eye = torch.eye(16, dtype=F16, device=device)[None]
    gate_up, inputs = (eye[:, :8], x[:, :8]) if name in reference.UNGATED else (eye, x)
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=device)
    got = ew.experts(x.to(device), ids, ids + 1.0, gate_up, eye[:, :, :8], activation=ACTIVATIONS[name])
    want = reference.activate(inputs.double(), ACTIVATIONS[name])
    # The second term allows for a sigmoid built on the hardware's tanh, which is good to 2^-11 of its range.
    scale = (x[:, :8].double().abs() * (1 + x[:, 8:].double().abs())).clamp(min=2**-12)
    reference.assert_within(got[:, :8], want, 2**-9 * want.abs() + 2**-11 * scale)


@pytest.mark.cpu
@pytest.mark.parametrize("T", FEW_AND_MANY)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_float32_on_the_cpu(T, transposed, name):
    check_layer(Data("cpu", F32).layer(T, activation=ACTIVATIONS[name], transposed=transposed, biases=True))


@pytest.mark.parametrize("T", FEW_AND_MANY)
def test_bf16_beyond_the_range_of_fp16(device, T):
    layer = Data(device).layer(T)
    check_layer(layer | {"x": layer["x"] * 2**20, "down": layer["down"] * 2**-30})


@pytest.mark.parametrize("T", FEW_AND_MANY)
@pytest.mark.parametrize("name", ["gate_up", "down"])
def test_one_weight_transposed_and_one_bias(device, T, name):
    layer = Data(device).layer(T, biases=True)
    check_layer(layer | {name: layer[name].mT.contiguous().mT, f"{name}_bias": None})


@pytest.mark.memcheck
@pytest.mark.parametrize("T", FEW_AND_MANY)
@pytest.mark.parametrize(("ids", "floats"), [(torch.int32, BF16), (torch.int64, F16), (torch.int32, F32)], ids=str)
def test_types_of_small_operands(device, T, ids, floats):
    layer = Data(device).layer(T, biases=True)
    layer |= {name: layer[name].to(floats) for name in ("topk_weights", "gate_up_bias", "down_bias")}
    check_layer(layer | {"ids": layer["ids"].to(ids)})


@pytest.mark.memcheck
@pytest.mark.parametrize("T", FEW_AND_MANY)
@pytest.mark.parametrize("transposed", [False, True])
def test_slices_of_larger_tensors(device, T, transposed):
    layer = Data(device).layer(T, transposed=transposed, biases=True)
    sliced = layer | {name: embedded(layer[name]) for name in ("x", "gate_up", "down", "gate_up_bias", "down_bias")}
    out = embedded(torch.empty_like(layer["x"]), margin=16)
    assert ew.experts(**sliced, out=out) is out
    assert_matches(out, reference.experts(**layer))
    assert_margins_untouched(out)


def test_awkward_small_operands(device):
    layer = Data(device).layer(biases=True)
    want = check_layer(layer)
    for name in ("x", "ids", "topk_weights", "gate_up_bias", "down_bias"):
        tensor = layer[name]
        shifted = tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)
        for awkward in (shifted, tensor.T.contiguous().T, tensor.repeat_interleave(2, dim=1)[:, ::2]):
            assert_same_bits(ew.experts(**layer | {name: awkward}), want)
    check_layer(layer | {name: layer[name][:1].expand_as(layer[name]) for name in ("x", "ids", "down_bias")})


@pytest.mark.memcheck
def test_no_tokens(device):
    got = ew.experts(**Data(device).layer(T=0))
    assert (got.shape, got.dtype) == ((0, 136), BF16)


@pytest.mark.memcheck
@pytest.mark.parametrize("T", FEW_AND_MANY)
def test_no_expert_gets_a_row(device, T):
    layer = Data(device).layer(T, biases=True)
    assert not check_layer(layer | {"ids": torch.full_like(layer["ids"], -1)}).any()


@pytest.mark.parametrize("T", [memcheck(9), 600, 9000])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_negative_ids_and_e_are_skipped(device, T, dtype):
    layer = Data(device).layer(T, H=40, I=24, k=3, biases=True)
    ids, limits = layer["ids"].to(dtype), torch.iinfo(dtype)
    # The last two look like ids 1 and 2 to anything that drops high bits.
    for token, bad in enumerate([-1, 6, -2, limits.min, 1 - 2**16, 2 - 2 ** (limits.bits // 2)]):
        ids[token::7, token % 3] = bad
    ids[6] = 6
    topk_weights = layer["topk_weights"].masked_fill((ids < 0) | (ids >= 6), math.nan)
    assert not check_layer(layer | {"ids": ids, "topk_weights": topk_weights})[6].any()


@pytest.mark.parametrize(("T", "k"), [(1, 8), memcheck(9, 32), (600, 8)])
def test_repeated_ids_count_each_time(device, T, k):
    data = Data(device)
    layer = data.layer(biases=True)
    check_layer(layer | data.tokens(torch.full((T, k), 5, device=device), 136))


@pytest.mark.parametrize("T", FEW_AND_MANY)
@pytest.mark.parametrize(
    "name", ["swiglu", "swiglu_limit", "swiglu_post_clamp", "swiglu_oai", "relu2", "situ", "sreglu", "gelu"]
)
def test_a_nan_token_affects_only_itself(device, T, name):
    layer = Data(device).layer(T, activation=ACTIVATIONS[name])
    want = ew.experts(**layer)
    for token in (0, 4, T - 1):
        x = layer["x"].clone()
        x[token] = math.nan
        got = ew.experts(**layer | {"x": x})
        assert got[token].isnan().all()
        got[token] = want[token]
        assert_same_bits(got, want)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [3, 20, 200])
def test_idle_experts_may_hold_nan(device, rows, transposed):
    layer = Data(device).layer(counts=[0, rows, 0, rows, 0], transposed=transposed, biases=True)
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        layer[name][::2] = math.nan
    check_layer(layer)


SIZES = [(1, 2048, 256, 8, 4), (9, 136, 72, 6, 2), (21, 136, 72, 6, 2), (600, 136, 72, 6, 2), (5000, 72, 40, 70, 4)]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_stale_memory_changes_no_bit(device, memory, size):
    layer = Data(device).layer(*size)
    layer["ids"][::3, 0] = -1
    want = check_layer(layer)
    for memory.byte in (0x00, 0x01, 0x7F):
        assert_same_bits(ew.experts(**layer), want)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_a_hundred_runs_give_the_same_bits(device, size):
    layer = Data(device).layer(*size)
    runs = torch.stack([ew.experts(**layer) for _ in range(100)])
    assert_same_bits(runs, runs[0].expand_as(runs))


@pytest.mark.parametrize("size", [*SIZES, (40, 520, 328, 96, 4), (2000, 520, 328, 8, 4)], ids=str)
def test_small_gpus(small_gpu, size):
    check_layer(Data(small_gpu).layer(*size))


@pytest.mark.cpu
@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_thread_counts(monkeypatch, threads, size):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check_layer(Data("cpu").layer(*size))


@pytest.mark.parametrize("T", [1, 16, 1024, 8192])
def test_scratch_is_bounded(device, memory, T):
    H, I, k = (2048, 768, 8) if device == "cuda" else (1024, 8, 8)
    ew.experts(**Data(device).layer(T, H, I, 8, k))
    index_bytes = 32
    assert memory.scratch_bytes <= T * k * (2 * (H + I) + index_bytes) + 32 * 2**20
