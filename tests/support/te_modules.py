"""A small `te.GroupedLinear`, and a step in float64 to compare it with."""

import torch

from expertway import te
from support.problems import BF16, Data


def make(device, dtype=BF16, seed=0, **options):
    module, data = te.GroupedLinear(4, 48, 32, params_dtype=dtype, device=device, **options), Data(device, dtype, seed)
    for parameter in module.parameters():
        parameter.data.copy_(data.normal(*parameter.shape, std=0.2))
    return module


def in_float64(function, inputs, y_grad):
    """The result, and the gradient of each input."""
    leaves = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, y_grad.cpu().double())
