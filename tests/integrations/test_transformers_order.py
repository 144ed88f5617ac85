"""Fused experts whose shapes do not show which way round they are stored, through every loader."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load, save_file

import expertway as ew
from support.checkpoints import SINGLE
from support.problems import F32
from support.reference import assert_matches

transformers = pytest.importorskip("transformers")
from_pretrained = pytest.importorskip("expertway.transformers").from_pretrained

H = 64
SIZES = {"vocab_size": 96, "hidden_size": H, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "num_local_experts": 4, "initializer_range": 0.125}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": H, "patch_size": 2}
VISION |= {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
X = torch.randn(1, 9, H, generator=torch.Generator().manual_seed(0))


def write(folder, family, inner):
    """Returns the model that the files stand for. Qwen3-VL is published with its inputs first."""
    torch.manual_seed(0)
    if family == "gpt_oss":
        auto, config = transformers.AutoModelForCausalLM, transformers.GptOssConfig(**SIZES, intermediate_size=inner)
    else:
        auto, text = transformers.AutoModelForImageTextToText, SIZES | {"moe_intermediate_size": inner}
        config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=VISION)
    model = auto.from_config(config, dtype=F32, experts_implementation="eager")
    model.save_pretrained(folder)
    if family == "qwen3_vl_published":
        tensors = load((folder / SINGLE).read_bytes())
        save_file(
            {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()}, folder / SINGLE
        )
    return auto, model


@torch.no_grad()
def block_output(model):
    y = model.get_decoder().layers[0].mlp(X)
    return y[0] if isinstance(y, tuple) else y


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("inner", [H // 2, H, 96])
@pytest.mark.parametrize("family", ["qwen3_vl_published", "qwen3_vl", "gpt_oss"])
@torch.no_grad()
def test_both_loaders_give_the_stored_model_and_so_does_what_they_save(tmp_path, family, inner, quantize):
    auto, truth = write(tmp_path, family, inner)
    for name, weight in truth.named_parameters() if quantize else ():
        if name.endswith("_proj"):
            weight = weight.mT if family == "gpt_oss" else weight
            weight.copy_(ew.quantize(weight, quantize).dequantize())
    want = block_output(truth).double()
    assert_matches(ew.MoE.from_pretrained(tmp_path, layer=0, quantize=quantize)(X), want)
    model = from_pretrained(tmp_path, model_class=auto, quantize=quantize)
    assert_matches(block_output(model), want)

    model.save_pretrained(saved := tmp_path / "saved")
    assert_matches(block_output(from_pretrained(saved, model_class=auto)), want)
    if not quantize:
        assert_matches(ew.MoE.from_pretrained(saved, layer=0)(X), want)


@pytest.mark.parametrize("way", ["at_load", "afterwards", "pickled"])
@pytest.mark.parametrize("inner", [H // 2, H])
def test_transformers_own_loader_gives_the_published_model(tmp_path, inner, way):
    auto, truth = write(tmp_path, "qwen3_vl_published", inner)
    if way == "pickled":
        torch.save(load((tmp_path / SINGLE).read_bytes()), tmp_path / "pytorch_model.bin")
        (tmp_path / SINGLE).unlink()
    model = auto.from_pretrained(tmp_path, experts_implementation="eager" if way == "afterwards" else "expertway")
    model.set_experts_implementation("expertway")
    want = block_output(truth).double()
    assert_matches(block_output(model), want)
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert_matches(block_output(auto.from_pretrained(tmp_path / "saved", experts_implementation="expertway")), want)


def write_fp8(tmp_path, monkeypatch, inner):
    """Qwen3-VL as it is published in FP8. Returns the experts' tensors with their outputs first."""
    monkeypatch.setitem(SIZES, "hidden_size", 256)
    auto, truth = write(tmp_path, "qwen3_vl", inner)
    tensors, want = load((tmp_path / SINGLE).read_bytes()), {}
    for name in [name for name in tensors if ".experts." in name]:
        w = ew.quantize(tensors[name], "fp8")
        want |= {name: w.data, f"{name}_scale_inv": w.scales}
    save_file(tensors | {name: tensor.mT.contiguous() for name, tensor in want.items()}, tmp_path / SINGLE)
    dense = ["lm_head", "model.visual", "q_proj", "k_proj", "v_proj", "o_proj"]
    truth.config.quantization_config = {"quant_method": "fp8", "modules_to_not_convert": dense}
    truth.config.save_pretrained(tmp_path)
    return auto, want


@pytest.mark.xfail(
    not transformers.__version__.startswith("5.17."),
    reason="5.27 refuses scales with inputs first",
    raises=RuntimeError,
)
@pytest.mark.parametrize("inner", [128, 256])
def test_fp8_scales_turn_with_their_weights(tmp_path, monkeypatch, inner):
    auto, want = write_fp8(tmp_path, monkeypatch, inner)
    # Without a recent GPU, this would have the weights decoded.
    quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"]
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **options: None)
    got = auto.from_pretrained(tmp_path, experts_implementation="expertway").state_dict()
    for name, tensor in want.items():
        assert torch.equal(got[name].float(), tensor.float()), name


def test_fused_fp8_experts_that_transformers_decodes_are_right_or_refused(tmp_path, monkeypatch):
    auto, want = write_fp8(tmp_path, monkeypatch, 384)
    decoded = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    model, name = auto.from_pretrained(tmp_path, **decoded), min(want)
    values = ew.QuantizedWeight.fp8(want[name], want[f"{name}_scale_inv"]).dequantize(F32)
    is_right = torch.allclose(model.get_parameter(name).float(), values, rtol=2**-7, atol=0)
    for ask in (
        lambda: auto.from_pretrained(tmp_path, experts_implementation="expertway", **decoded),
        lambda: model.set_experts_implementation("expertway"),
    ):
        with nullcontext() if is_right else pytest.raises(ew.Error, match=f"it dropped `{name}_scale_inv`"):
            ask()
