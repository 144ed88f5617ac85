"""Whole models with low-bit experts, against transformers' own code on the values that they stand for."""

import copy
import json
import os

import pytest
import torch
from safetensors.torch import load, load_file, save, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import expertway as ew
from support.checkpoints import INDEX, SINGLE
from support.packed_checkpoints import awq, compressed, gptq
from support.problems import BF16, F16, F32, Data
from support.reference import assert_matches, assert_same_bits
from support.transformers_checkpoints import TOKENS, eager, logits, write_model

transformers = pytest.importorskip("transformers")
from_pretrained = pytest.importorskip("expertway.transformers").from_pretrained

UP, Q = "model.layers.1.mlp.experts.2.up_proj.", "model.layers.0.self_attn.q_proj."


def low_bit_names(model):
    return {name.removesuffix(".header") for name in model.state_dict() if name.endswith(".header")}


@pytest.mark.parametrize(
    ("name", "settings", "sizes"),
    [
        ("qwen3_moe", gptq(desc_act=True), {"num_experts": 8}),
        ("qwen2_moe", awq(), {}),
        ("mixtral", compressed(), {}),
        ("deepseek_v3", compressed(), {}),
        ("gpt_oss", {"quant_method": "mxfp4"}, {}),
    ],
)
def test_a_low_bit_checkpoint_gives_the_logits_of_its_values_and_saves(tmp_path, name, settings, sizes):
    """With 8 experts the router is int4 too. In float32, no rounding turns a near tie in it."""
    model = from_pretrained(write_model(tmp_path, name, settings, **sizes), dtype=F32)
    assert {"model.layers.1.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"} <= low_bit_names(model)
    assert ("model.layers.0.self_attn.o_proj.weight" in low_bit_names(model)) == (name != "gpt_oss")
    assert_matches(logits(model), logits(eager(tmp_path / "plain")).double())
    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    assert_same_bits(logits(from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize(("settings", "options"), [(gptq(), {}), (None, {"quantize": "fp8"})])
def test_num_parameters_counts_quantised_weights_but_not_as_trainable(tmp_path, settings, options):
    folder, plain = write_model(tmp_path, "qwen3_moe", settings), eager(tmp_path / "plain")
    model = from_pretrained(folder, **options)
    assert model.num_parameters() == sum(each.numel() for each in plain.parameters())
    assert model.model.num_parameters(exclude_embeddings=True) == plain.model.num_parameters(exclude_embeddings=True)
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable < plain.num_parameters()


def test_layers_that_a_checkpoint_leaves_in_16_bits_stay_so_unless_asked(tmp_path):
    folder = write_model(tmp_path, "qwen3_moe", gptq(), quantised=r"1\.mlp\.experts")
    model = from_pretrained(folder, dtype="float32")
    assert len(low_bit_names(model)) == 2 and len(low_bit_names(from_pretrained(folder, quantize="int4"))) == 4
    assert_matches(logits(model), logits(eager(tmp_path / "plain")).double())
    with pytest.raises(ValueError, match="never requantised"):
        from_pretrained(folder, quantize="fp6")


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("qwen2_moe", "int4", {"group_size": 32}),
        ("granitemoe", "fp6", {}),
        ("gpt_oss", "mxfp4", {}),
        ("qwen3_moe", "nvfp4", {}),
        ("mixtral", "mxfp8", {}),
        ("gpt_oss", "int8", {}),
        ("mixtral", "fp8", {"block": "channel"}),
        ("granitemoe", "fp8", {"block": (32, 32)}),
    ],
)
@torch.no_grad()
def test_a_16_bit_checkpoint_is_quantised_as_it_loads(tmp_path, name, format, options):
    model, want = from_pretrained(write_model(tmp_path, name), quantize=format, **options), eager(tmp_path / "plain")
    assert model.dtype == BF16 and len(low_bit_names(model)) == 4
    for key in low_bit_names(model):
        weight = want.get_parameter(key).mT if name == "gpt_oss" else want.get_parameter(key)
        weight.copy_(ew.quantize(weight.bfloat16(), format, **options).dequantize(F32))
    model.save_pretrained(tmp_path / "saved")
    assert_matches(logits(from_pretrained(tmp_path / "saved", dtype=F32)), logits(want).double())


class Peak(TorchDispatchMode):
    """The most bytes alive at once behind the 16-bit tensors that are as wide as an expert."""

    def __init__(self, width):
        super().__init__()
        self.width, self.alive, self.bytes = width, {}, 0

    def see(self, tensor):
        wide = isinstance(tensor, torch.Tensor) and {self.width, 2 * self.width} & set(tensor.shape)
        if wide and tensor.is_cpu and tensor.dtype == BF16:
            self.alive[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
            self.bytes = max(self.bytes, sum(self.alive.values()))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in torch.utils._pytree.tree_leaves((args, result)):
            self.see(tensor)
        return result


@pytest.mark.parametrize(
    ("name", "size"), [("qwen3_moe", "moe_intermediate_size"), ("granitemoe", "intermediate_size")]
)
def test_at_most_one_layers_experts_are_ever_in_16_bits(tmp_path, name, size):
    folder = write_model(tmp_path, name, num_hidden_layers=4, **{size: 160})
    layer_bytes = 4 * 3 * 160 * 64 * 2
    with Peak(160) as peak:
        model = from_pretrained(folder, quantize="int4")
    assert layer_bytes / 2 < peak.bytes <= layer_bytes and all(storage.expired() for storage in peak.alive)
    with open("/proc/self/maps") as mappings:
        assert str(folder) not in mappings.read()
    assert sum(buffer.nbytes for key, buffer in model.named_buffers() if "experts" in key) < 0.33 * 4 * layer_bytes
    for format, block in (("fp8", None), ("fp8", "channel"), ("nvfp4", None)):
        with Peak(160) as peak:
            from_pretrained(folder, quantize=format, block=block)
        assert layer_bytes / 2 < peak.bytes <= layer_bytes
    with Peak(160) as unquantised:
        from_pretrained(folder)
    assert unquantised.bytes >= 4 * layer_bytes


def test_experts_that_are_stored_quantised_are_never_in_16_bits(tmp_path):
    folder = write_model(tmp_path, "qwen3_moe", gptq(bits=8), quantised="experts", moe_intermediate_size=160)
    with Peak(160) as peak:
        assert len(low_bit_names(from_pretrained(folder, dtype=BF16))) == 4
    assert peak.bytes == 0


def test_the_model_moves_generates_compiles_trains_and_takes_a_state_dict(tmp_path, device):
    model = from_pretrained(write_model(tmp_path, "mixtral", awq()), dtype=F16, attn_implementation="eager").to(device)
    tokens, want = TOKENS.to(device), logits(model)
    assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (1, 23)
    block, x = model.model.layers[0].mlp, torch.ones(1, 3, 64, dtype=F16, device=device)
    with torch.no_grad():
        assert_same_bits(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))
    other = copy.deepcopy(model)
    for name, buffer in other.named_buffers():
        if name.endswith(".data"):
            buffer.zero_()
    other.load_state_dict(load(save(model.state_dict())))
    assert_same_bits(logits(other), want)
    model(tokens, labels=tokens).loss.backward()
    assert model.model.embed_tokens.weight.grad.abs().sum() > 0
    with pytest.raises(TypeError, match="those of `model` are quantised"):
        ew.transformers.set_recipe(model, "block")
    model.set_experts_implementation("eager")
    with pytest.raises(ew.Error, match="quantised, which 'eager' cannot run"):
        logits(model)


def test_a_saved_model_is_refused_by_loaders_that_would_make_up_its_experts(tmp_path, monkeypatch):
    from_pretrained(write_model(tmp_path, "mixtral"), quantize="int4").save_pretrained(tmp_path)
    with pytest.raises(ew.Error, match=r"expertway\.transformers\.from_pretrained"):
        eager(tmp_path)
    with pytest.raises(ew.Error, match=r"saved by expertway\.transformers"):
        ew.MoE.from_pretrained(tmp_path, layer=0)
    # As if Expertway had not been imported.
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "expertway")
    for table in (ew.transformers.ALL_EXPERTS_FUNCTIONS, ew.transformers.ALL_FP8_EXPERTS_FUNCTIONS):
        monkeypatch.delitem(table._global_mapping, "expertway")
    with pytest.raises(ValueError, match='experts_implementation="expertway"` is not supported'):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("source", "key", "corrupt", "message"),
    [
        ("gptq", UP + "scales", None, f"there is no `{UP}scales`"),
        ("gptq", "model.layers.0.self_attn.q_proj.qweight", None, r"there is no `.*0\.self_attn\.q_proj\.qweight`"),
        ("gptq", "model.norm.weight", None, "nothing for `model.norm.weight`"),
        ("gptq", "model.layers.0.self_attn.q_proj.bias", lambda t: torch.ones(64), "bias` is not all zeros"),
        ("gptq", "model.norm.weight", lambda t: t[:1], r"`model.norm.weight` has shape \[1\]"),
        ("plain", UP + "weight", None, r"do not make the shape \[4, 192, 64\]"),
        ("plain", UP + "weight", lambda t: t[:8], r"do not make the shape \[4, 192, 64\]"),
        ("plain", UP + "weight", lambda t: t * torch.inf, "cannot quantise expert 2 of"),
        ("plain", UP + "weight", lambda t: t.to(torch.float8_e4m3fn), "up_proj.weight` is F8_E4M3"),
        ("saved", "model.layers.1.mlp.experts.down_proj.header", lambda t: t + 1, "has version 2"),
        (
            "saved",
            "model.layers.1.mlp.experts.down_proj.header",
            None,
            "nothing for `model.layers.1.mlp.experts.down_proj`",
        ),
        ("saved", "model.layers.1.mlp.experts.down_proj.zeros", None, "that calls for"),
    ],
)
def test_a_tensor_that_is_missing_or_does_not_fit_is_refused_by_name(tmp_path, source, key, corrupt, message):
    folder = write_model(tmp_path, "qwen3_moe", gptq() if source == "gptq" else None)
    if source == "saved":
        from_pretrained(folder, quantize="int4").save_pretrained(folder)
    tensors = load((folder / SINGLE).read_bytes())
    old = tensors.pop(key, None)
    save_file(tensors | ({key: corrupt(old)} if corrupt else {}), folder / SINGLE)
    with pytest.raises(ew.Error, match=f"cannot load {folder}: .*{message}"):
        from_pretrained(folder, quantize="int4")


@pytest.mark.parametrize(
    ("settings", "sizes", "message"),
    [
        (gptq(), {"num_local_experts": 3}, "experts.3.*has no known role"),
        (gptq(), {"num_local_experts": 10**9}, "1000000000 experts, but it must have 1 to 2048"),
        (None, {"intermediate_size": 2**20}, "do not make the shape"),
    ],
)
def test_a_config_that_contradicts_the_files_is_refused(tmp_path, settings, sizes, message):
    with pytest.raises(ew.Error, match=message):
        from_pretrained(write_model(tmp_path, "mixtral", settings), quantize="int4", **sizes)


def add_tensors(folder, tensors):
    save_file(load((folder / SINGLE).read_bytes()) | tensors, folder / SINGLE)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        (None, {UP + "weight": torch.ones(96, 64).char(), UP + "weight_scale": torch.ones(96, 1)}, "is I8"),
        (compressed(), {Q + "weight": torch.ones(64, 64).char(), Q + "weight_scale": torch.ones(64, 1)}, "is I8"),
        (None, {"model.norm.weight": torch.ones(64).bool()}, "is BOOL"),
        (None, {UP + "weight_scale": torch.ones(96, 1)}, "would be dropped unread"),
        (compressed(), {Q + "weight_zero_point": torch.ones(64, 1).char()}, "would be dropped unread"),
        (None, {Q + "weight.absmax": torch.ones(64)}, "would be dropped unread"),
        (awq(), {"model.layers.0.mlp.act.scales": torch.ones(64)}, "would be dropped unread"),
        (gptq(), {"model.layers.0.self_attn.o_proj.lora_A": torch.ones(8, 64)}, "has no known role"),
    ],
)
def test_a_tensor_that_would_be_cast_to_floats_or_dropped_is_refused_by_name(tmp_path, settings, tensors, message):
    folder = write_model(tmp_path, "qwen3_moe", settings, quantised="experts|o_proj")
    add_tensors(folder, tensors)
    with pytest.raises(ew.Error, match=f"`{next(iter(tensors))}` {message}"):
        from_pretrained(folder, quantize="int4")


@pytest.mark.parametrize(
    ("name", "settings", "key", "value"),
    [
        ("qwen3_moe", gptq(), UP + "scales", torch.nan),
        ("qwen3_moe", gptq(), Q + "scales", torch.inf),
        ("qwen3_moe", awq(), UP + "scales", -torch.inf),
        ("qwen3_moe", compressed(), UP + "weight_scale", torch.inf),
        ("gpt_oss", {"quant_method": "mxfp4"}, "model.layers.1.mlp.experts.down_proj_scales", 255),
        ("qwen3_moe", None, "model.layers.1.mlp.experts.down_proj.scales", torch.nan),
        ("qwen3_moe", None, "model.layers.1.mlp.experts.gate_up_proj.zeros", torch.inf),
    ],
)
def test_a_scale_that_is_not_finite_is_refused_by_name(tmp_path, name, settings, key, value):
    folder = write_model(tmp_path, name, settings)
    if settings is None:
        from_pretrained(folder, quantize="int4").save_pretrained(folder)
    scales = load((folder / SINGLE).read_bytes())[key]
    scales[1, 1] = value
    add_tensors(folder, {key: scales})
    with pytest.raises(ew.Error, match=rf"cannot load {folder}: `{key}` is \S+ at \[1, 1.*must be finite"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "block", "settings"),
    [("qwen3_moe", "mlp", None), ("qwen3_moe", "mlp", gptq()), ("mixtral", "block_sparse_moe", None)],
)
def test_a_recipes_history_is_skipped(tmp_path, name, block, settings):
    folder = write_model(tmp_path, name, settings, quantised="experts")

    def results():
        models = (from_pretrained(folder, quantize=format) for format in (None, "int4"))
        return [*map(logits, models), ew.MoE.from_pretrained(folder, layer=1, dtype=F32)(torch.ones(64))]

    want = results()
    start = f"model.layers.1.{block}.experts.expertway_recipe."
    add_tensors(folder, {start + end: torch.ones(6, 16) for end in ("amax_history", "x.scale")})
    for got, expected in zip(results(), want, strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_float32_hidden_states(tmp_path, device, dtype):
    model = from_pretrained(write_model(tmp_path, "qwen3_moe"), quantize="int4", dtype=dtype)
    module, data = model.model.layers[0].mlp.experts, Data("cpu", F16 if dtype == F16 else BF16)
    x, *routing = data.tokens(data.ids(9, 4, 2), 64).values()
    want, wide = module(x.float(), *routing).double(), x.float().to(device).requires_grad_()
    got = module.to(device)(wide, *(each.to(device) for each in routing))
    assert got.dtype == F32
    assert_matches(got.to(x.dtype), want)
    got.sum().backward()
    assert wide.grad.any()


@pytest.mark.parametrize(("dtype", "narrow"), [(BF16, BF16), (F16, F16), (F32, BF16)], ids=str)
def test_float32_hidden_states_are_narrowed_off_the_cpu(tmp_path, monkeypatch, dtype, narrow):
    """The meta device stands in for a GPU."""
    model, seen = from_pretrained(write_model(tmp_path, "qwen3_moe"), quantize="int4", dtype=dtype).to("meta"), []
    monkeypatch.setattr(ew.transformers, "experts", lambda x, *args, **options: seen.append(x.dtype) or x)
    with torch.device("meta"):
        y = model.model.layers[0].mlp.experts(torch.empty(3, 64), torch.empty(3, 2).long(), torch.empty(3, 2))
    assert (seen, y.dtype) == ([narrow], F32)


def test_of_two_copies_of_a_tensor_the_index_chooses(tmp_path):
    folder = write_model(tmp_path, "qwen3_moe", gptq())
    want, tensors = logits(from_pretrained(folder)), load((folder / SINGLE).read_bytes())
    stale = {name: tensors[name] * 2 for name in (UP + "scales", "lm_head.weight")}
    (folder / SINGLE).rename(folder / "a.safetensors")
    save_file(stale | {"model.norm.weight": tensors["model.norm.weight"]}, folder / "b.safetensors")
    files = dict.fromkeys(tensors, "a.safetensors") | {"model.norm.weight": "b.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    assert_same_bits(logits(from_pretrained(folder)), want)


def test_a_part_that_the_model_lacks_may_be_quantised_in_any_way(tmp_path):
    folder, extra = write_model(tmp_path, "qwen3_moe", gptq()), "model.layers.2.self_attn."
    want = logits(from_pretrained(folder))
    add_tensors(folder, {extra + end: torch.ones(8).char() for end in ("q_proj.weight", "q_proj.SCB", "k_scale")})
    assert_same_bits(logits(from_pretrained(folder)), want)


def test_an_unknown_model_type_loads_as_the_class_that_it_names(tmp_path):
    folder = write_model(tmp_path, "deepseek_v3")
    want, config = logits(from_pretrained(folder, quantize="int4")), json.loads((folder / "config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "its_code.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    from_pretrained(folder, quantize="int4", attn_implementation="sdpa").save_pretrained(tmp_path / "saved")
    assert_same_bits(logits(from_pretrained(tmp_path / "saved")), want)
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["ItsOwnForCausalLM"]}))
    with pytest.raises(ew.Error, match=r"'kimi_k2'.*ItsOwnForCausalLM.*`model_class`"):
        from_pretrained(folder)
    model = from_pretrained(folder, quantize="int4", model_class=transformers.DeepseekV3ForCausalLM)
    assert_same_bits(logits(model), want)


def test_a_device_map_puts_stored_and_newly_quantised_weights_on_the_device(tmp_path, device):
    pytest.importorskip("accelerate")
    folder = write_model(tmp_path, "qwen3_moe", gptq(), quantised=r"1\.mlp\.experts|q_proj")
    model = from_pretrained(folder, quantize="int4", device_map=device)
    assert len(low_bit_names(model)) == 6
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert_same_bits(logits(model), logits(from_pretrained(folder, quantize="int4").to(device)))


def test_files_are_checked_before_transformers_sees_them(tmp_path):
    folder = write_model(tmp_path, "mixtral", gptq(bits=3))
    with pytest.raises(ew.Error, match=r"`bits` in config\.json is 3"):
        from_pretrained(folder)
    names = list(load_file(folder / SINGLE))
    os.truncate(folder / "plain" / SINGLE, 10_000)
    with pytest.raises(ew.Error, match="is cut off"):
        from_pretrained(folder / "plain", quantize="int4")
    (folder / "plain" / SINGLE).unlink()
    (folder / "plain" / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, f"../{SINGLE}")}))
    (folder / "plain/config.json").write_text(json.dumps({"quantization_config": gptq()}))
    with pytest.raises(ew.Error, match="only name files inside"):
        from_pretrained(folder / "plain")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "int3"}, ValueError, "`quantize` is 'int3'"),
        ({"dtype": "int8"}, TypeError, "`dtype` is 'int8'"),
        ({"variant": "fp16"}, TypeError, "`variant` is not an option"),
        ({"model_class": "AutoModel"}, TypeError, "`model_class` is 'AutoModel'"),
        ({"quantize": "int4", "device_map": "meta"}, ValueError, "`device_map` is 'meta'"),
        ({"quantize": "fp6", "device_map": {"": torch.device("meta")}}, ValueError, "'meta' does not hold"),
        ({}, ew.Error, "no such folder"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        from_pretrained(tmp_path / "absent", **options)
