"""A step of FP8 training in float64, with the same casts and roundings. An operand is a list of each expert's part."""

import torch
import torch.nn.functional as F

from support import reference

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROWS, COLUMNS, SQUARES = (1, 128), (128, 1), (128, 128)


class Casts:
    def __init__(self, dtype, of_activations, scaling, power_of_two, gradients, margin=0):
        self.dtype, self.of_activations, self.scaling, self.power_of_two = dtype, of_activations, scaling, power_of_two
        self.gradients, self.margin, self.amaxes = gradients, margin, {}

    def __call__(self, role, parts, block):
        parts = [part.to(self.dtype).float() for part in parts]
        if block != SQUARES and not self.of_activations:
            return [part.double() for part in parts]
        element = self.gradients if role.endswith("grads") else E4M3
        self.amaxes[role] = torch.cat(parts).abs().max()
        return [self._round_trip(role, part, element, block) for part in parts]

    def _round_trip(self, role, x, element, block):
        largest = torch.tensor(torch.finfo(element).max)
        amax = _block_amax(x, *block) if self.scaling == "block" else self.amaxes[role]
        scale = torch.where(amax > 0, largest / 2**self.margin / amax, 1)
        if self.power_of_two:
            scale = 2 ** scale.double().log2().floor().float()
        return (x * scale).clamp(-largest, largest).to(element).double() / scale


def _block_amax(x, height, width):
    padded = F.pad(x.abs(), (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    blocks = padded.view(len(padded) // height, height, padded.shape[1] // width, width)
    return blocks.amax((1, 3), keepdim=True).expand_as(blocks).reshape(padded.shape)[: len(x), : x.shape[1]]


def _products(rows, weights, biases=None):
    results = [x @ w.T for x, w in zip(rows, weights, strict=True)]
    return results if biases is None else [y + bias for y, bias in zip(results, biases, strict=True)]


def _weight_gradient(grads, inputs):
    return torch.stack([grad.T @ x for grad, x in zip(grads, inputs, strict=True)])


def grouped_linear(cast, grad, x, w, counts):
    """The result and the gradients."""
    x, grad, w = x.cpu().split(counts.tolist()), grad.cpu().split(counts.tolist()), cast("w", w.cpu(), SQUARES)
    return torch.cat(_products(cast("x", x, ROWS), w)), {
        "x": torch.cat(_products(cast("grads", grad, ROWS), [each.T for each in w])),
        "w": _weight_gradient(cast("grads", grad, COLUMNS), cast("x", x, COLUMNS)),
    }


def experts(cast, grad, staged, x, ids, topk_weights, gate_up, down, gate_up_bias, down_bias):
    """The result and the gradients, for SwiGLU.

    `staged` is the layer's own `kept_grads` and `weighted`. They are checked and then taken over, because a difference
    in the last bit can flip their casts, and one flip can move a weight's gradient by a quarter.
    """
    grad, x, topk_weights, down_bias = (each.cpu().double() for each in (grad, x, topk_weights, down_bias))
    slots = [(ids.cpu().flatten() == e).nonzero()[:, 0] for e in range(len(down))]
    counts, slot = [len(each) for each in slots], torch.cat(slots)
    token, weight = slot // ids.shape[1], topk_weights.flatten()[slot, None]
    rows, grads = x[token].split(counts), grad[token].split(counts)
    gate_up, down = cast("gate_up", gate_up.cpu(), SQUARES), cast("down", down.cpu(), SQUARES)

    def rounded(parts):
        return torch.cat(parts).to(cast.dtype).double()

    projected = _products(cast("x", rows, ROWS), gate_up, gate_up_bias.cpu())
    activated = [reference.activate(each, "swiglu") for each in projected]
    results = rounded(_products(cast("activation", activated, ROWS), down, down_bias))

    kept = rounded(projected).requires_grad_()
    again = reference.activate(kept, "swiglu")
    activation_grads = rounded(_products(cast("grads", grads, ROWS), [each.T for each in down]))
    kept_grads, weighted = (each[: len(slot)].cpu().double() for each in staged)
    own = torch.autograd.grad(again, kept, weight * activation_grads)[0], weight * again.detach()
    reference.assert_gradients_match(
        {"kept_grads": kept_grads, "weighted": weighted}, {"kept_grads": own[0], "weighted": own[1]}, 2**-5
    )
    kept_grads, weighted = kept_grads.split(counts), weighted.split(counts)
    x_rows = rounded(_products(cast("kept_grads", kept_grads, ROWS), [each.T for each in gate_up]))
    dots = (activation_grads * again.detach()).sum(1) + torch.cat(
        [g @ b for g, b in zip(grads, down_bias, strict=True)]
    )
    return torch.zeros_like(x).index_add(0, token, weight * results), {
        "x": torch.zeros_like(x).index_add(0, token, x_rows),
        "topk_weights": x.new_zeros(ids.numel()).index_add(0, slot, dots).view(ids.shape),
        "gate_up": _weight_gradient(cast("kept_grads", kept_grads, COLUMNS), cast("x", rows, COLUMNS)),
        "down": _weight_gradient(cast("grads", grads, COLUMNS), cast("weighted", weighted, COLUMNS)),
        "gate_up_bias": torch.stack([each.sum(0) for each in kept_grads]),
        "down_bias": torch.stack([each.sum(0) for each in (weight * grad[token]).split(counts)]),
    }
