"""What PEFT is refused on Expertway, and what stays as it was."""

import os
import subprocess
import sys

import pytest
import torch

import expertway as ew
from support.packed_checkpoints import gptq
from support.peft_models import adapted, config, from_pretrained, peft, step
from support.reference import assert_same_bits
from support.transformers_checkpoints import TOKENS, eager, logits, write_model

ATTENTION = {"target_modules": ["q_proj"], "target_parameters": None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its experts and attention are int4."""
    return write_model(tmp_path_factory.mktemp("peft"), "qwen3_moe", gptq())


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (config(use_dora=True), "`use_dora` is True"),
        (config(use_dora=True, **ATTENTION), "`use_dora` is True.*q_proj"),
        (config(use_qalora=True, **ATTENTION), "`use_qalora` is True"),
        (
            config(alora_invocation_tokens=[1], task_type="CAUSAL_LM", **ATTENTION),
            r"`alora_invocation_tokens` is \[1\]",
        ),
        *[(config(init_lora_weights=init), f"`init_lora_weights` is '{init}'") for init in ("olora", "orthogonal")],
        *[(config(init_lora_weights=init, **ATTENTION), f"is '{init}'") for init in ("pissa_niter_2", "mica")],
        (config(layer_replication=[(0, 2), (1, 2)]), "`layer_replication` is"),
        (config(modules_to_save=["o_proj"]), "`modules_to_save`.*Linear"),
        (config(modules_to_save=["mlp"], **ATTENTION), "`modules_to_save`.*Qwen3MoeSparseMoeBlock"),
        (config(target_parameters=["q_proj.weight"]), "q_proj.weight`.*`target_modules`"),
        (peft.IA3Config(target_modules="all-linear", feedforward_modules=[]), "q_proj` is quantised.*IA3Config"),
        (peft.AdaLoraConfig(target_modules=["v_proj"], total_step=9), "v_proj` is quantised.*AdaLoraConfig"),
    ],
)
def test_a_refusal_names_the_option_and_leaves_the_weights(folder, lora, message):
    model = from_pretrained(folder)
    before = logits(model)
    with pytest.raises(ew.Error, match=message):
        peft.get_peft_model(model, lora)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    if not lora.modules_to_save:
        assert_same_bits(logits(model), before)


@pytest.mark.parametrize("option", [{"lora_dropout": 0.1}, {"lora_bias": True}])
def test_peft_refuses_on_quantised_experts_what_it_does_on_plain_ones(folder, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        adapted(from_pretrained(folder), init_lora_weights=True, **option)


def test_plain_experts_refuse_an_initialisation_that_reads_them(folder):
    with pytest.raises(ew.Error, match="`init_lora_weights` is 'pissa'"):
        adapted(from_pretrained(folder / "plain"), init_lora_weights="pissa")


def test_calls_that_cannot_be_honoured_are_refused(folder):
    model = adapted(from_pretrained(folder)).eval()
    model.set_experts_implementation("eager")
    with pytest.raises(ew.Error, match="which 'eager' cannot run"):
        model(TOKENS)
    model.set_experts_implementation("expertway")
    with pytest.raises(ValueError, match="mixed adapter batches"):
        model(TOKENS, adapter_names=["default"])


@pytest.mark.parametrize(
    "lora",
    [
        config(init_lora_weights="gaussian", lora_dropout=0.1, **ATTENTION),
        config(init_lora_weights="orthogonal", **ATTENTION),
        config(init_lora_weights="nora", **ATTENTION),
        config(init_lora_weights="eva", eva_config=peft.EvaConfig(), target_modules=["q_proj"]),
        config(init_lora_weights=True, trainable_token_indices=[5, 6]),
        config(init_lora_weights="olora", use_dora=True, target_modules=["lm_head"], target_parameters=None),
        peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[]),
    ],
)
def test_what_reads_no_quantised_weight_starts_from_the_model_and_trains(folder, lora):
    model = from_pretrained(folder, dtype=torch.float32)
    before = logits(model)
    found = step(peft.get_peft_model(model, lora).eval())
    torch.testing.assert_close(found.pop("logits"), before, rtol=1e-4, atol=1e-4)
    assert all(gradient.any() for key, gradient in found.items() if "lora_A" not in key)


def test_a_model_that_does_not_use_expertway_runs_pefts_own_code(folder):
    model, parametrised = adapted(eager(folder / "plain"), target_modules=["q_proj"]), []
    experts = model.model.model.layers[0].mlp.experts.get_base_layer()
    experts.register_forward_pre_hook(lambda module, _: parametrised.extend(module.parametrizations))
    logits(model)
    assert sorted(parametrised) == ["down_proj", "gate_up_proj"]


ADAPT = """
import peft
model = expertway.transformers.from_pretrained(sys.argv[1])
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=["down_proj"]))
print(model(model.dummy_inputs["input_ids"]).logits.requires_grad)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "output"),
    [
        ("", ADAPT, "True"),
        ("import peft", ADAPT, "True"),
        ("sys.modules['peft'] = None", "print(expertway.transformers.from_pretrained(sys.argv[1]).dtype)", "bfloat16"),
        ("import peft; peft.__version__ = '0.21.1'", ADAPT, "PEFT 0.21.1 cannot adapt"),
        ("import peft; del peft.tuners.lora.ParamWrapper.get_param", ADAPT, "cannot adapt"),
    ],
    ids=["later", "earlier", "missing", "old", "changed"],
)
def test_peft_may_be_imported_at_any_time_or_be_unfit(folder, before, after, output):
    command = [sys.executable, "-c", f"import sys\n{before}\nimport expertway.transformers\n{after}", folder]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert output in (done.stderr if done.returncode else done.stdout).splitlines()[-1], done.stderr
