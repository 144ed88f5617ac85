"""Each tool's settings and spellings, on files written here. test_tool_checkpoints.py has those of the tools."""

import itertools

import pytest
import torch

import expertway as ew
from support.checkpoints import BLOCK, E, assert_holds_layer_1, make_fp8, write
from support.low_bit import MXFP4, random_parts, to_stream
from support.packed_checkpoints import MODULES, awq, compressed, gptq, int4_module, make_int4
from support.problems import BF16, F32

UP = BLOCK + "experts.2.up_proj."
MX = {"type": "float", "top": {"format": "mxfp4-pack-quantized"}}
FP8 = {"type": "float", "num_bits": 8, "top": {"format": "float-quantized"}}
BLOCKS = compressed(**FP8, strategy="block", block_structure=[128, 128])


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | others


def auto_round(**others):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True} | others


def groups(*settings):
    """One model's settings, from several that have a group each."""
    own = [each["config_groups"]["group_0"] | {"format": each["format"]} for each in settings]
    return compressed(top={"format": "mixed-precision", "config_groups": {f"g{n}": g for n, g in enumerate(own)}})


def load_layer(folder, config, tensors, settings=None):
    config = config | ({"quantization_config": settings} if settings else {})
    return ew.MoE.from_pretrained(write(folder, config, tensors), layer=1, dtype=F32)


def mxfp4_module(generator, settings, shape, order_seed):
    parts = random_parts(generator, MXFP4, *shape)
    return {"weight_packed": to_stream(parts.codes, 4), "weight_scale": parts.scales}, parts.values().float()


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        (gptq(64, dynamic={"+:a": {"group_size": 32, "sym": True}, "-:b": {}}), [gptq(64), gptq(sym=True)]),
        (gptq(sym=True, dynamic={"a": {"sym": False}, "b": {"bits": 8}}), [gptq(sym=True), gptq()]),
        (auto_round(bits=8, extra_config={"a": {"bits": 4}, "b": {"bits": 16}}), [gptq(sym=True)]),
        (gptq(dynamic={"-:a": False, "b": None}), [gptq()]),
        (awq(zero_point=False), [awq(sym=True)]),
        (None, [compressed(), compressed(group_size=96, symmetric=False)]),
        (None, [compressed(strategy="channel", group_size=None), compressed(group_size=64)]),
    ],
)
def test_experts_may_differ_in_their_groups_and_zero_points(tmp_path, settings, kinds):
    calls = iter(range(100))

    def module(generator, _, shape, order_seed):
        return int4_module(generator, kinds[next(calls) % len(kinds)], shape)

    config, tensors, plain = make_int4(settings or groups(*kinds), hidden=224, inner=160, module=module)
    layer = load_layer(tmp_path, config, tensors)
    assert layer.gate_up.weight.format == layer.shared_down.weight.format == "int4"
    assert_holds_layer_1(layer, plain)


def with_and_without(extra, fuller_targets, other_targets):
    """A layer in which only the up projections are in the group with the `extra` setting."""
    kinds = [compressed(group={"targets": fuller_targets}, **extra), compressed(group={"targets": other_targets})]
    calls = itertools.cycle([1, 0, 1])

    def module(generator, _, shape, order_seed):
        return int4_module(generator, kinds[next(calls)], shape)

    return make_int4(groups(*kinds), module=module)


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
@pytest.mark.parametrize("settings", [compressed(symmetric=False), compressed(**MX)], ids=["int4", "mxfp4"])
def test_experts_may_be_stacked(tmp_path, settings, joint):
    config, tensors, plain = make_int4(settings, module=mxfp4_module if "mx" in settings["format"] else int4_module)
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
        (compressed(**FP8, strategy="channel"), "FP8 by channel is not supported"),
        (compressed(**FP8, strategy="block"), "has no `block_structure`"),
        (compressed(**FP8, strategy="block", block_structure=[32, 32]), r"`block_structure` .* is \[32,32\]"),
        (groups(BLOCKS, compressed(top={"format": "nvfp4-pack-quantized"})), "fits none .* NVFP4 is not supported"),
        (groups(compressed(group_size=96), compressed(group_size=128)), "fit two of the block or group sizes"),
        (modelopt("NVFP4"), '`quant_algo` in config.json is "NVFP4", but NVFP4 is not supported'),
        (modelopt("MXFP4", group_size=16), "`group_size` in config.json is 16, but must be 32"),
        (modelopt(None, quantization=modelopt("FP8", lora_rank=8)), "`lora_rank` .* adapters are not"),
        (gptq(dynamic={"a": {"format": "gptq_v2"}}), "`format` .* the same for all modules"),
        (auto_round(extra_config={"a": {"packing_format": "auto_round"}}), "`packing_format` .* the same for all"),
        (modelopt("W4A16_AWQ"), "`pre_quant_scale`"),
        (modelopt("IQ2_S"), '`quant_algo` in config.json is "IQ2_S", but must be FP8'),
        (modelopt("FP8", pre_quant_scale=True), "`pre_quant_scale` in config.json is true"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), "MXFP8 is not supported"),
        (auto_round(rotation_config={"block_size": 32}), "`rotation_config` .* transforms are not supported"),
        (auto_round(extra_config={"a": {"rotation_config": {"block_size": 32}}}), "`rotation_config`"),
        (auto_round(extra_config={"a": {"data_type": "mx_int"}}), '`data_type` in config.json is "mx_int"'),
        (auto_round(data_type="nv_fp"), "NVFP4 is not supported"),
        (auto_round(bits=8, data_type="fp", group_size=-1), "FP8 by channel"),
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
