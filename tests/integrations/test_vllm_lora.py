"""LoRA adapters on vLLM's own MoE layer, against the float64 reference on merged weights."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from support import reference, vllm_stand_ins
from support import vllm_layers as layers
from support.engine_formats import FORMATS, in_release
from support.engines import OLD
from support.vllm_layers import E

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

BF16, SLOTS = FORMATS["bf16"], 3
TP, EP = {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}
MIXED = [0, 0, -1, 2, 1, 1, -1, 2, 0] * 2 + [1]


@contextlib.contextmanager
def engine(rank, format=BF16, parallel=None, **settings):
    from vllm.config import LoRAConfig

    with layers.engine(rank, format.backend, **parallel or {}) as config:
        settings = {"max_loras": SLOTS, "max_lora_rank": 8, "lora_dtype": torch.bfloat16} | settings
        config.lora_config = LoRAConfig(**settings)
        yield config


def punica(config):
    """The class that vLLM uses on a GPU. Its mapping needs no kernel."""
    from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta
    from vllm.lora.punica_wrapper import punica_gpu

    with mock.patch.object(punica_gpu, "LoRAKernelMeta", LoRAKernelMeta, create=True):
        made = punica_gpu.PunicaWrapperGPU(64, 64, "cpu", lora_config=config)
    # As memory that has been used before may be.
    made._token_lora_indices.fill_(2**40)
    return made


class Adapted:
    """A layer, wrapped as by vLLM's manager of adapters, and the weights that each slot stands for."""

    def __init__(self, format=BF16, is_3d=False, gated=True, **options):
        from vllm.config import get_current_vllm_config
        from vllm.lora.utils import from_layer

        config, self.is_3d, self.gated = get_current_vllm_config().lora_config, is_3d, gated
        self.interleaved = options.get("activation") == "swigluoai"
        base, self.weights = layers.loaded(format, gated, **options)
        model = SimpleNamespace(architectures=["GptOssForCausalLM" if self.interleaved else "Other"])
        self.layer = from_layer(base, config.max_loras, config, ["w13"] if is_3d else ["w1", "w3"], model)
        self.layer.set_mapping(punica(config))
        self.slots, self.terms = config.max_loras, {}

    def load(self, slot, seed, rank=8, spoil=lambda b: None):
        generator, (_, outputs, hidden) = torch.Generator().manual_seed(seed), self.weights[0].shape
        inner = self.weights[1].shape[2]
        shapes = [(outputs, hidden), (hidden, inner)]
        if not self.is_3d:
            shapes = [(inner, hidden), (hidden, inner), (inner, hidden)]
        size = self.weights[0].float().std() / 2
        a = [(torch.randn(E, rank, inputs, generator=generator) / rank**0.5).bfloat16() for _, inputs in shapes]
        b = [(torch.randn(E, rows, rank, generator=generator) * size).bfloat16() for rows, _ in shapes]
        gate_up, down, *up = (second.double() @ first.double() for first, second in zip(a, b, strict=True))
        if up and self.gated:
            gate_up = torch.stack((gate_up, *up), 2 if self.interleaved else 1).flatten(1, 2)
        self.terms[slot] = gate_up, down
        spoil(b)
        count = self.layer.local_num_experts
        self.layer.set_lora(slot, *([each.split(count)[self.layer.ep_rank] for each in side] for side in (a, b)))

    def fill(self, ranks=(8, 3, 1)):
        for slot, rank in enumerate(ranks):
            self.load(slot, slot, rank)
        return self

    def run(self, slots, x, logits):
        from vllm.lora.layers import LoRAMapping

        # An adapter's id is not its slot.
        ids = tuple(0 if slot < 0 else 100 - slot for slot in slots)
        table = [100 - slot for slot in range(self.slots)]
        self.layer.punica_wrapper.update_metadata(LoRAMapping(ids, ids[:1], True), table, self.slots + 1, 96)
        return layers.run(self.layer, x, logits)

    def expected(self, slots, x, logits, operation=layers.expected, **options):
        want = operation(x, logits, self.weights, **options)
        for slot, terms in self.terms.items():
            merged = [weight.double() + term for weight, term in zip(self.weights, terms, strict=True)]
            want = operation(x, logits, merged, **options).where(torch.tensor(slots)[:, None] == slot, want)
        return want

    def check(self, slots=MIXED, dtype=torch.bfloat16, **options):
        x, logits = layers.tokens(self.weights[0].shape[2], len(slots))
        x = x.to(dtype)
        reference.assert_matches(self.run(slots, x, logits), self.expected(slots, x, logits, **options))


def last_lora():
    ((_, options),) = vllm_stand_ins.calls
    return options["lora"]


def addresses():
    """Those of the last call's LoRA, whose factors must be ones that the layer reads in place."""
    lora = last_lora()
    for a, b in (lora.gate_up, lora.down):
        assert a.transpose(0, 1).is_contiguous() and b.permute(1, 2, 0, 3).is_contiguous()
        assert len(a) * a.shape[2] % 16 == 0 and a.dtype == b.dtype == vllm_stand_ins.calls[0][0][0].dtype
    return [each.data_ptr() for each in (*lora.gate_up, *lora.down, lora.adapter_ids)]


def life_of_adapters(rank, format):
    with engine(rank, format):
        adapted = Adapted(format).fill()
        adapted.check()
        before = addresses()
        # One adapter gives way to one of a lower rank, and another to one that has nothing for the experts.
        adapted.load(0, seed=7, rank=2)
        adapted.layer.reset_lora(1)
        del adapted.terms[1]
        adapted.check(MIXED[::-1])
        if vllm_stand_ins.is_new():
            adapted.weights = layers.update(adapted.layer, format)
        adapted.layer.quant_method.process_weights_after_loading(adapted.layer)
        adapted.check(MIXED[3:])
        assert addresses() == before


@pytest.mark.parametrize("name", FORMATS)
def test_adapters_are_swapped_and_outlive_an_update(in_vllm, vllm_version, name):
    in_vllm(1, life_of_adapters, in_release(vllm_version, name))


def base_tokens(rank):
    with engine(rank):
        adapted = Adapted().fill()
        adapted.check([-1] * 19)
        assert last_lora() is not None
        adapted.check()
        adapted.check([-1] * 19)
        assert last_lora() is None
        adapted.check([-1] * 18 + [2])


def test_only_the_first_batch_without_adapters_pays_for_them(in_vllm):
    in_vllm(1, base_tokens)


def batch_invariant(rank):
    with engine(rank), mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        adapted, (x, logits) = Adapted().fill(), layers.tokens(BF16.hidden, 60)
        slots = [-1, -1, *MIXED * 3, 0]
        whole = adapted.run(slots, x, logits)
        reference.assert_matches(whole, adapted.expected(slots, x, logits))
        for rows in (slice(2, 3), slice(2), slice(9)):
            reference.assert_same_bits(adapted.run(slots[rows], x[rows], logits[rows]), whole[rows])
            assert last_lora() is not None


def test_batch_invariant_mode_has_one_path(in_vllm):
    in_vllm(1, batch_invariant)


def padding(rank):
    with engine(rank):
        adapted, (x, logits) = Adapted().fill(), layers.tokens(BF16.hidden, 24)
        reference.assert_matches(adapted.run(MIXED, x, logits), adapted.expected(MIXED + [-1] * 5, x, logits))


def test_rows_that_pad_a_batch_have_no_adapter(in_vllm):
    in_vllm(1, padding)


def bad_adapter(rank, projection, value):
    with engine(rank):
        adapted, (x, logits) = Adapted().fill(), layers.tokens(BF16.hidden)
        adapted.load(1, 1, spoil=lambda b: b[projection][:, 5, 2].fill_(value))
        y, is_own = adapted.run(MIXED, x, logits), torch.tensor(MIXED) == 1
        reference.assert_matches(y[~is_own], adapted.expected(MIXED, x, logits)[~is_own])
        assert y[is_own].isnan().all()
        adapted.load(1, 1)
        adapted.check()


@pytest.mark.parametrize("case", [(0, torch.nan), (1, torch.inf), (2, -torch.inf)])
def test_an_adapter_that_is_not_finite_spoils_only_its_own_tokens(in_vllm, case):
    in_vllm(1, bad_adapter, *case)


def discarded_memory(rank):
    with engine(rank):
        adapted = Adapted()
        adapted.check([-1])
        for factor in (*last_lora().gate_up, *last_lora().down):
            factor.normal_()[..., ::2, :] = torch.nan
        adapted.load(1, 1)
        adapted.check([1, -1] * 9)


def test_an_adapter_may_be_loaded_into_memory_that_was_discarded(in_vllm):
    in_vllm(1, discarded_memory)


def sizes(rank, settings, ranks):
    with engine(rank, **settings):
        adapted = Adapted().fill(ranks)
        adapted.check([slot % (len(ranks) + 1) - 1 for slot in range(19)])
        addresses()
        assert adapted.layer.w2_lora_a_stacked[0].shape[2] == max(ranks)


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"max_loras": 1, "max_lora_rank": 1}, [1]),
        ({"max_loras": 6, "max_lora_rank": 1}, [1] * 6),
        ({"max_loras": 2, "max_lora_rank": 32, "lora_dtype": torch.float16}, [32, 17]),
        ({"max_loras": 16, "max_lora_rank": 512}, [512]),
        ({"max_lora_rank": 16, "max_expert_lora_rank": 5}, [5, 2, 5]),
    ],
)
def test_any_rank_is_read_in_place(in_vllm, vllm_version, settings, ranks):
    if vllm_version == OLD and "max_expert_lora_rank" in settings:
        pytest.skip("this release has no such setting")
    in_vllm(1, sizes, settings, ranks)


def in_float16(rank):
    with engine(rank, lora_dtype=torch.float16) as config:
        config.model_config.dtype = torch.float16
        Adapted(params_dtype=torch.float16).fill().check(dtype=torch.float16)
        addresses()


def test_a_layer_may_be_float16(in_vllm):
    in_vllm(1, in_float16)


def weight_inputs(rank):
    def weighted(x, logits, weights):
        factors, ids = logits.softmax(-1).topk(1)
        return reference.experts(x * factors.to(x.dtype), ids, torch.ones_like(factors), *weights)

    with engine(rank):
        Adapted(top_k=1, apply_router_weight_on_input=True).fill().check(operation=weighted)


def test_a_weight_on_the_inputs_reaches_the_adapters(in_vllm):
    in_vllm(1, weight_inputs)


# The layer's options, and the reference's.
OAI = {"activation": "swiglu_oai", "interleaved": True}
LAYOUTS = {
    "2D": ({}, {}),
    "3D": ({"is_3d": True}, {}),
    "ungated": ({"gated": False, "activation": "relu2_no_mul"}, {"activation": "relu2"}),
    "2D interleaved": ({"activation": "swigluoai"}, OAI),
    "3D interleaved": ({"is_3d": True, "activation": "swigluoai"}, OAI),
}
SHARDINGS = {"one rank": ({}, False), "tp": (TP, False), "fully sharded": (TP, True), "ep": (EP, False)}


def lay_out(rank, layout, sharding):
    (options, wanted), (parallel, fully_sharded) = LAYOUTS[layout], SHARDINGS[sharding]
    with engine(rank, BF16, parallel, fully_sharded_loras=fully_sharded):
        adapted = Adapted(**options).fill()
        if adapted.interleaved:
            # This loader, unlike gpt-oss's, gives each rank its gate rows and then its up rows.
            gate_up = adapted.weights[0].unflatten(1, (2, adapted.layer.tp_size, -1)).transpose(1, 2).flatten(1, 3)
            adapted.weights = gate_up, adapted.weights[1]
        adapted.check(**wanted)
        addresses()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_layout_is_sharded(in_vllm, sharding, layout):
    in_vllm(1 if sharding == "one rank" else 2, lay_out, layout, sharding)


ROUND_ROBIN = {"num_expert_group": 2, "topk_group": 1}
# For each part of a reason: the ranks, the parallelism, LoRA's settings, and the layer's options.
REFUSALS = {
    "ranks exchange tokens": (2, {"data_parallel_size": 2}, {}, {}),
    "EPLB moves experts": (2, EP, {}, {"enable_eplb": True}),
    "5 experts have linear placement on 2 ranks": (2, EP, {}, {"num_experts": 5}),
    "round_robin placement": (2, EP | {"expert_placement_strategy": "round_robin"}, {}, ROUND_ROBIN),
    "`enable_moe_shared_loras` is set": (1, {}, {"enable_moe_shared_loras": True}, {}),
    "17 LoRA adapters of rank 512 need 17408 ranks": (1, {}, {"max_loras": 17, "max_lora_rank": 512}, {}),
}


def refuse(rank, reason):
    from vllm.lora import utils

    from expertway.vllm import _lora

    _, parallel, settings, options = REFUSALS[reason]
    with engine(rank, BF16, parallel, **settings) as config:
        config.parallel_config.enable_eplb = "enable_eplb" in options
        layers.assert_left_to_vllm(BF16, reason, **options)
        given = {"source_layer": layers.build(BF16, **options).eval(), "lora_config": config.lora_config}
    # As another layer of the model would have.
    _lora.install()
    given |= {"packed_modules_list": ["w1", "w3"], "model_config": None}
    assert [each.__module__ for each in utils._all_lora_classes if each.can_replace_layer(**given)] == [
        "vllm.lora.layers.fused_moe"
    ]


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_layer_and_its_adapters_are_left_to_vllm(in_vllm, reason):
    in_vllm(REFUSALS[reason][0], refuse, reason)
