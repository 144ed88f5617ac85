"""FP8 weights for the tests, and the operations on them in float64."""

import torch
import torch.nn.functional as F

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from support import reference

E4M3 = torch.float8_e4m3fn


def random_blocks(generator, shape, block=(128, 128)):
    """Data and scales of weights that keep the size of their inputs. Scales differ enough for a wrong one to show."""
    *groups, outputs, inputs = shape
    data = (100 * torch.randn(shape, generator=generator)).clamp(-448, 448).to(E4M3)
    grid = (*groups, -(-outputs // block[0]), -(-inputs // block[1]))
    return data, 2 ** (2 * torch.rand(grid, generator=generator) - 1) / (100 * inputs**0.5)


def random_weight(data, *shape, block_rows=128, one_scale=False):
    values, scales = random_blocks(data.generator, shape, shape[-2:] if one_scale else (block_rows, 128))
    return ew.QuantizedWeight.fp8(values, scales, block_rows=block_rows).to(data.device)


def decode(data, scales, block=(128, 128)):
    """In float64, on the CPU. A dimension of `scales` whose size is 1 is shared."""
    scales = scales.detach().cpu().float().double()
    for dim in (-2, -1):
        if scales.shape[dim] > 1:
            scales = scales.repeat_interleave(block[dim], dim).narrow(dim, 0, data.shape[dim])
    return data.detach().cpu().float().double() * scales


def decoded(w):
    return decode(w.data, w.scales, (w.block_rows, 128)) if isinstance(w, ew.QuantizedWeight) else w.cpu().double()


def cast_rows(x):
    """DeepEP's cast, on the CPU: the codes, and a scale for each 128 of a row."""
    blocks = F.pad(x.cpu().float(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    amax = blocks.abs().amax(dim=-1, keepdim=True).clamp(min=1e-4)
    codes = (blocks * (torch.full_like(amax, 448) / amax)).to(E4M3)
    return codes.flatten(-2)[..., : x.shape[-1]].contiguous(), amax[..., 0] * (1 / 448)


def as_multiplied(x, like, casts=True):
    """What stands for `x` in a GEMM on `like`'s device: DeepEP's cast of it, where activations are cast."""
    x = x.detach().cpu()
    if not (casts and multiplies_fp8(like)):
        return x.double()
    codes, scales = cast_rows(x.to(like.dtype))
    return codes.float().double() * scales.double().repeat_interleave(128, -1)[..., : x.shape[-1]]


def experts(
    x,
    ids,
    topk_weights,
    gate_up,
    down,
    activation="swiglu",
    interleaved=False,
    gate_up_bias=None,
    down_bias=None,
    casts=(True, True),
    terms=None,
    activated=None,
):
    """`casts` says which of the two GEMMs take FP8 activations, on a device that multiplies FP8.

    `terms` are what LoRA adds to the two weights. Their activations are never cast.
    `activated`, [T, k, I], is what the down GEMM takes in place of the activations that are computed here.
    """

    def adapted(index, e, rows):
        return 0 if terms is None else rows.detach().cpu().double() @ terms[index][e].cpu().double().T

    rows, gate_up, down = as_multiplied(x, x, casts[0]), decoded(gate_up), decoded(down)
    ids, topk_weights, y = ids.cpu(), topk_weights.detach().cpu().double(), torch.zeros(x.shape, dtype=torch.float64)
    for e in range(len(down)):
        token, slot = (ids == e).nonzero().unbind(1)
        h = rows[token] @ gate_up[e].T + (0 if gate_up_bias is None else gate_up_bias[e].cpu().double())
        h = reference.activate(h + adapted(0, e, x.cpu()[token]), activation, interleaved)
        h = h if activated is None else activated.cpu()[token, slot]
        h = as_multiplied(h, x, casts[1]) @ down[e].T + adapted(1, e, h)
        h = h + (0 if down_bias is None else down_bias[e].cpu().double())
        y.index_add_(0, token, h * topk_weights[token, slot, None])
    return y


def assert_matches(got, want):
    """Where activations are cast, a rounding that flips between the two GEMMs moves a value by an FP8 step."""
    slack = 2**-3 / reference.TOLERANCE[got.dtype] if multiplies_fp8(got) else 1
    reference.assert_matches(got, want, slack)


def assert_gemm(got, gemm, x, w, *counts, bias=None, use="fp8"):
    """FP8 tensor cores keep only about 14 bits of their sums within a block. `use` is as for `multiplies_fp8`."""
    rows, w = as_multiplied(x, x, multiplies_fp8(x, use)), decoded(w)
    want = gemm(rows, w, *counts, bias)
    magnitude = gemm(rows.abs(), w.abs(), *counts, None if bias is None else bias.abs())
    share = 2**-11 if multiplies_fp8(x, use) else 2**-18
    reference.assert_within(got, want, torch.finfo(got.dtype).eps * want.abs() + share * magnitude)
