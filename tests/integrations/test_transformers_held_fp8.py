"""`expertway.transformers.from_pretrained` with FP8 weights, and with DeepSeek-V4's mix of FP8 and MXFP4."""

import copy
import json
import pickle
import re

import pytest
import torch
from safetensors.torch import load, save, save_file

import expertway as ew
from expertway.nn._held import HeldWeight
from support.checkpoints import SINGLE, decoded_state
from support.low_bit import MXFP4, random_parts, to_stream
from support.packed_checkpoints import A8, MX, compressed, float_module, modelopt
from support.problems import BF16, F16, F32
from support.quantized import decode, random_blocks
from support.reference import assert_matches, assert_same_bits
from support.transformers_checkpoints import TOKENS, eager, logits, write_model

transformers = pytest.importorskip("transformers")
from_pretrained = pytest.importorskip("expertway.transformers").from_pretrained

BLOCK = (128, 128)
SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
EXPERTS = "model.layers.1.mlp.experts"


def held(model):
    return {name: module.weight for name, module in model.named_modules() if isinstance(module, HeldWeight)}


def rewrite(folder, plain, convert, **config):
    """`convert` gives the tensors that stand for one of `plain`, and their values, which `plain` then gets."""
    generator, values, tensors = torch.Generator().manual_seed(0), load((plain / SINGLE).read_bytes()), {}
    for name, tensor in values.items():
        own, values[name] = convert(generator, name, tensor) or ({name: tensor}, tensor)
        tensors |= own
    save_file(tensors, folder / SINGLE)
    save_file({name: tensor.contiguous() for name, tensor in values.items()}, plain / SINGLE)
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": SETTINGS} | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_fp8(folder, name="qwen3_moe", quantised=r"_proj\.|\.gate\.", **sizes):
    def convert(generator, key, tensor):
        if tensor.dim() == 2 and re.search(quantised, key):
            data, scales = random_blocks(generator, tensor.shape, BLOCK)
            return {key: data, f"{key}_scale_inv": scales}, decode(data, scales, BLOCK).float()

    return rewrite(folder, write_model(folder, name, **sizes), convert)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("qwen3_moe", {"hidden_size": 144, "moe_intermediate_size": 208}), ("deepseek_v3", {"q_lora_rank": 40})],
)
def test_an_fp8_checkpoint_stays_so_and_saves(tmp_path, name, sizes):
    """The router is decoded. A linear whose inputs, 40, are no multiple of 16 is packed."""
    model = from_pretrained(write_fp8(tmp_path, name, **sizes), dtype=F32)
    assert {f"{EXPERTS}.gate_up_proj", "model.layers.0.self_attn.o_proj.weight"} <= set(held(model))
    assert {weight.format for weight in held(model).values()} == {"fp8"}
    assert_matches(logits(model), logits(eager(tmp_path / "plain")).double())
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(logits(from_pretrained(tmp_path / "saved")), logits(model))
    assert_same_bits(logits(pickle.loads(pickle.dumps(model))), logits(model))


def test_the_model_moves_compiles_trains_and_takes_a_state_dict(tmp_path, device):
    model = from_pretrained(write_fp8(tmp_path), dtype=BF16).to(device)
    tokens, want = TOKENS.to(device), logits(model)
    block, x = model.model.layers[0].mlp, torch.ones(1, 3, 64, dtype=BF16, device=device)
    with torch.no_grad():
        assert_same_bits(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))
    assert_same_bits(copy.deepcopy(block).to("cpu", F32).type(torch.float64).to(device, BF16)(x), block(x))
    other, state = copy.deepcopy(block).to("meta").to_empty(device=device), load(save(block.state_dict()))
    other.load_state_dict(state)
    assert_same_bits(other(x), block(x))
    other.state_dict()["experts.down_proj.scales"].zero_()
    assert not other(x).any()
    assert_same_bits(logits(model), want)
    model(tokens, labels=tokens).loss.backward()
    assert model.model.embed_tokens.weight.grad.abs().sum() > 0
    with pytest.raises(ValueError, match="must be a low-bit weight"):
        from_pretrained(tmp_path, quantize="int4").model.layers[0].mlp.load_state_dict(state)


@pytest.mark.parametrize(("name", "format"), [("qwen3_moe", "fp8"), ("gpt_oss", "fp8"), ("qwen3_moe", "int4")])
@torch.no_grad()
def test_16_bit_experts_can_be_made_fp8_and_fp8_ones_low_bit(tmp_path, name, format):
    folder = write_model(tmp_path, name) if format == "fp8" else write_fp8(tmp_path, quantised="experts")
    model, want = from_pretrained(folder, quantize=format, dtype=F32), eager(tmp_path / "plain")
    assert len(held(model)) == 4
    for key in held(model):
        weight = want.get_parameter(key).mT if name == "gpt_oss" else want.get_parameter(key)
        weight.copy_(ew.quantize(weight, format).dequantize())
    assert_matches(logits(model), logits(want).double())


def test_what_cannot_stay_fp8_is_refused(tmp_path):
    with pytest.raises(ew.Error, match=r"only some matrices of `model\.layers\.0\.mlp\.experts` are FP8"):
        from_pretrained(write_fp8(tmp_path, quantised=r"experts\.[012]"))
    with pytest.raises(ValueError, match=r"multiples of 16, but those of .* are 64 and 40"):
        from_pretrained(write_model(tmp_path, "qwen3_moe", moe_intermediate_size=40), quantize="fp8", dtype=F16)


@pytest.mark.parametrize(("algorithm", "divisors"), [("FP8", 61), ("FP8_PER_CHANNEL_PER_TOKEN", [61, 50, 70, 90])])
def test_stacked_experts_may_have_their_inputs_first_and_one_scale(tmp_path, algorithm, divisors):
    """As modelopt stores Llama 4, with its settings in a file of their own."""

    def convert(generator, key, tensor):
        if tensor.dim() == 3:
            data, scale = (tensor * 64).to(torch.float8_e4m3fn), 1 / torch.tensor(divisors)
            own = {key: data, f"{key}_weight_scale": scale, f"{key}_input_scale": scale + 1}
            return own, data.float() * scale.view(-1, 1, 1)

    folder = rewrite(tmp_path, write_model(tmp_path, "llama4_text"), convert, quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    model = from_pretrained(folder, dtype=F32)
    assert len(held(model)) == 4
    assert_matches(logits(model), logits(eager(tmp_path / "plain")).double())


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("nvfp4", "nvfp4"), ("nvfp4", None), (None, "channel")])
def test_stacks_with_their_inputs_first_may_have_any_two_formats(tmp_path, first, second):
    """As modelopt stores Llama 4."""

    def convert(generator, key, tensor):
        if tensor.dim() == 3 and (kind := first if "gate_up" in key else second):
            count, inputs, outputs = tensor.shape
            own, values = float_module(generator, kind, (count * outputs, inputs))
            own = {end: t.unflatten(0, (count, -1)).mT.contiguous() if t.dim() else t for end, t in own.items()}
            return {key + f"_{end}" * (end != "weight"): t for end, t in own.items()}, values.view(
                count, outputs, -1
            ).mT

    settings = modelopt("NVFP4", quantized_layers={"a": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}})
    plain = write_model(tmp_path, "llama4_text", intermediate_size=48)
    model = from_pretrained(rewrite(tmp_path, plain, convert, quantization_config=settings), dtype=F32)
    assert len(held(model)) == 2 * sum(map(bool, (first, second)))
    assert_matches(logits(model), logits(eager(plain)).double())
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(logits(from_pretrained(tmp_path / "saved")), logits(model))
    got, want = (decoded_state(ew.MoE.from_pretrained(folder, layer=1, dtype=F32)) for folder in (tmp_path, plain))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_square_stack_beside_a_packed_one_has_no_known_order(tmp_path):
    def convert(generator, key, tensor):
        if key.endswith("experts.down_proj"):
            own = float_module(generator, "mxfp4", (4 * 64, 32), divides=True)[0]
            return {f"{key}.{end}": t.unflatten(0, (4, -1)) for end, t in own.items()}, tensor

    folder = rewrite(tmp_path, write_model(tmp_path, "llama4_text"), convert, quantization_config=compressed(**MX))
    with pytest.raises(ew.Error, match="gate_up_proj` is square"):
        from_pretrained(folder)


def test_nvfp4_groups_along_the_outputs_are_refused(tmp_path):
    def convert(generator, key, tensor):
        if tensor.dim() == 3:
            own = float_module(generator, "nvfp4", tensor.flatten(0, 1).shape, divides=False)[0]
            own = {end: t.unflatten(0, (len(tensor), -1)) if t.dim() == 2 else t for end, t in own.items()}
            return {key if end == "weight" else f"{key}_{end}": t for end, t in own.items()}, tensor

    plain = write_model(tmp_path, "llama4_text", intermediate_size=96)
    folder = rewrite(tmp_path, plain, convert, quantization_config=modelopt("W4A8_NVFP4_FP8"))
    with pytest.raises(ew.Error, match="has its groups along the outputs"):
        from_pretrained(folder)


def test_a_quantised_module_with_no_weights_is_refused(tmp_path):
    folder = write_fp8(tmp_path, "deepseek_v3", quantised=r"shared_experts", n_shared_experts=0)
    with pytest.raises(ew.Error, match="which holds no weights"):
        from_pretrained(folder)


def test_input_format_is_chosen_for_each_layer_reaches_the_experts_and_is_saved(tmp_path, monkeypatch):
    def formats(model):
        return [layer.mlp.experts.input_format for layer in model.model.layers]

    folder, seen = write_model(tmp_path, "qwen3_moe", compressed(group=A8), quantised=r"1\.mlp\.experts"), []
    model = from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved")
    for same in (model, pickle.loads(pickle.dumps(model)), from_pretrained(tmp_path / "saved")):
        assert formats(same) == [None, "fp8"]
    assert formats(from_pretrained(folder, quantize="int4")) == [None, "fp8"]
    assert formats(from_pretrained(folder, quantize="int4", input_format="fp8")) == ["fp8", "fp8"]
    assert formats(from_pretrained(tmp_path / "saved", input_format=None)) == [None, None]
    with pytest.raises(ValueError, match="`input_format` is 'fp8', but the routed experts must then be"):
        from_pretrained(folder / "plain", input_format="fp8")
    logits(model)
    monkeypatch.setattr(ew.transformers, "experts", lambda x, *_, input_format, **__: seen.append(input_format) or x)
    logits(model)
    assert seen == [None, "fp8"]


def test_stacked_codes_that_have_lost_their_scales_are_not_taken_for_weights(tmp_path):
    def convert(generator, key, tensor):
        if tensor.dim() == 3:
            return {key: (tensor * 64).to(torch.float8_e4m3fn).bfloat16()}, tensor

    settings = compressed(type="float", num_bits=8, strategy="tensor", top={"format": "float-quantized"})
    folder = rewrite(tmp_path, write_model(tmp_path, "llama4_text"), convert, quantization_config=settings)
    with pytest.raises(ew.Error, match=r"holds codes, but there is no `.*experts\.down_proj_scale`"):
        from_pretrained(folder, dtype=F32)


def test_experts_may_have_no_gate(tmp_path):
    model = from_pretrained(write_fp8(tmp_path, "nemotron_h", quantised=r"_proj\."), dtype=F32)
    assert any(name.endswith("experts.up_proj") for name in held(model))
    assert_matches(logits(model), logits(eager(tmp_path / "plain")).double())


def test_deepseek_v4_loads_as_transformers_decodes_it(tmp_path):
    def convert(generator, key, tensor):
        if ".experts." in key:
            parts = random_parts(generator, MXFP4, *tensor.shape)
            data, scales = to_stream(parts.codes, 4).view(torch.int8), parts.scales.view(torch.float8_e8m0fnu)
        elif re.search(r"shared_experts|attn\.w(q_a|q_b|kv|o_a|o_b)\.", key):
            data, scales = random_blocks(generator, tensor.shape, BLOCK)
            scales = scales.to(torch.float8_e8m0fnu)
        else:
            return None
        return {key: data, key.removesuffix("weight") + "scale": scales}, tensor

    folder = rewrite(tmp_path, write_model(tmp_path, "deepseek_v4"), convert, expert_dtype="fp4")
    decoding = transformers.FineGrainedFP8Config(dequantize=True)
    want = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=F32, quantization_config=decoding, experts_implementation="eager"
    ).float()
    model = from_pretrained(folder, dtype=F32)
    assert held(model)[f"{EXPERTS}.down_proj"].format == "mxfp4" and model.get_submodule(EXPERTS).input_format == "fp8"
    assert held(model)["model.layers.1.self_attn.q_a_proj.weight"].format == "fp8"
    for name, weight in held(model).items():
        assert_same_bits(weight.dequantize(F32), want.get_parameter(name).detach())
    assert_matches(logits(model), logits(want).double())
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(logits(from_pretrained(tmp_path / "saved")), logits(model))

    layer = ew.MoE.from_pretrained(folder, layer=1, dtype=F32)
    assert layer.down.weight.format == "mxfp4" and layer.shared_down.dtype == torch.float8_e4m3fn
    assert_same_bits(decoded_state(layer)["gate_up"], want.get_parameter(f"{EXPERTS}.gate_up_proj").detach())
    assert_same_bits(decoded_state(layer)["shared_down"][0], want.model.layers[1].mlp.shared_experts.down_proj.weight)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"expert_dtype": "fp8"}))
    with pytest.raises(ew.Error, match=r"w1\.weight` is I8, which no `quantization_config`"):
        from_pretrained(folder)
