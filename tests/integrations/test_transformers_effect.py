"""A model that accepts `experts_implementation="expertway"` runs on Expertway, and any other says that it will not."""

import copy
import importlib
import re
import warnings
from pathlib import Path

import pytest
import torch

import expertway as ew
from support.transformers_checkpoints import COMMON, TOKENS, write_model

transformers = pytest.importorskip("transformers")
from_pretrained = pytest.importorskip("expertway.transformers").from_pretrained

Auto = transformers.AutoModelForCausalLM
OURS = {"experts_implementation": "expertway"}
NO_PART = "Expertway would run no part of"


def moe_models():
    """Read from transformers' source, so that a new model joins the sweep with no change here."""
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = file.read_text()
        if re.search(r"^class \w*Experts\(", source, re.MULTILINE):
            names = re.findall(r"^class (\w+(?:ForCausalLM|ForConditionalGeneration))\(", source, re.MULTILINE)
            yield from (pytest.param(file, name, id=name) for name in names[-1:] if "PreTrained" not in name)


def build(cls, **options):
    config = cls.config_class()
    if config.model_type == "dbrx":
        config.attn_config.rope_theta = 1e4
    text = config.get_text_config()
    if "num_hidden_layers" in vars(text):
        text.num_hidden_layers = min(text.num_hidden_layers, 4)
    with torch.device("meta"):
        return cls._from_config(config, **options)


def calls(model, monkeypatch):
    """How many modules reach Expertway when they are called."""
    reached = []
    with monkeypatch.context() as patch:
        table = ew.transformers.ALL_EXPERTS_FUNCTIONS._global_mapping
        patch.setitem(table, "expertway", lambda module, *args: reached.append(module))
        for module in model.modules():
            if hasattr(module, "is_concatenated"):
                module(None, None, None)
    return len(reached)


@pytest.mark.filterwarnings("error:Expertway")
@pytest.mark.parametrize(("file", "name"), list(moe_models()))
def test_every_moe_model_runs_on_expertway_or_says_that_it_will_not(monkeypatch, file, name):
    cls = getattr(importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}"), name)
    hooked = "\n@use_experts_implementation" in file.read_text()
    try:
        model = build(cls)
    except (AttributeError, TypeError, ValueError) as error:
        pytest.skip(f"its default config makes no model: {error}")
    adopted = ("Llama4TextExperts", "Step3p7Experts")
    if count := sum(hasattr(each, "is_concatenated") or type(each).__name__ in adopted for each in model.modules()):
        model.set_experts_implementation("expertway")
        assert calls(model, monkeypatch) == calls(build(cls, **OURS), monkeypatch) == count
        return
    message = f"{NO_PART} {name}: " + ("" if hooked else r"its experts \(\w+")
    with pytest.raises(ew.Error, match=message):
        model.set_experts_implementation("expertway")
    assert "expertway" not in model.get_experts_implementation().values()
    with pytest.raises(ew.Error, match=message):
        build(cls, **OURS)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("llama", {}, "it has no experts"),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]}, "it has no experts"),
        ("aria_text", {"moe_num_experts": 2}, r"its experts \(AriaExperts\)"),
    ],
)
def test_every_way_to_ask_is_refused(tmp_path, name, settings, reason):
    def config(**options):
        return transformers.AutoConfig.for_model(name, **COMMON, intermediate_size=32, **settings, **options)

    model = Auto.from_config(config())
    model.save_pretrained(tmp_path)
    for ask in (
        lambda: Auto.from_pretrained(tmp_path, **OURS),
        lambda: Auto.from_pretrained(tmp_path, config=config(**OURS)),
        lambda: Auto.from_config(config(), **OURS),
        lambda: Auto.from_config(config(**OURS)),
        lambda: type(model)(config(**OURS)),
        lambda: model.set_experts_implementation("expertway"),
        lambda: model.set_experts_implementation(experts_implementation={"": "expertway"}),
        lambda: from_pretrained(tmp_path),
        lambda: from_pretrained(tmp_path, quantize="int4"),
    ):
        with pytest.raises(ew.Error, match=f"{NO_PART} {type(model).__name__}: {reason}"):
            ask()
    assert Auto.from_pretrained(tmp_path)(TOKENS).logits.isfinite().all()


def test_a_part_without_experts_is_no_fault_unless_it_alone_is_chosen(monkeypatch):
    cls = transformers.Qwen3VLMoeForConditionalGeneration
    assert calls(build(cls, experts_implementation={"text_config": "expertway"}), monkeypatch) == 4
    with pytest.raises(ew.Error, match=r"does not reach its experts \(Qwen3VLMoeTextExperts\)"):
        build(cls, experts_implementation={"vision_config": "expertway"})


@pytest.mark.parametrize("kept", [[], ["model.layers.1.mlp.experts"]], ids=["all", "some"])
def test_experts_that_transformers_mxfp4_quantiser_takes_over(tmp_path, monkeypatch, kept):
    folder = write_model(tmp_path, "gpt_oss", {"quant_method": "mxfp4", "modules_to_not_convert": kept})
    # Its own kernels need a GPU and a download, and so the load ends where it would begin to read.
    quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["mxfp4"]
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **options: None)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *args, **options: None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *args: torch.device("cuda"))
    monkeypatch.setattr(ew.transformers._order, "settle", lambda *args: 1 / 0)
    if kept:
        with pytest.warns(UserWarning, match="only some .*Mxfp4GptOssExperts"), pytest.raises(ZeroDivisionError):
            Auto.from_pretrained(folder, **OURS)
    else:
        with pytest.raises(ew.Error, match=r"Mxfp4GptOssExperts.*expertway\.transformers\.from_pretrained"):
            Auto.from_pretrained(folder, **OURS)


def test_a_switch_reaches_experts_that_have_their_own_config(tmp_path, monkeypatch):
    model = Auto.from_pretrained(write_model(tmp_path, "mixtral"))
    model.model.layers[1].mlp.experts.config = copy.deepcopy(model.config)
    model.set_experts_implementation("expertway")
    assert calls(model, monkeypatch) == 2
    model.set_experts_implementation("eager")
    assert model.model.layers[1].mlp.experts.config._experts_implementation == "eager"


def test_only_routed_experts_that_stay_behind_are_reported(tmp_path):
    model = Auto.from_pretrained(write_model(tmp_path, "deepseek_v3"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.set_experts_implementation("expertway")
    model.model.layers[1].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(8, 8)])
    with pytest.warns(UserWarning, match="only some experts of DeepseekV3ForCausalLM; ModuleList"):
        model.set_experts_implementation("expertway")
