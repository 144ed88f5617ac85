"""Llama 4 and Step3p7, whose experts transformers gives no `experts_implementation`."""

import copy

import pytest
import torch

import expertway as ew
from support.problems import BF16, F32
from support.reference import assert_matches, assert_same_bits
from support.transformers_models import COMMON, gradients, transformers

TEXT = COMMON | {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "intermediate_size": 32}
STEP = {"n_routed_experts": 6, "moe_intermediate_size": 32, "share_expert_dim": 16, "mlp_layer_types": ["sparse"] * 2}
STEP |= {"swiglu_limits": [0, 0.5], "sliding_window": 8}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
OURS = {"experts_implementation": "expertway"}
each_model = pytest.mark.parametrize("name", ["llama4-1", "llama4-2", "step3p7"])


def tiny(name, **options):
    """In float32, where no rounding turns a near tie in a router."""
    torch.manual_seed(0)
    if name == "step3p7":
        config = transformers.Step3p7Config(text_config=TEXT | STEP, vision_config=VISION)
        model = transformers.Step3p7ForConditionalGeneration._from_config(config, **options)
    else:
        settings = {"num_local_experts": 6, "num_experts_per_tok": int(name[-1]), "intermediate_size_mlp": 32}
        model = transformers.Llama4ForCausalLM._from_config(transformers.Llama4TextConfig(**TEXT | settings), **options)
    for key, tensor in model.state_dict().items():
        if ".experts." in key or key.endswith(("gate.weight", "router.weight", "correction_bias")):
            tensor.normal_(std=0.125)
    return model.eval(), torch.randint(96, (2, 21))


@pytest.fixture
def calls(monkeypatch):
    """The weights of each call that reaches `ew.experts`."""
    found = []

    def counted(*args, **options):
        found.append(options["down"])
        return ew.experts(*args, **options)

    monkeypatch.setattr(ew.transformers, "experts", counted)
    return found


@each_model
def test_logits_and_gradients_match_the_models_own_code(calls, name):
    model, tokens = tiny(name)
    want, want_gradients = model(input_ids=tokens).logits.detach(), gradients(model, tokens)
    assert not calls
    model.set_experts_implementation("expertway")
    assert_matches(model(input_ids=tokens).logits, want.double())
    assert len(calls) == 2
    got = gradients(model, tokens)
    assert got.keys() == want_gradients.keys() and any(".experts." in key for key in got)
    for key, gradient in got.items():
        assert_matches(gradient.flatten(), want_gradients[key].flatten().double())
    model.set_experts_implementation("eager")
    assert_same_bits(model(input_ids=tokens).logits, want)
    assert len(calls) == 4


@pytest.mark.slow
@each_model
@torch.no_grad()
def test_every_way_to_ask_reaches_expertway(calls, tmp_path, name):
    model, tokens = tiny(name)
    want = model(input_ids=tokens).logits.double()
    model.save_pretrained(tmp_path)
    model.set_experts_implementation({"text_config" if name == "step3p7" else "": "expertway"})
    for each in (model, copy.deepcopy(model), tiny(name, **OURS)[0], type(model).from_pretrained(tmp_path, **OURS)):
        calls.clear()
        assert_matches(each(input_ids=tokens).logits, want)
        assert len(calls) == 2
    calls.clear()
    low_bit = ew.transformers.from_pretrained(tmp_path, quantize="fp6_e2m3", dtype=F32, model_class=type(model))
    errors = (low_bit(input_ids=tokens).logits - want).norm(dim=2) / want.norm(dim=2)
    assert [weight.format for weight in calls] == ["fp6_e2m3"] * 2 and errors.median() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama4-2", "step3p7"])
@torch.no_grad()
def test_the_block_compiles_whole_and_the_model_generates(device, name):
    model, tokens = tiny(name, **OURS)
    model, x = model.to(device, BF16), torch.randn(2, 9, 64).to(device, BF16)
    block = next(module for module in model.modules() if hasattr(module, "experts"))
    got, want = torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x)
    assert_same_bits(got[0], want[0])
    assert model.generate(input_ids=tokens.to(device), max_new_tokens=3, min_new_tokens=3).shape == (2, 24)
