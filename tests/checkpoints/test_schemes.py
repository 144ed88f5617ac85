"""Each tool's settings and spellings, on files written here. test_tool_checkpoints.py has those of the tools."""

import pytest
import torch

import expertway as ew
from support.checkpoints import BLOCK, E, assert_holds_layer_1, make_fp8, write
from support.packed_checkpoints import (
    FP8,
    MODULES,
    MX,
    NV,
    auto_round,
    awq,
    compressed,
    gptq,
    groups,
    make_int4,
    make_mixed,
    modelopt,
)
from support.problems import BF16, F32

UP = BLOCK + "experts.2.up_proj."
BLOCKS = compressed(**FP8, strategy="block", block_structure=[128, 128])


def torchao(name="Float8WeightOnlyConfig", **data):
    return {"quant_method": "torchao", "quant_type": {"default": {"_type": name, "_data": data}}}


def load_layer(folder, config, tensors, settings=None):
    config = config | ({"quantization_config": settings} if settings else {})
    return ew.MoE.from_pretrained(write(folder, config, tensors), layer=1, dtype=F32)


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        (gptq(64, dynamic={"+:a": {"group_size": 32, "sym": True}, "-:b": {}}), [gptq(64), gptq(sym=True)]),
        (gptq(sym=True, dynamic={"a": {"sym": False}, "b": {"bits": 3}}), [gptq(sym=True), gptq()]),
        (auto_round(bits=8, extra_config={"a": {"bits": 4}, "b": {"bits": 16}}), [gptq(sym=True)]),
        (gptq(dynamic={"-:a": False, "b": None}), [gptq()]),
        (awq(zero_point=False), [awq(sym=True)]),
        (None, [compressed(), compressed(group_size=96, symmetric=False)]),
        (None, [compressed(strategy="channel", group_size=None), compressed(group_size=64)]),
    ],
)
def test_experts_may_differ_in_their_groups_and_zero_points(tmp_path, settings, kinds):
    config, tensors, plain = make_mixed(settings or groups(*kinds), kinds, hidden=224, inner=160)
    layer = load_layer(tmp_path, config, tensors)
    assert layer.gate_up.weight.format == layer.shared_down.weight.format == "int4"
    assert_holds_layer_1(layer, plain)


@pytest.mark.parametrize(
    ("settings", "kinds", "format"),
    [
        (gptq(64, bits=8), None, "int8"),
        (gptq(bits=8, sym=True, desc_act=True, format="gptq_v2"), None, "int8"),
        (gptq(bits=8, sym=True, dynamic={"a": {"bits": 4}}), [gptq(sym=True), gptq(bits=8, sym=True)], "int8"),
        (compressed(num_bits=8, symmetric=False, strategy="channel", group_size=None), None, "int8"),
        (compressed(**NV), ["nvfp4"], "nvfp4"),
        (modelopt("W4A16_NVFP4"), ["nvfp4"], "nvfp4"),
        ({"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, ["nvfp4"], "nvfp4"),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, ["mxfp8"], "mxfp8"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, ["mxfp8"], "mxfp8"),
        (compressed(**FP8, strategy="channel"), ["channel"], "fp8"),
        (modelopt("MXFP8", quantized_layers={"a": modelopt("FP8_PER_CHANNEL_PER_TOKEN")}), ["mxfp8", "channel"], "fp8"),
    ],
)
def test_8_bit_and_nvfp4_weights_stay_so_and_keep_their_values(tmp_path, settings, kinds, format):
    """No group divides the rows, and NVFP4's gates and ups differ in their global scales."""
    config, tensors, plain = make_mixed(settings, kinds or [settings], hidden=168, inner=72)
    layer = load_layer(tmp_path, config, tensors)
    assert layer._weight("gate_up").format == layer._weight("down").format == format
    assert_holds_layer_1(layer, plain)


@pytest.mark.parametrize(
    ("settings", "kind", "end", "corrupt", "message"),
    [
        (compressed(**NV), "nvfp4", "weight_global_scale", None, f"there is no `{UP}weight_global_scale`"),
        (compressed(**NV), "nvfp4", "weight_global_scale", lambda t: t * 0, "holds 0, but scales are divided by it"),
        (compressed(**NV), "nvfp4", "weight_global_scale", lambda t: t.repeat(2), r"scale` has shape \[2\]"),
        (compressed(**NV), "nvfp4", "weight_scale_2", lambda t: torch.ones(()), "scale_2` has no known role"),
        (modelopt("NVFP4"), "nvfp4", "weight_scale_2", None, f"there is no `{UP}weight_scale_2`"),
        (modelopt("NVFP4"), "nvfp4", "weight_scale_2", lambda t: t * torch.inf, "scale_2` is inf"),
        (modelopt("NVFP4"), "nvfp4", "weight_scale", lambda t: t.fill_(torch.nan), "scale` is NaN"),
        (modelopt("NVFP4"), "nvfp4", "weight_scale", lambda t: t.view(torch.uint8), "is U8, but must be F8_E4M3"),
        (modelopt("NVFP4"), "nvfp4", "pre_quant_scale", lambda t: torch.ones(160), "scale` has no known role"),
        (modelopt("MXFP8"), "mxfp8", "weight_scale", lambda t: t.float(), "scale` is F32, but must be F8_E8M0"),
        (modelopt("MXFP8"), "mxfp8", "weight_scale", lambda t: t | 255, "scale` is NaN"),
        (compressed(**FP8, strategy="channel"), "channel", "weight_scale", lambda t: t.T, r"has shape \[1, 96\]"),
        (gptq(bits=8), None, "qzeros", lambda t: t | 255, "zero point of 255 in GPTQ's first format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_8_bit_or_nvfp4_module_is_named(tmp_path, settings, kind, end, corrupt, message):
    config, tensors, _ = make_mixed(settings, [kind or settings], hidden=96)
    old = tensors.pop(UP + end, None)
    with pytest.raises(ew.Error, match=message):
        load_layer(tmp_path, config, tensors | ({UP + end: corrupt(old)} if corrupt else {}))


def test_torchaos_blocks_are_found_from_the_shape_of_its_scales(tmp_path):
    config, tensors, plain = make_fp8(hidden=192, inner=96, block=(48, 32))
    ends = {"_proj.weight_scale_inv": "_proj._weight_scale", "_proj.weight": "_proj._weight_qdata"}
    for old, new in ends.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    assert_holds_layer_1(load_layer(tmp_path, config, tensors, torchao()), plain)
    for end, tensor, message in (
        ("_weight_scale", torch.ones(1, 192), "into equal blocks"),
        ("_weight_scale", torch.ones(96, 6).byte(), "is U8"),
        ("_weight_act_pre_scale", torch.ones(192), "has no known role"),
    ):
        with pytest.raises(ew.Error, match=f"`{UP}{end}` .*{message}"):
            load_layer(tmp_path, config, tensors | {UP + end: tensor}, torchao())


def with_and_without(extra, fuller_targets, other_targets):
    """A layer in which only the up projections are in the group with the `extra` setting."""
    kinds = [compressed(group={"targets": fuller_targets}, **extra), compressed(group={"targets": other_targets})]
    return make_mixed(groups(*kinds), [kinds[1], kinds[0], kinds[1]])


@pytest.mark.parametrize(
    "targets",
    [
        (["re:.*up_proj"], ["Linear"]),
        (["re:.*up_proj"], ["Linear", "re:.*lm_head", "Embedding"]),
        (["Linear"], ["re:.*gate_proj$", "re:.*down"]),
        ([f"{BLOCK}{name}.up_proj" for name in MODULES], ["re:.*_proj"]),
    ],
)
def test_a_module_that_has_lost_its_zero_points_is_not_read_as_symmetric(tmp_path, targets):
    config, tensors, plain = with_and_without({"symmetric": False}, *targets)
    assert_holds_layer_1(load_layer(tmp_path, config, tensors), plain)
    del tensors[UP + "weight_zero_point"]
    with pytest.raises(ew.Error, match=f"no `{UP}weight_zero_point`"):
        load_layer(tmp_path, config, tensors)


@pytest.mark.parametrize(("extra", "end"), [({"symmetric": False}, "zero_point"), ({"actorder": "group"}, "g_idx")])
@pytest.mark.parametrize(
    ("fuller", "other"),
    [(fuller, "Linear") for fuller in ("re:.*fc1", "re:(?!x).*up_proj", "re:.*_proj", "Linear")]
    + [("re:.*fc1", "re:.*experts")],
)
def test_targets_that_do_not_excuse_a_missing_tensor_are_named(tmp_path, extra, end, fuller, other):
    config, tensors, _ = with_and_without(extra, [fuller], [other])
    with pytest.raises(ew.Error, match=f"no `.*_proj.weight_{end}`, .*`targets` in config.json do not put"):
        load_layer(tmp_path, config, tensors)


def test_groups_of_another_size_do_not_excuse_a_missing_tensor_if_there_are_as_many(tmp_path):
    fuller = compressed(group={"targets": ["re:.*_proj"]}, group_size=96, symmetric=False)
    config, tensors, _ = make_int4(compressed(group_size=96), inner=160)
    with pytest.raises(ew.Error, match=r"no `.*_proj.weight_zero_point`"):
        load_layer(tmp_path, config, tensors, groups(fuller, compressed(group_size=128)))


def stacked(tensors, joint):
    """`tensors`, with those of the routed experts in stacks."""
    tensors = dict(tensors)
    for end in [name.removeprefix(UP + "weight") for name in tensors if name.startswith(UP)]:
        for name, projections in (("gate_up", ("gate", "up")), ("down", ("down",))):
            each = [[f"{BLOCK}experts.{e}.{p}_proj.weight{end}" for p in projections] for e in range(E)]
            stack = torch.stack([torch.cat([tensors.pop(key) for key in keys]) for keys in each])
            tensors[f"{BLOCK}experts.{name}_proj{end.replace('_', joint, 1)}"] = stack
    return tensors


def test_a_stack_answers_to_the_targets_of_the_modules_that_it_was_made_of(tmp_path):
    fuller = compressed(group={"targets": [r"re:.*\.(gate|up|down)_proj$"]}, symmetric=False)
    config, tensors, plain = make_int4(fuller)
    tensors, settings = stacked(tensors, "_"), groups(fuller, compressed())
    assert_holds_layer_1(load_layer(tmp_path, config, tensors, settings), plain)
    del tensors[f"{BLOCK}experts.gate_up_proj_zero_point"]
    with pytest.raises(ew.Error, match=r"no `.*gate_up_proj.weight_zero_point`"):
        load_layer(tmp_path, config, tensors, settings)


@pytest.mark.parametrize("joint", [".weight_", "_"])
@pytest.mark.parametrize(
    ("settings", "kind"),
    [(compressed(symmetric=False), None), (compressed(**MX), "mxfp4"), (compressed(**NV), "nvfp4")],
)
def test_experts_may_be_stacked(tmp_path, settings, kind, joint):
    config, tensors, plain = make_mixed(settings, [kind or settings])
    tensors = stacked(tensors, joint)
    assert_holds_layer_1(load_layer(tmp_path, config, tensors), plain)
    for codes in (f"{BLOCK}experts.down_proj{joint}{role}" for role in ("packed", "scale")):
        with pytest.raises(ew.Error, match=f"`{codes}` has shape"):
            load_layer(tmp_path, config, tensors | {codes: tensors[codes][1:]})


@pytest.mark.parametrize(
    ("settings", "block"),
    [
        (BLOCKS, (128, 128)),
        (compressed(**FP8, strategy="tensor"), None),
        (modelopt("FP8"), None),
        ({"producer": {"name": "modelopt"}, "quant_algo": "FP8"}, None),
    ],
)
def test_fp8_is_read_under_each_tools_names(tmp_path, settings, block):
    config, tensors, plain = make_fp8(block=block)
    tensors = {name.removesuffix("_inv"): tensor for name, tensor in tensors.items()}
    layer = load_layer(tmp_path, config, tensors | {UP + "input_scale": torch.ones(())}, settings)
    assert layer.down.dtype == torch.float8_e4m3fn
    assert_holds_layer_1(layer, plain)
    for end, message in (("pre_quant_scale", "has no known role"), ("weight_scale", "has shape")):
        with pytest.raises(ew.Error, match=f"`{UP}{end}` {message}"):
            load_layer(tmp_path, config, tensors | {UP + end: torch.ones(80, 1)}, settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (compressed(top={"smoothing_config": {"alpha": 1}}), "`smoothing_config` .* it is unknown"),
        (compressed(codebook="nf4"), "`codebook` .* it is unknown"),
        (compressed(top={"moe_sparsity_config": {"method": "novice"}}), "`moe_sparsity_config`"),
        (compressed(top={"config_groups": {}}), "`config_groups` .* must have a group with `weights`"),
        (compressed(top={"format": "dense"}), '`format` in config.json is "dense"'),
        (compressed(group={"output_activations": {"num_bits": 8}}), "`output_activations`"),
        (compressed(**MX, symmetric=False), "`symmetric` in config.json is false"),
        (compressed(**MX, group_size=16), "`group_size` in config.json is 16, but must be 32"),
        (compressed(**FP8, group_size=16), "`group_size` .* is 16, but FP8 in blocks that are not a multiple of 32"),
        (compressed(**NV | {"group_size": 24}), "`group_size` in config.json is 24, but must be a multiple of 16"),
        (compressed(**NV, num_bits=8), "`num_bits` in config.json is 8, but must be 4"),
        (compressed(**FP8, strategy="block"), "has no `block_structure`"),
        (compressed(**FP8, strategy="block", block_structure=[16, 16]), r"`block_structure` .* is \[16,16\]"),
        (groups(BLOCKS, compressed(top={"format": "mxfp6-pack-quantized"})), "fits none .* MXFP6 is not supported"),
        (groups(compressed(group_size=96), compressed(group_size=128)), "fit two of the block or group sizes"),
        (modelopt("NVFP4_AWQ"), '`quant_algo` in config.json is "NVFP4_AWQ", but .*`pre_quant_scale`'),
        (modelopt("NVFP4_SVD"), "SVDQuant"),
        (modelopt("MXFP4", group_size=16), "`group_size` in config.json is 16, but must be 32"),
        (modelopt(None, quantization=modelopt("FP8", lora_rank=8)), "`lora_rank` .* adapters are not"),
        (gptq(dynamic={"a": {"format": "gptq_v2"}}), "`format` .* the same for all modules"),
        (auto_round(extra_config={"a": {"packing_format": "auto_round"}}), "`packing_format` .* the same for all"),
        (modelopt("W4A16_AWQ"), "`pre_quant_scale`"),
        (modelopt("IQ2_S"), '`quant_algo` in config.json is "IQ2_S", but must be FP8'),
        (modelopt("FP8", pre_quant_scale=True), "`pre_quant_scale` in config.json is true"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W8A8_SQ_PER_CHANNEL"}}), "SmoothQuant"),
        (auto_round(rotation_config={"block_size": 32}), "`rotation_config` .* transforms are not supported"),
        (auto_round(extra_config={"a": {"rotation_config": {"block_size": 32}}}), "`rotation_config`"),
        (auto_round(extra_config={"a": {"data_type": "mx_int"}}), '`data_type` in config.json is "mx_int"'),
        (auto_round(data_type="nvfp4_v2"), '`data_type` in config.json is "nvfp4_v2"'),
        (auto_round(data_type="mx_fp", bits=6), "MXFP6 is not supported"),
        (awq(bits=8), "int8 in AWQ's layout is not supported"),
        ({"quant_method": "mxfp8", "weight_block_size": [32, 32]}, r"`weight_block_size` .* must be \[1, 32\]"),
        ({"quant_method": "mxfp8", "moe_quant_algo": "W4A8_AWQ"}, '`moe_quant_algo` in config.json is "W4A8_AWQ"'),
        (torchao("Int4WeightOnlyConfig"), '`_type` in config.json is "Int4WeightOnlyConfig"'),
        (torchao(activation_value_ub=1200.0), "`activation_value_ub` .* bounds on activations"),
        (torchao() | {"quant_type": "int8_weight_only"}, "`quant_type` in config.json is"),
        (auto_round(act_bits=8, act_dynamic=False), "`act_dynamic` in config.json is false"),
        (auto_round(sym=False), "has no `packing_format`"),
        (auto_round(packing_format="mlx"), '`packing_format` in config.json is "mlx"'),
        ({"quant_method": "fp8", "expert_dtype": "int2"}, '`expert_dtype` in config.json is "int2"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_damaged_unknown_or_unsupported_is_named(tmp_path, settings, message):
    config, tensors, _ = make_int4(compressed(group_size=96))
    with pytest.raises(ew.Error, match=message):
        load_layer(tmp_path, config, tensors, settings)


def test_int4_in_bytes_must_be_within_its_range(tmp_path):
    def module(generator, settings, shape, order_seed):
        codes = torch.randint(-8, 8, shape, generator=generator)
        zeros, scales = codes[:, :1].char(), torch.rand(shape[0], 1, generator=generator)
        return {"weight": codes.char(), "weight_scale": scales, "weight_zero_point": zeros}, (codes - zeros) * scales

    settings = compressed(strategy="channel", symmetric=False, top={"format": "int-quantized"})
    config, tensors, plain = make_int4(settings, module=module)
    assert_holds_layer_1(load_layer(tmp_path, config, tensors), plain)
    tensors[UP + "weight"][1, 1] = 8
    with pytest.raises(ew.Error, match=f"`{UP}weight` holds 8, but int4 goes from -8 to 7"):
        load_layer(tmp_path, config, tensors)
    # Where the settings also have int8, only the targets can show that a module is int4.
    wider = compressed(strategy="channel", symmetric=False, num_bits=8, top={"format": "int-quantized"})
    settings["config_groups"]["group_0"]["targets"] = ["re:.*down_proj"]
    layer = load_layer(tmp_path, config, tensors, groups(settings, wider))
    assert (layer.gate_up.weight.format, layer.down.weight.format) == ("int8", "int4")


def test_int8_in_a_stack_that_has_lost_its_scales_is_not_taken_for_weights(tmp_path):
    config, _, plain = make_int4(compressed(num_bits=8, top={"format": "int-quantized"}))
    tensors = {name: each.fill_(37) if name.endswith("_proj") else each for name, each in stacked(plain, "_").items()}
    with pytest.raises(ew.Error, match="holds codes, but there is no"):
        load_layer(tmp_path, config, tensors)


@pytest.mark.parametrize("kind", ["an FP8", "an integer"])
def test_a_stack_may_hold_its_codes_as_wider_floats(tmp_path, kind):
    """As llm-compressor's do. Weights that were stacked before they were rounded are no codes."""

    def module(generator, settings, shape, order_seed):
        codes = torch.randint(-8, 8, shape, generator=generator)
        scales = torch.rand(*((1,) if kind == "an FP8" else (shape[0], 1)), generator=generator)
        narrow = codes.to(torch.float8_e4m3fn if kind == "an FP8" else torch.int8)
        return {"weight": narrow, "weight_scale": scales}, codes * scales

    integers = compressed(strategy="channel", top={"format": "int-quantized"})
    settings = compressed(**FP8, strategy="tensor") if kind == "an FP8" else integers
    config, tensors, plain = make_int4(settings, hidden=160, inner=96, module=module)
    tensors = {name: each.to(BF16) if name.endswith("_proj") else each for name, each in stacked(tensors, "_").items()}
    layer = load_layer(tmp_path, config, tensors)
    assert layer._weight("down").format == ("fp8" if kind == "an FP8" else "int4")
    assert_holds_layer_1(layer, plain)
    for lost in ("down_proj_scale", "gate_up_proj_scale", "_proj_scale"):
        rest = {name: tensor for name, tensor in tensors.items() if not name.endswith(lost)}
        with pytest.raises(ew.Error, match=f"holds codes, but there is no `.*{lost}`"):
            load_layer(tmp_path, config, rest)
    tensors[f"{BLOCK}experts.down_proj"][2, 1, 1] = 1.0625
    with pytest.raises(ew.Error, match=f"down_proj` has scales, but holds 1.0625, which is not {kind} code"):
        load_layer(tmp_path, config, tensors)
