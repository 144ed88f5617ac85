"""The GEMMs of training: gathered rows, the pre-activation, FP8 operands and weight gradients."""

import math

import pytest
import torch

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from support import reference
from support.problems import BF16, DEVICES_AND_DTYPES, F16, F32, Data, embedded, memcheck
from support.steps import Scaled, cast_operand, gemm, wgrad

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RAGGED = [1, 7, 33, 129, 64, 300]
COUNTS = [[0, 0, 0, 0], memcheck([16, 16, 16, 0]), RAGGED, None]
SWIGLU, RELU2 = ("swiglu", None, None), ("relu2", None, None)
ACTIVATIONS = [(SWIGLU, False), (("swiglu_oai", None, None), True), (("geglu", 1.5, None), False), (RELU2, False)]
ACTIVATIONS += [(("situ", 2.0, 1.5), False), (("sreglu", None, None), True)]
ACTIVATIONS += [(("silu", None, None), False), (("gelu", None, None), False)]
TOKENS = 50


@pytest.fixture(params=[pytest.param(each.values, marks=each.marks, id=each.id) for each in DEVICES_AND_DTYPES])
def data(request):
    return Data(*request.param)


@pytest.fixture
def hopper(device):
    """The CPU decodes FP8 rows, and so stands in for Hopper."""
    if device == "cuda":
        skip_unless_hopper(device)
    return device


def skip_unless_hopper(device):
    if not multiplies_fp8(torch.empty(0, device=device), "training"):
        pytest.skip("needs Hopper")


class Groups:
    """Rows in groups, and five more that none owns. Without counts, one group has them all."""

    def __init__(self, data, counts):
        self.data, self.sizes = data, [141] if counts is None else counts
        self.counts = None if counts is None else torch.tensor(counts, dtype=torch.int32, device=data.device)
        self.shape = () if counts is None else (len(counts),)
        self.used = sum(self.sizes)
        self.rows = self.used + (0 if counts is None else 5)

    def gather(self):
        """No row names token 0, and the rows that no group owns name no token at all."""
        gather = torch.randint(1, TOKENS, (self.rows,), generator=self.data.generator, dtype=torch.int32)
        gather[self.used :] = 2**30
        return gather.to(self.data.device)

    def operand(self, make, width, gather):
        """Rows from `make`, with NaN wherever nothing may be read."""
        rows = make(self.rows if gather is None else TOKENS, width)
        values = rows.data if isinstance(rows, Scaled) else rows
        values.view(torch.uint8)[slice(self.used, None) if gather is None else 0] = 0xFF
        return rows

    def split(self, rows, gather=None):
        rows = exact(rows)
        return (rows[: self.used] if gather is None else rows[gather[: self.used].cpu().long()]).split(self.sizes)


def exact(operand):
    """An operand's values in float64, on the CPU."""
    if not isinstance(operand, Scaled):
        return operand.cpu().double()
    values, scales = operand.data.cpu().double(), operand.scales.cpu().double()
    for dim, block in ((-2, operand.block_rows), (-1, 128)):
        if scales.shape[dim] > 1:
            scales = scales.index_select(dim, torch.arange(values.shape[dim]) // block)
    return values * scales


def scaled(data, *shape, block_rows, element=E4M3, size=1.0):
    """FP8 values of about `size`, whose scales all differ. Without `block_rows` they have one scale."""
    *groups, rows, cols = shape
    blocks = [1] * len(shape) if block_rows is None else [*groups, -(-rows // block_rows), -(-cols // 128)]
    scales = size / 64 * 2 ** (2 * torch.rand(blocks, generator=data.generator) - 1)
    values = (64 * torch.randn(shape, generator=data.generator)).clamp(-448, 448).to(element)
    return Scaled(values.to(data.device), scales.to(data.device), block_rows or 128)


def fp8_weights(data, *shape, block_rows=128):
    return scaled(data, *shape, block_rows=block_rows, size=shape[-1] ** -0.5)


def lossless(data):
    """Makes rows that a cast to E4M3 in blocks leaves as they are, so every back end multiplies the same values."""

    def make(rows, cols):
        values = (128 * torch.randn(rows, cols, generator=data.generator)).clamp(-448, 448).to(E4M3).float()
        values[:, 3::128] = 448
        return (values / 256).to(data.dtype).to(data.device)

    return make


def assert_rounded(got, want, error):
    kind = torch.finfo(got.dtype)
    reference.assert_within(got, want, kind.eps * (want.abs() + kind.smallest_normal) + error)


def check_gemm(groups, x, w, *, gather=None, biased=False, activation=None, interleaved=False):
    data, weights = groups.data, exact(w)
    outputs, inputs = weights.shape[-2:]
    bias = data.normal(*groups.shape, outputs) if biased else None
    pre_activation = (
        torch.full((groups.rows, outputs), math.nan, dtype=data.dtype, device=data.device) if activation else None
    )
    options = {"gather": gather, "bias": bias, "activation": activation, "interleaved": interleaved}
    got = gemm(x, w, groups.counts, data.dtype, pre_activation=pre_activation, **options)
    assert (len(got), got.dtype) == (groups.rows, data.dtype)
    rest = got[groups.used :]
    assert (rest == 0 if gather is None else rest.isnan()).all()

    biases = (exact(bias) if biased else weights.new_zeros(*groups.shape, outputs)).view(-1, outputs)
    parts = list(zip(groups.split(x, gather), weights.reshape(-1, outputs, inputs), biases, strict=True))
    want = torch.cat([rows @ matrix.T + offset for rows, matrix, offset in parts])
    # Hopper's FP8 tensor cores keep about 14 bits of the sum of each 128 products.
    error = 2**-11 if isinstance(w, Scaled) and multiplies_fp8(got) else 2**-18
    error *= torch.cat([rows.abs() @ matrix.abs().T + offset.abs() for rows, matrix, offset in parts])
    if activation:
        assert_rounded(pre_activation[: groups.used], want, error)
        assert pre_activation[groups.used :].isnan().all()
        reference.assert_same_bits(gemm(x, w, groups.counts, data.dtype, **options), got)
        kind, limit, alpha = activation
        # An activation's slope is below 1.2 times one more than its other input, and that of relu2 is twice its input.
        if activation == RELU2:
            error = error * (2 * want.abs() + error)
        elif kind in reference.UNGATED:
            error = 1.2 * error
        else:
            halves = (lambda y: (y[:, 0::2], y[:, 1::2])) if interleaved else (lambda y: y.chunk(2, dim=1))
            (gate, up), (gate_error, up_error) = halves(want.abs()), halves(error)
            error = 1.2 * ((1 + up) * gate_error + (1 + gate) * up_error)
            # The square in sreglu multiplies both slopes by up to twice the gate.
            error = error * 2 * (gate + gate_error) if kind == "sreglu" else error
        want = reference.activate(want, ew.Activation(kind, limit=limit, alpha=alpha), interleaved)
    assert_rounded(got[: groups.used], want, error)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_spare_rows_leave_a_batch_invariant_rows_bits_on_the_cpu(dtype):
    data = Data("cpu", dtype)
    x, w = data.normal(400, 1040), data.normal(40, 1040)
    want = gemm(x, w, None, F32, batch_invariant=True)
    assert_rounded(want, exact(x) @ exact(w).T, 2**-18 * exact(x).abs() @ exact(w).abs().T)
    for rows in (1, 2, 5, 10, 11, 17, 193):
        reference.assert_same_bits(gemm(x[:rows], w, None, F32, batch_invariant=True), want[:rows])


@pytest.mark.parametrize("counts", COUNTS, ids=str)
@pytest.mark.parametrize(("N", "K", "transposed"), [(8, 72, False), (264, 136, True), (72, 520, False)])
def test_gathered_rows(data, counts, N, K, transposed):
    groups = Groups(data, counts)
    gather, w = groups.gather(), data.weights(*groups.shape, N, K, transposed=transposed)
    check_gemm(groups, groups.operand(data.normal, K, gather), w, gather=gather, biased=transposed)


@pytest.mark.parametrize(("activation", "interleaved"), ACTIVATIONS)
@pytest.mark.parametrize(("counts", "N"), [memcheck([16, 3, 0, 17], 16), (RAGGED, 272), (None, 528)], ids=str)
def test_pre_activation(data, activation, interleaved, counts, N):
    groups = Groups(data, counts)
    gather, w = groups.gather(), data.weights(*groups.shape, N, 72, transposed=N == 528)
    x = groups.operand(data.normal, 72, gather)
    check_gemm(groups, x, w, gather=gather, biased=True, activation=activation, interleaved=interleaved)


@pytest.mark.parametrize("counts", COUNTS, ids=str)
@pytest.mark.parametrize(("N", "K", "block_rows"), [(8, 16, 128), (264, 144, 128), (72, 528, 32), (136, 272, None)])
def test_fp8_weights(data, counts, N, K, block_rows):
    groups = Groups(data, counts)
    w = fp8_weights(data, *groups.shape, N, K, block_rows=block_rows)
    check_gemm(groups, groups.operand(lossless(data), K, None), w, biased=N == 72)


@pytest.mark.parametrize(("activation", "interleaved"), ACTIVATIONS)
def test_fp8_weights_with_an_activation(data, activation, interleaved):
    groups = Groups(data, RAGGED)
    gather, w = groups.gather(), fp8_weights(data, *groups.shape, 288, 144)
    x = groups.operand(lossless(data), 144, gather)
    check_gemm(groups, x, w, gather=gather, biased=True, activation=activation, interleaved=interleaved)


def test_fp8_weights_with_long_rows(device):
    groups = Groups(data := Data(device), [2, 13])
    check_gemm(groups, groups.operand(lossless(data), 4368, None), fp8_weights(data, 2, 136, 4368))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("K", [16, 128])
def test_every_fp8_code(data, rows, K):
    codes = torch.zeros(256, K, dtype=torch.uint8)
    codes[range(256), torch.arange(256) % K] = torch.arange(256, dtype=torch.uint8)
    w = Scaled(codes.view(E4M3).to(data.device), torch.full((2, 1), 0.5, device=data.device), 128)
    got = gemm(torch.full((rows, K), 1.75, dtype=data.dtype, device=data.device), w, None, data.dtype)
    want = 1.75 * exact(w).sum(dim=1).expand(rows, -1)
    torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=0, equal_nan=True)


def test_gemms_on_few_sms(small_gpu):
    groups = Groups(data := Data(small_gpu), RAGGED)
    gather = groups.gather()
    x = groups.operand(lossless(data), 272, gather)
    for w in (data.weights(6, 544, 272), fp8_weights(data, 6, 544, 272)):
        check_gemm(groups, x, w, gather=gather)
        check_gemm(groups, x, w, gather=gather, activation=SWIGLU)


def gradient_problem(data, counts, N, K, side=None, transposed=False):
    groups = Groups(data, counts)
    gathers = {f"gather_{name}": groups.gather() if side == name else None for name in ("grads", "inputs")}
    grads = groups.operand(data.normal, N, gathers["gather_grads"])
    inputs = groups.operand(data.normal, K, gathers["gather_inputs"])
    like = data.weights(*groups.shape, N, K, transposed=transposed)
    return groups, {"grads": grads, "inputs": inputs, "counts": groups.counts, "like": like, **gathers}


def assert_gradient(got, like, grads, inputs, precision):
    """`grads` and `inputs` hold each group's rows. An empty group's bound is zero."""
    assert (got.dtype, got.stride()) == (like.dtype, like.stride())
    parts = list(zip(grads, inputs, strict=True))
    want = torch.stack([left.T @ right for left, right in parts]).view(like.shape)
    magnitude = torch.stack([left.abs().T @ right.abs() for left, right in parts]).view(like.shape)
    assert_rounded(got, want, precision * magnitude)
    assert (got.cpu()[magnitude == 0] == 0).all()


def check_gradient(groups, problem):
    sides = [groups.split(problem[name], problem[f"gather_{name}"]) for name in ("grads", "inputs")]
    assert_gradient(wgrad(**problem), problem["like"], *sides, 2**-18)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("side", [None, "grads", "inputs"])
@pytest.mark.parametrize("counts", COUNTS, ids=str)
def test_weight_gradient(data, counts, side, transposed):
    check_gradient(*gradient_problem(data, counts, 136, 72, side, transposed))


@pytest.mark.parametrize(("side", "transposed"), [("grads", False), ("inputs", False), ("grads", True)])
@pytest.mark.parametrize(("N", "K"), [memcheck(8, 8), (8, 520), (520, 8), (264, 520)])
def test_weight_gradient_shapes(device, N, K, side, transposed):
    check_gradient(*gradient_problem(Data(device), [65, 0, 1027], N, K, side, transposed))


def test_weight_gradient_on_few_sms(small_gpu):
    for side in (None, "grads", "inputs"):
        check_gradient(*gradient_problem(Data(small_gpu), RAGGED, 264, 520, side))


@pytest.mark.memcheck
@pytest.mark.parametrize("groups", [(), (3,)])
def test_weight_gradient_of_no_rows(device, groups):
    data = Data(device)
    counts = torch.zeros(groups, dtype=torch.int64, device=device) if groups else None
    assert (wgrad(data.normal(0, 8), data.normal(0, 72), counts, data.normal(*groups, 8, 72)) == 0).all()


def test_weight_gradient_of_slices(device):
    groups, problem = gradient_problem(Data(device), RAGGED, 72, 136, "inputs")
    check_gradient(groups, problem | {name: embedded(problem[name]) for name in ("grads", "inputs")})


@pytest.mark.parametrize("side", [None, "grads", "inputs"])
def test_nan_stays_in_its_group(data, side):
    _, problem = gradient_problem(data, RAGGED, 72, 136, side)
    want, spoilt = wgrad(**problem), slice(8, 41)
    for name in ("grads", "inputs"):
        if name == side:
            problem[f"gather_{name}"][spoilt] = 0
        else:
            problem[name][spoilt] = math.nan
    got, others = wgrad(**problem), [0, 1, 3, 4, 5]
    assert got[2].isnan().all()
    reference.assert_same_bits(got[others], want[others])


@pytest.mark.cpu
def test_threads_leave_the_bits_alone():
    groups, problem = gradient_problem(data := Data("cpu", F32), [3, 290], 264, 528, "grads")
    w, before, results = fp8_weights(data, 2, 264, 528), torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            results.append((wgrad(**problem), gemm(problem["inputs"], w, groups.counts, F32)))
    finally:
        torch.set_num_threads(before)
    for got, want in zip(*results, strict=True):
        reference.assert_same_bits(got, want)


@pytest.mark.cpu
@pytest.mark.parametrize("index", [-1, TOKENS])
def test_a_gather_out_of_range(index):
    _, problem = gradient_problem(Data("cpu"), [4, 4], 8, 8, "inputs")
    problem["gather_inputs"][6] = index
    message = f"`gather` is {index} for row 6, but must be at least 0 and below {TOKENS}"
    with pytest.raises(ValueError, match=message):
        wgrad(**problem)
    with pytest.raises(ValueError, match=message):
        gemm(problem["inputs"], problem["like"], problem["counts"], BF16, gather=problem["gather_inputs"])


def fp8_rows(data, block_rows, element=E4M3):
    return lambda *shape: scaled(data, *shape, block_rows=block_rows, element=element)._replace(block_rows=1)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("element", [E4M3, E5M2])
@pytest.mark.parametrize("blocks", [True, False])
@pytest.mark.parametrize("counts", COUNTS, ids=str)
def test_fp8_rows(hopper, dtype, element, blocks, counts):
    groups = Groups(data := Data(hopper, dtype), counts)
    for N, K, gather in [(264, 144, None), (136, 528, groups.gather())]:
        x = groups.operand(fp8_rows(data, 1 if blocks else None, element), K, gather)
        w = fp8_weights(data, *groups.shape, N, K, block_rows=128 if blocks else None)
        check_gemm(groups, x, w, gather=gather, biased=gather is None)


@pytest.mark.parametrize(("activation", "interleaved"), ACTIVATIONS)
@pytest.mark.parametrize(("counts", "N"), [memcheck([16, 3, 0, 17], 32), (RAGGED, 544), (None, 512)], ids=str)
def test_fp8_rows_with_an_activation_and_a_cast(hopper, activation, interleaved, counts, N):
    groups = Groups(data := Data(hopper), counts)
    gather, w = groups.gather(), fp8_weights(data, *groups.shape, N, 272)
    x = groups.operand(fp8_rows(data, 1), 272, gather)
    options = {"gather": gather, "activation": activation, "interleaved": interleaved}
    check_gemm(groups, x, w, biased=True, **options)

    pre_activation = torch.zeros(3, groups.rows, N, dtype=BF16, device=hopper)
    uncast = gemm(x, w, groups.counts, BF16, pre_activation=pre_activation[2], **options)[: groups.used]
    for power_of_two in (False, True):
        got = gemm(
            x, w, groups.counts, BF16, pre_activation=pre_activation[int(power_of_two)], cast=power_of_two, **options
        )
        want, _ = cast_operand(uncast.cpu(), E4M3, 1, rows=True, columns=False, power_of_two=power_of_two)
        reference.assert_same_bits(got.scales[: groups.used].cpu(), want.scales)
        reference.assert_same_bits(got.data[: groups.used].cpu().float(), want.data.float())
        reference.assert_same_bits(pre_activation[int(power_of_two)], pre_activation[2])


def check_fp8_gradient(data, counts, N, K, element, block_rows, transposed):
    groups, problem = gradient_problem(data, counts, N, K, "inputs", transposed)
    options = {"rows": False, "columns": True, "power_of_two": False, "counts": groups.counts}
    # Rows of very different sizes give each block a scale of its own.
    grads = problem["grads"] * 2 ** data.normal(groups.rows, 1) * 2 ** data.normal(N)
    _, grads = cast_operand(grads, element, block_rows, **options)
    _, inputs = cast_operand(problem["inputs"], E4M3, block_rows, gather=problem["gather_inputs"], **options)
    starts = torch.tensor([0, *(-(-size // 128) * 128 for size in groups.sizes)]).cumsum(0)[:-1].tolist()
    sides = [
        [rows[start : start + size] for start, size in zip(starts, groups.sizes, strict=True)]
        for rows in (exact(grads).T, exact(inputs).T)
    ]
    assert_gradient(wgrad(grads, inputs, groups.counts, problem["like"]), problem["like"], *sides, 2**-11)


@pytest.mark.parametrize(("dtype", "transposed"), [(BF16, False), (F16, True)])
@pytest.mark.parametrize(("element", "block_rows"), [(E4M3, 1), (E5M2, 1), (E5M2, None)])
@pytest.mark.parametrize("counts", COUNTS, ids=str)
def test_fp8_weight_gradient(hopper, dtype, transposed, element, block_rows, counts):
    for N, K in [(16, 144), (528, 272)]:
        check_fp8_gradient(Data(hopper, dtype), counts, N, K, element, block_rows, transposed)


def test_fp8_operands_on_few_sms(small_gpu):
    skip_unless_hopper(small_gpu)
    groups = Groups(data := Data(small_gpu), RAGGED)
    check_gemm(groups, groups.operand(fp8_rows(data, 1, E5M2), 528, None), fp8_weights(data, 6, 264, 528))
    check_fp8_gradient(data, RAGGED, 272, 528, E4M3, 1, False)
