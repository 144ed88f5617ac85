"""Layers with LoRA, whose factors are arguments of their own so that the helpers for gradients reach them."""

import expertway as ew
from support import reference

WEIGHTS = ("gate_up", "down")
FACTORS = ("gate_up_a", "gate_up_b", "down_a", "down_b")


def factors(data, layer, ranks=(5, 5), adapters=(), **options):
    """Their terms are about as large as the weights. A rank of 0 leaves a weight alone."""
    found = {}
    for name, rank in zip(WEIGHTS, ranks, strict=True):
        experts, outputs, inputs = layer[name].shape
        if rank:
            found[f"{name}_a"] = data.weights(*adapters, experts, rank, inputs, **options)
            found[f"{name}_b"] = data.weights(*adapters, experts, outputs, rank, **options)
    return found


def _pairs(arguments):
    return {
        name: (arguments.pop(f"{name}_a"), arguments.pop(f"{name}_b")) for name in WEIGHTS if f"{name}_a" in arguments
    }


def experts(scale=1.0, adapter_ids=None, operation=ew.experts, **arguments):
    lora = ew.LoRA(**_pairs(arguments), scale=scale, adapter_ids=adapter_ids)
    return operation(**arguments, lora=lora)


def merged(scale=1.0, adapter_ids=None, operation=reference.experts, **arguments):
    """The layer in float64, with each term added to its weight."""
    pairs, scales = _pairs(arguments), scale if isinstance(scale, tuple) else (scale, scale)

    def with_adapter(*index):
        terms = {name: b[index].double() @ a[index].double() for name, (a, b) in pairs.items()}
        weights = zip(WEIGHTS, scales, strict=True)
        weights = {name: arguments[name].to(terms[name]) + s * terms[name] for name, s in weights if name in terms}
        return operation(**arguments | weights)

    if adapter_ids is None:
        return with_adapter()
    y = operation(**arguments)
    for adapter in adapter_ids[adapter_ids >= 0].unique().tolist():
        y = with_adapter(adapter).where((adapter_ids == adapter).to(y.device)[:, None], y)
    return y
