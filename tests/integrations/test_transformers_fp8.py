"""The hook on transformers' FP8 experts, whose own kernels need a GPU and a download."""

import copy
import importlib
import json
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import Identity
from torch.nn.utils.parametrize import register_parametrization

import expertway as ew
from support import quantized
from support.problems import BF16, Data
from support.quantized import decode, random_blocks
from support.reference import assert_same_bits

transformers = pytest.importorskip("transformers")
importlib.import_module("expertway.transformers")
finegrained = importlib.import_module("transformers.integrations.finegrained_fp8")

E, H = 4, 272
E8M0 = torch.float8_e8m0fnu


def build(data, inner, block=(128, 128), apart=True, scale_dtype=torch.float32, gated=True, scheme="dynamic", **config):
    """A module as the loader leaves it, and its decoded weights. With `apart`, gate and up had their own blocks."""
    sizes = {"hidden_size": H, "moe_intermediate_size": inner, "num_experts": E}
    config = SimpleNamespace(**sizes, hidden_act="silu" if gated else "relu2", **config)
    config._experts_implementation = "expertway"
    cls = finegrained.use_experts_implementation(
        type("FP8Experts", (finegrained.FP8Experts,), {}),
        experts_interface=finegrained.ALL_FP8_EXPERTS_FUNCTIONS,
        has_gate=gated,
    )
    module, weights = cls(config, block_size=block, activation_scheme=scheme, has_gate=gated), []
    first = [(E, inner, H)] * (1 + gated) if apart else [(E, 2 * inner, H)]
    for name, shapes in (("gate_up_proj" if gated else "up_proj", first), ("down_proj", [(E, H, inner)])):
        pieces = [random_blocks(data.generator, shape, block or shape[1:]) for shape in shapes]
        pieces = [(values, scales.to(scale_dtype)) for values, scales in pieces]
        weights.append(torch.cat([decode(*piece, block) for piece in pieces], dim=1))
        for suffix, parts in zip(("", "_scale_inv"), zip(*pieces, strict=True), strict=True):
            setattr(module, name + suffix, torch.nn.Parameter(torch.cat(parts, dim=1)))
    return module.to(data.device), weights


def tokens(data):
    return tuple(data.tokens(data.ids(33, E, 2), H).values())


@pytest.mark.parametrize(
    "options",
    [
        {"inner": 256},
        {"inner": 256, "scale_dtype": E8M0},
        {"inner": 256, "scale_dtype": BF16, "scheme": "static"},
        {"inner": 48},
        {"inner": 144},
        {"inner": 144, "apart": False},
        {"inner": 144, "block": None},
        {"inner": 144, "block": None, "apart": False},
        {"inner": 256, "block": (64, 256)},
        {"inner": 144, "gated": False},
        {"inner": 144, "block": (1, 272)},
        {"inner": 144, "block": (24, 512)},
    ],
    ids=str,
)
def test_a_module_matches_float64(device, options):
    data = Data(device)
    (module, weights), inputs = build(data, **options), tokens(data)
    activation = "swiglu" if module.has_gate else "relu2"
    quantized.assert_matches(module(*inputs), quantized.experts(*inputs, *weights, activation))


def test_the_gate_comes_from_the_module_and_gradients_reach_the_tokens(device):
    data = Data(device)
    (module, weights), inputs = build(data, 144, swiglu_limit=1.5, swiglu_alpha=1.25), tokens(data)
    y = module(inputs[0].requires_grad_(), *inputs[1:])
    activation = ew.Activation("swiglu_oai", limit=1.5, alpha=1.25)
    quantized.assert_matches(y, quantized.experts(*inputs, *weights, activation))
    y.sum().backward()
    assert inputs[0].grad.any() and all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize("options", [{"inner": 256}, {"inner": 48}, {"inner": 144, "block": None}], ids=str)
def test_float32_scales_are_read_in_place(options):
    module, _ = build(Data("cpu"), **options)
    operands = ew.transformers._probe.operands(module)
    assert operands["gate_up"].scales.data_ptr() == module.gate_up_proj_scale_inv.data_ptr()
    assert operands["down"].scales.data_ptr() == module.down_proj_scale_inv.data_ptr()


@pytest.mark.parametrize(("options", "dynamic"), [({"inner": 256}, None), ({"inner": 144, "scale_dtype": E8M0}, True)])
@torch.no_grad()
def test_a_module_compiles_whole_before_its_first_eager_call(device, options, dynamic):
    torch.compiler.reset()
    data = Data(device)
    (module, _), inputs = build(data, **options), tokens(data)
    got = torch.compile(module, fullgraph=True, dynamic=dynamic, backend="aot_eager")(*inputs)
    assert_same_bits(got, module(*inputs))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "scale_dtype", "value"),
    [("gate_up_proj", torch.float32, math.inf), ("down_proj", BF16, math.nan), ("down_proj", E8M0, math.nan)],
)
@torch.no_grad()
def test_a_scale_that_is_not_finite_is_refused_by_name(device, fresh_compiler, name, scale_dtype, value, compiled):
    data = Data(device)
    module, _ = build(data, 256, scale_dtype=scale_dtype)
    scales = getattr(module, f"{name}_scale_inv").cpu().float()
    scales[2, 1, 0] = value
    setattr(module, f"{name}_scale_inv", torch.nn.Parameter(scales.to(scale_dtype).to(device)))
    call = torch.compile(module, fullgraph=True, backend="eager") if compiled else module
    for _ in range(2):
        with pytest.raises(Exception if compiled else ew.Error, match=rf"`{name}_scale_inv` is \w+ at \[2, 1, 0\]"):
            call(*tokens(data))


def test_scales_are_checked_once_they_have_values_and_then_no_more(monkeypatch):
    data, names = Data("cpu"), []
    monkeypatch.setattr(ew.transformers._probe, "require_finite_scales", lambda name, scales: names.append(name))
    (module, _), inputs = build(data, 256), tokens(data)
    state = module.state_dict()
    module.to("meta")(*(each.to("meta") for each in inputs))
    assert not names
    module.load_state_dict(state, assign=True)
    for _ in range(3):
        module(*inputs)
    assert names == ["gate_up_proj_scale_inv", "down_proj_scale_inv"]


@pytest.mark.cuda
@torch.no_grad()
def test_a_first_call_inside_a_cuda_graph_leaves_the_scales_to_the_next():
    data = Data("cuda")
    (module, _), inputs, graph = build(data, 256), tokens(data), torch.cuda.CUDAGraph()
    want = copy.deepcopy(module)(*inputs)
    with torch.cuda.graph(graph):
        got = module(*inputs)
    graph.replay()
    assert_same_bits(got, want)
    module.down_proj_scale_inv[0, 0, 0] = math.nan
    with pytest.raises(ew.Error, match="`down_proj_scale_inv` is NaN"):
        module(*inputs)


def test_float32_hidden_states(device):
    data = Data(device)
    (module, weights), (x, *routing) = build(data, 256), tokens(data)
    wide = x.float().requires_grad_()
    got = module(wide, *routing)
    assert got.dtype == torch.float32
    quantized.assert_matches(got.to(BF16), quantized.experts(x, *routing, *weights))
    got.sum().backward()
    assert wide.grad.any()


def packed(module):
    module.down_proj = torch.nn.Parameter(torch.zeros(E, H, 128, dtype=torch.int8), requires_grad=False)


@pytest.mark.parametrize(
    ("options", "corrupt", "message"),
    [
        ({"inner": 80}, None, "do not show whether gate and up, of 80 rows each"),
        ({"inner": 136}, None, "272 by 136, not multiples of 16"),
        ({"inner": 256, "block": (128, 64)}, None, "its blocks are 128 by 64"),
        ({"inner": 256, "block": (1, 128)}, None, "its blocks are 1 by 128"),
        ({"inner": 256}, lambda module: setattr(module, "block_size", (64, 128)), "does not fit its blocks"),
        ({"inner": 256}, lambda module: module.to(BF16), "is torch.bfloat16, not E4M3"),
        ({"inner": 256}, packed, "packed FP4"),
        ({"inner": 256}, lambda module: register_parametrization(module, "down_proj", Identity()), "parametrised"),
    ],
)
def test_what_cannot_be_read_with_certainty_is_refused(options, corrupt, message):
    data = Data("cpu")
    module, _ = build(data, **options)
    if corrupt:
        corrupt(module)
    with pytest.raises(ew.Error, match=f"cannot run (Parametrized)?FP8Experts: .*{message}"):
        module(*tokens(data))


def save_fp8_model(folder, inner, scale_fmt):
    """A Qwen3 as it is published in FP8, but for its dense layers. Returns the first layer's decoded experts."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": H, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_hidden_layers": 1, "num_experts": E, "num_experts_per_tok": 2, "moe_intermediate_size": inner}
    config = transformers.AutoConfig.for_model("qwen3_moe", **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).save_pretrained(folder)
    tensors, generator, weights = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0), {}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in [name for name in tensors if ".experts." in name]:
        data, scales = random_blocks(generator, tensors[name].shape)
        scales = scales.to(E8M0).float() if scale_fmt == "ue8m0" else scales
        tensors |= {name: data, f"{name}_scale_inv": scales}
        weights[name.partition(".experts.")[2]] = decode(data, scales)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": scale_fmt}
    quantization["modules_to_not_convert"] = ["lm_head", "q_proj", "k_proj", "v_proj", "o_proj"]
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization}))
    return [
        torch.stack([torch.cat([weights[f"{e}.{name}_proj.weight"] for name in names]) for e in range(E)])
        for names in (("gate", "up"), ("down",))
    ]


def load_in_fp8(folder, monkeypatch):
    # Its check asks for accelerate, which this load does not use, and decodes the weights if there is no recent GPU.
    quantizer = importlib.import_module("transformers.quantizers.quantizer_finegrained_fp8").FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **options: None)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="expertway")


@pytest.mark.parametrize(("inner", "scale_fmt"), [(128, "ue8m0"), (144, "float")])
@torch.no_grad()
def test_a_checkpoint_through_the_loader(tmp_path, device, monkeypatch, inner, scale_fmt):
    weights = save_fp8_model(tmp_path, inner, scale_fmt)
    model = load_in_fp8(tmp_path, monkeypatch).to(device)
    module, calls = model.model.layers[0].mlp.experts, []
    assert module.down_proj.dtype == quantized.E4M3
    module.register_forward_hook(lambda module, inputs, y: calls.append((inputs, y)))
    assert model(torch.arange(40, device=device)[None]).logits.isfinite().all()
    ((inputs, y),) = calls
    quantized.assert_matches(y, quantized.experts(*inputs, *weights))
    with pytest.raises(TypeError, match="are FP8"):
        ew.transformers.set_recipe(model, "block")


def test_peft_adapts_the_experts_and_never_rounds_an_adapter_to_fp8(tmp_path, device, monkeypatch):
    peft, models = pytest.importorskip("peft"), importlib.import_module("support.peft_models")
    weights = save_fp8_model(tmp_path, 144, "float")
    with pytest.raises(ew.Error, match="down_proj_scale_inv`, which is quantised or a scale"):
        models.adapted(load_in_fp8(tmp_path, monkeypatch), target_parameters=["down_proj_scale_inv"])
    first = models.adapted(load_in_fp8(tmp_path, monkeypatch))
    first.save_pretrained(tmp_path / "adapter")
    options = {"low_cpu_mem_usage": True, "is_trainable": True}
    model = peft.PeftModel.from_pretrained(load_in_fp8(tmp_path, monkeypatch), tmp_path / "adapter", **options)
    outer = model.model.model.layers[0].mlp.experts
    terms = []
    for layer in (outer.base_layer, outer):
        a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
        assert not torch.equal(a, a.to(quantized.E4M3).to(a.dtype))
        b.data *= 4
        terms.append(layer.get_delta_weight("default").detach())
    inputs = tokens(Data(device))
    quantized.assert_matches(outer.to(device)(*inputs), quantized.experts(*inputs, *weights, terms=terms))
    gradients = models.step(model.to(device))
    assert len(gradients) == 5 and all(gradient.any() for gradient in gradients.values())
    with pytest.raises(ew.Error, match=r"cannot be merged .* expertway\.transformers\.from_pretrained"):
        model.merge_and_unload(safe_merge=True)


@pytest.mark.parametrize("inner", [48, 256, 192])
def test_experts_that_transformers_decodes_are_right_or_refused(tmp_path, monkeypatch, inner):
    """It takes 192 rows for two blocks of 96."""
    monkeypatch.setitem(globals(), "H", 256)
    want = save_fp8_model(tmp_path, inner, "float")[1].float().to(BF16)
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert torch.equal(model.model.layers[0].mlp.experts.down_proj, want) == (inner != 192)
    with pytest.raises(ew.Error, match="do not divide the matrices") if inner == 192 else nullcontext():
        model.set_experts_implementation("expertway")
