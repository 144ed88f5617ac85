"""Expert parallelism with low-bit experts."""

import pytest
import torch

import expertway as ew
from support import quantized, reference
from support.formats import casts_for_4_bit
from support.low_bit import ACT_ORDER, FP6, INT4, INT8, MXFP4, MXFP8, NVFP4, Kind, random_parts
from support.problems import BF16, Data, differentiate
from support.ranks import UNEQUAL, on_ranks
from support.reference import TOLERANCE, assert_gradients_match, assert_matches, assert_same_bits

E, H, I, K = 7, 136, 72, 3


def check_layer(rank, group, kinds):
    """Returns this rank's arguments."""
    data, batches = Data("cpu"), rank.batches(rank.cycle(40, 9, 0), E, H, K)
    parts = {"gate_up": random_parts(data.generator, kinds[0], E, 2 * I, H)}
    parts["down"] = random_parts(data.generator, kinds[1], E, H, I)
    whole = batches[rank.number] | {name: each.values() for name, each in parts.items()}
    held, grad = list(group.local_experts), data.normal(*whole["x"].shape)
    own = rank.own(batches) | {name: each.of_experts(held).weight(rank.device) for name, each in parts.items()}
    inferred = ew.experts(**own, ep=group)
    y, got = differentiate(ew.experts, own | {"ep": group}, grad.to(rank.device))
    group.check()
    for result in (inferred, y):
        assert_matches(result, reference.experts(**whole))
    assert_gradients_match(got, reference.gradients(reference.experts, whole, grad), TOLERANCE[BF16])
    return own


def check_fp8_inputs(rank, hidden, down_kind):
    """Rows travel as FP8 if `hidden` is a multiple of 16. Only a rank's own sum is rounded differently."""
    data, batches = Data("cpu"), rank.batches(rank.cycle(40, 19, 0), E, hidden, K)
    parts = {"gate_up": random_parts(data.generator, MXFP4, E, 2 * I, hidden)}
    parts["down"] = random_parts(data.generator, down_kind, E, hidden, I)
    own, values = rank.own(batches), {name: each.values() for name, each in parts.items()}
    with rank.group(E, 40, hidden, K, timeout=150) as group:
        held = {name: each.of_experts(list(group.local_experts)).weight(rank.device) for name, each in parts.items()}
        got = ew.experts(**own, **held, input_format="fp8", ep=group)
        group.check()
    casts = casts_for_4_bit(rank.device)
    quantized.assert_matches(got, quantized.experts(**own, **values, casts=(casts, casts and down_kind == MXFP4)))
    alone = ew.experts(**own, **{name: each.weight(rank.device) for name, each in parts.items()}, input_format="fp8")
    assert_matches(got, alone.cpu().double(), slack=1 / 4)


def layers(rank):
    for hidden, down_kind in ((H, MXFP4), (H + 8, MXFP4), (H + 8, Kind("int4", 32))):
        check_fp8_inputs(rank, hidden, down_kind)
    with rank.group(E, 40, H, K, timeout=150) as group:
        for kinds in ((MXFP4, ACT_ORDER), (ACT_ORDER, FP6), (NVFP4, INT8), (MXFP8, NVFP4), (INT4, INT4)):
            own = check_layer(rank, group, kinds)
        # A token's bits depend neither on how sizes are found nor on training.
        few = own | {name: own[name][:1] for name in ("x", "ids", "topk_weights")}
        want = ew.experts(**few, ep=group)
        with rank.group(E, 40, H, K, sizes="exact", timeout=150) as exact:
            for each in (group, exact):
                assert_same_bits(ew.experts(**few, ep=each), want)
                assert_same_bits(differentiate(ew.experts, few | {"ep": each}, want)[0], want)
        # The options for engines. The map here reverses the ids.
        serving = {"expert_map": torch.arange(E - 1, -1, -1, device=rank.device), "output_scale": 2.0}
        renamed = own | {"ids": torch.where((own["ids"] >= 0) & (own["ids"] < E), E - 1 - own["ids"], own["ids"])}
        whole = ew.experts(**renamed, **serving, batch_invariant=True, ep=group)
        assert_same_bits(2 * ew.experts(**few, batch_invariant=True, ep=group), whole[:1])
        # Compiled and eager ranks run the same exchange, and one compiler is quicker than several.
        layer = torch.compile(ew.experts, fullgraph=True, backend="aot_eager") if rank.number == 0 else ew.experts
        assert_same_bits(layer(**own, ep=group), ew.experts(**own, ep=group))
        if rank.number == 0:
            own["gate_up"] = own["gate_up"].dequantize(torch.float16)
        with pytest.raises((TypeError, ew.Error), match="`gate_up` is float16"):
            ew.experts(**own, ep=group)
            group.check()
        # These processes end without `atexit`, which would wait until the other node has been told why.
        torch.distributed.barrier()


def test_layers_and_their_gradients(device):
    on_ranks(UNEQUAL if device == "cpu" else 2, device, layers)
