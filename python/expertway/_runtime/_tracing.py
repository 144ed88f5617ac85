"""Keeps torch.compile from repeating or reordering an operation that other ranks take part in."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch


class NeverRepeated:
    """The backward pass gets the results of what is traced within this saved, even under activation checkpointing."""

    # Whether the compiler had been told to repeat it.
    were_checkpointed = False

    def __enter__(self) -> NeverRepeated:
        mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        self._nodes = mode.tracer.graph.nodes if mode else ()
        self._earlier = len(self._nodes)
        return self

    def __exit__(self, *exception: object) -> None:
        for node in itertools.islice(reversed(self._nodes), len(self._nodes) - self._earlier):
            # Programs that compile nothing are spared this import.
            from torch.utils.checkpoint import CheckpointPolicy as Policy

            # A selective policy is never asked about PyTorch's aliases of the results, so their tags say nothing.
            if getattr(node.target, "namespace", None) != "aten":
                self.were_checkpointed |= node.meta.get("recompute") in (Policy.MUST_RECOMPUTE, Policy.PREFER_RECOMPUTE)
            node.meta["recompute"] = Policy.MUST_SAVE


def keep_in_order(overloads: Iterable[Any]) -> None:
    """For operations of a backward pass, which cannot write to a tensor that later forward passes write to as well."""
    from torch._higher_order_ops import effects

    for overload in overloads:
        effects._register_effectful_op(overload, effects._EffectType.ORDERED)
