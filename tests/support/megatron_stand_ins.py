"""Importing this lets Megatron-Core train on the CPU. It replaces CUDA's plumbing, and no arithmetic."""

import contextlib
import functools
import typing
import warnings
from unittest import mock

import torch
import typing_extensions


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **options):
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _type(tensor, *arguments, plain=torch.Tensor.type, **options):
    """The optimisers tell a parameter's type by its name on a GPU."""
    found = plain(tensor, *arguments, **options)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


def _on_host(tensor, as_numpy=False, record_stream=False):
    """Megatron's own converts only what comes from a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


typing.override = typing_extensions.override
with warnings.catch_warnings():
    # They say that TransformerEngine and Apex are missing.
    warnings.simplefilter("ignore")
    import megatron.core.models.gpt
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

assert not megatron.core.extensions.transformer_engine.HAVE_TE
for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
    setattr(torch, name, _on_cpu(getattr(torch, name)))
_stream = mock.Mock()
torch.Tensor.type, torch.Tensor.cuda = _type, lambda tensor, *_, **__: tensor
torch.cuda.current_device = lambda: "cpu"
torch.cuda.Stream = torch.cuda.current_stream = lambda *_, **__: _stream
torch.cuda.stream = lambda stream: contextlib.nullcontext()
torch.cuda.synchronize = lambda *_: None
torch.cuda.is_current_stream_capturing = lambda: False
# The CPU's generator takes the place of the GPU's in Megatron's tracker.
torch.cuda.manual_seed = torch.default_generator.manual_seed
torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
torch.cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
token_dispatcher.maybe_move_tensor_to_cpu = _on_host
