"""A rank's own experts, in any format."""

from support import quantized
from support.low_bit import random_weight
from support.problems import Data


def own_weights(rank, group, format, dtype, H, I):
    data, held = Data(rank.device, dtype, seed=rank.number), len(group.local_experts)
    draw = {"plain": data.weights, "fp8": lambda *shape: quantized.random_weight(data, *shape, block_rows=16)}.get(
        format, lambda *shape: random_weight(data, format, *shape)[0]
    )
    return {"gate_up": draw(held, 2 * I, H), "down": draw(held, H, I), "down_bias": data.normal(held, H)}
