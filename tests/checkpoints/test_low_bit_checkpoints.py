"""`ew.MoE` and `expertway run` with low-bit experts: what they read, compute, save and refuse."""

import copy
import io
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load, save

import expertway as ew
from support import reference
from support.checkpoints import BLOCK, SINGLE, E, assert_holds_layer_1, decoded_state, make_fp8, write
from support.packed_checkpoints import awq, compressed, gptq, make_int4, make_mixed, make_mxfp4, modelopt, words
from support.problems import BF16, F16, F32, Data
from support.ranks import on_ranks
from support.reference import assert_matches, assert_same_bits

UP = BLOCK + "experts.2.up_proj."
MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
SETTINGS = {
    "gptq": gptq(),
    "gptq-symmetric-ragged": gptq(64, sym=True),
    "gptq-whole-row": gptq(-1, desc_act=True),
    "gptq-v2": gptq(checkpoint_format="gptq_v2"),
    "gptq-v2-symmetric": gptq(128, sym=True, format="gptq_v2"),
    "gptq-act-order": gptq(desc_act=True),
    "gptq-act-order-ragged": gptq(64, sym=True, desc_act=True),
    "gptq-static-groups": gptq(desc_act=True, static_groups=True),
    "awq": awq(),
    "awq-whole-row": awq(-1, version="GEMM"),
    "compressed": compressed(),
    "compressed-act-order": compressed(symmetric=False, actorder="group"),
}


def load_layer(folder, config, tensors, *_, **options):
    return ew.MoE.from_pretrained(write(folder, config, tensors), layer=1, **options)


def assert_computes(layer, x):
    y, routing = layer(x, return_routing=True)
    ids, topk_weights = ew.route(routing.logits, bias=layer.correction_bias, **layer._routing)
    state = decoded_state(layer)
    biases = {name: state.get(name) for name in ("gate_up_bias", "down_bias")}
    want = reference.experts(x, ids, topk_weights, state["gate_up"], state["down"], layer._activation, **biases)
    if "shared_down" in state:
        slots = torch.zeros_like(ids[:, :1]), torch.ones(len(x), 1)
        want += reference.experts(x, *slots, state["shared_gate_up"], state["shared_down"])
    assert_matches(y, want)


@pytest.mark.parametrize("name", SETTINGS)
def test_int4_weights_stay_so_and_keep_their_values(tmp_path, name):
    config, tensors, plain = make_int4(SETTINGS[name])
    layer = ew.MoE.from_pretrained(write(tmp_path, config, tensors, sharded=True), layer=1, dtype=F32)
    assert {getattr(layer, name).weight.format for name in MATRICES} == {"int4"}
    assert_holds_layer_1(layer, plain)


def test_the_tests_writers_pack_the_words_that_the_formats_define():
    assert words(torch.arange(8)).item() == 0x76543210
    assert set(make_int4(gptq(sym=True))[1][UP + "qzeros"].flatten().tolist()) == {0x77777777}


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [({}, BF16), ({"symmetric": False}, F16), ({"symmetric": False, "strategy": "channel", "group_size": None}, F32)],
    ids=str,
)
def test_what_compressed_tensors_writes_loads_as_what_it_decodes(tmp_path, scheme, dtype):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = compressed(**scheme)["config_groups"]
    described = quantization.QuantizationConfig(config_groups=groups, format="pack-quantized")
    chosen = described.config_groups["group_0"]

    def module(generator, settings, shape, order_seed):
        weight = (torch.randn(shape, generator=generator) + 0.5).to(dtype)
        runs = weight.unflatten(1, (-1, chosen.weights.group_size or shape[1]))
        scales, zeros = calculate_qparams(runs.amin(2), runs.amax(2), chosen.weights)
        tensors = Compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, chosen)
        return tensors, Compressor.decompress(tensors, chosen)["weight"]

    config, tensors, plain = make_int4(json.loads(described.model_dump_json()), module=module)
    layer = load_layer(tmp_path, config, tensors, dtype=F32)
    assert plain[UP + "weight"].dtype == dtype and len(plain[UP + "weight"][0, :32].unique()) > 8
    assert_holds_layer_1(layer, {name: tensor.float() for name, tensor in plain.items()}, rounded_to=dtype)


def test_mxfp4_keeps_its_values_and_loses_its_interleaving(tmp_path):
    config, tensors, plain = make_mxfp4()
    layer = load_layer(tmp_path, config, tensors, dtype=F32)
    assert layer.gate_up.weight.format == layer.down.weight.format == "mxfp4"
    wide = load_layer(tmp_path, config | {"quantization_config": None}, plain)
    torch.testing.assert_close(decoded_state(layer), dict(wide.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gptq-whole-row", "gptq-act-order", "awq", "mxfp4"])
def test_the_layer_matches_float64(tmp_path, device, name):
    layer = load_layer(tmp_path, *(make_mxfp4() if name == "mxfp4" else make_int4(SETTINGS[name])), device=device)
    assert layer.router.dtype == (BF16 if name == "mxfp4" else F16)
    x = Data(device, layer.router.dtype).normal(20, layer.router.shape[1])
    # Inputs of about 50 reach gpt-oss's clamps.
    assert_computes(layer, x * (50 if name == "mxfp4" else 1))


def test_the_version_of_gptq_may_be_in_a_file_of_its_own(tmp_path):
    config, tensors, plain = make_int4(SETTINGS["gptq-v2"])
    (tmp_path / "quantize_config.json").write_text(json.dumps(SETTINGS["gptq-v2"]))
    for settings in (None, gptq()):
        assert_holds_layer_1(
            load_layer(tmp_path, config | {"quantization_config": settings}, tensors, dtype=F32), plain
        )
    with pytest.raises(ew.Error, match="contradicts another setting of GPTQ's version"):
        load_layer(tmp_path, config | {"quantization_config": gptq(format="gptq")}, tensors)


@pytest.mark.parametrize("left_out", ["shared_experts", "shared_experts.up_proj"])
def test_a_shared_projection_that_is_not_all_int4_is_decoded_and_biases_of_zero_are_dropped(tmp_path, left_out):
    config, tensors, plain = make_int4(gptq())
    tensors = {name: tensor for name, tensor in tensors.items() if left_out not in name}
    tensors |= {name: tensor for name, tensor in plain.items() if left_out in name} | {UP + "bias": torch.zeros(96)}
    layer = load_layer(tmp_path, config, tensors, dtype=F32)
    assert layer.down.weight.format == "int4" and isinstance(layer.shared_gate_up, torch.Tensor)
    assert_holds_layer_1(layer, plain)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        (gptq(bits=3), "`bits` in config.json is 3"),
        (gptq(bits=8), r"qweight` has shape \[20, 96\], but .* \[40, 96\]"),
        (gptq(16), "`group_size` in config.json is 16"),
        (gptq(0), "`group_size` in config.json is 0"),
        (gptq(64), r"scales` has shape \[5, 96\], but .* \[3, 96\]"),
        (gptq(2**62), r"scales` has shape \[5, 96\], but .* \[1, 96\]"),
        (gptq(sym=True), "gives a zero point of .*, but `sym` is true"),
        (gptq(checkpoint_format="marlin"), '`checkpoint_format` in config.json is "marlin"'),
        (gptq(is_marlin_format=True), "Marlin's layout is not supported"),
        (gptq(pack_dtype="int16"), '`pack_dtype` in config.json is "int16"'),
        (gptq(64, dynamic={".*down": {"bits": 2}}), r"fits none .* is 2, but int2 is not supported; .*\[3, 96\]"),
        (gptq(dynamic={".*down": {"adapter": {"rank": 8}}}), "adapters are not supported"),
        (gptq(dynamic={".*down": {"group_size": 48}}), "`group_size` in config.json is 48"),
        (gptq(dynamic=[".*down"]), "`dynamic` in config.json is .*, but must be an object$"),
        (gptq(rotation="hadamard"), "`rotation` .* transforms are not supported"),
        (gptq(adapter={"name": "lora"}), "adapters are not supported"),
        (awq(), r"qweight` has shape \[20, 96\], but .* \[160, 12\]"),
        (awq(version="gemv"), '`version` in config.json is "gemv"'),
        (awq(backend="llm-awq"), "llm-awq's layout is not supported"),
        (compressed(), "there is no `.*weight_packed`"),
        (compressed(num_bits=6), "`num_bits` in config.json is 6"),
        (compressed(type="float"), '`type` in config.json is "float"'),
        (compressed(strategy="block"), '`strategy` in config.json is "block"'),
        (compressed(group={"input_activations": {"num_bits": 8}}), "`input_activations` .* have static scales"),
        (compressed(top={"format": "mxfp6-pack-quantized"}), '`format` in config.json is "mxfp6-pack-quantized"'),
        (compressed(top={"transform_config": {"config_groups": {}}}), "transforms are not supported"),
        (compressed(top={"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24-bitmask"),
        ({"quant_method": "mxfp4"}, "is only for stacks of experts"),
        (None, "qweight` is I32, which no `quantization_config` in config.json describes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_be_read_exactly_is_refused_by_name(tmp_path, settings, message):
    config, tensors, _ = make_int4(gptq())
    with pytest.raises(ew.Error, match=message):
        load_layer(tmp_path, config | {"quantization_config": settings}, tensors)


@pytest.mark.parametrize(
    ("name", "end", "corrupt", "message"),
    [
        ("gptq", UP + "qzeros", None, f"there is no `{UP}qzeros`"),
        ("gptq", UP + "qweight", None, f"there is no `{UP}qweight`"),
        ("compressed", UP + "weight_packed", None, f"there is no `{UP}weight_packed`"),
        ("mxfp4", BLOCK + "experts.down_proj_blocks", None, f"there is no `{BLOCK}experts.down_proj_blocks`"),
        ("gptq", UP + "qweight", lambda t: t[:-1], r"qweight` has shape \[19, 96\]"),
        ("gptq", UP + "qweight", lambda t: t.short(), "qweight` is I16, but must be I32"),
        ("gptq", UP + "qzeros", lambda t: t | 15, "stores a zero point of 15 in GPTQ's first format"),
        ("gptq", UP + "scales", lambda t: t.bfloat16(), "are not quantised alike"),
        ("gptq", UP + "g_idx", lambda t: t.flip(0), "puts input 0 in group 4"),
        ("gptq", UP + "bias", lambda t: torch.ones(96), "bias` is not all zeros"),
        ("gptq", UP + "weight", lambda t: torch.ones(96, 160), "weight` has no known role"),
        ("gptq-act-order", UP + "g_idx", None, f"there is no `{UP}g_idx`"),
        ("gptq-act-order", UP + "g_idx", lambda t: t.flip(0), "different act-orders"),
        ("gptq-act-order", BLOCK + "experts.1.down_proj.g_idx", lambda t: t - 1, "`groups` is -1"),
        ("gptq-act-order", BLOCK + "experts.1.down_proj.g_idx", lambda t: t // 2, "puts 64 inputs in group 0"),
        ("compressed", UP + "weight_shape", lambda t: t - 1, r"weight_shape` is \[95, 159\]"),
        ("compressed", UP + "weight_zero_point", lambda t: torch.ones(12, 5).int(), "point` has no known role"),
        ("compressed", UP + "weight_scale", lambda t: t.byte(), "weight_scale` is U8"),
        ("mxfp4", BLOCK + "experts.down_proj_scales", None, f"there is no `{BLOCK}experts.down_proj_scales`"),
        ("mxfp4", BLOCK + "experts.down_proj_blocks", lambda t: t.flatten(2), r"has shape \[4, 96, 80\]"),
        ("mxfp4", BLOCK + "experts.down_proj_scales", lambda t: t.half(), "scales` is F16"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(tmp_path, name, end, corrupt, message):
    config, tensors, _ = make_mxfp4() if name == "mxfp4" else make_int4(SETTINGS[name])
    old = tensors.pop(end, None)
    with pytest.raises(ew.Error, match=message):
        load_layer(tmp_path, config, tensors | ({end: corrupt(old)} if corrupt else {}))


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int4"},
        {"quantize": "int4", "group_size": -1, "zeros": "integer", "dtype": F16},
        {"quantize": "fp6"},
        {"quantize": "fp6_e2m3"},
        {"quantize": "mxfp4", "dtype": F32},
    ],
    ids=str,
)
def test_quantising_while_loading_equals_quantising_afterwards(tmp_path, options):
    config, tensors, plain = make_fp8()
    options = dict(options)
    dtype, format = options.pop("dtype", BF16), options.pop("quantize")
    decoded = {name: tensor.to(dtype) for name, tensor in plain.items()}
    for source in (tensors, plain):
        layer = load_layer(tmp_path, config, source, dtype=dtype, quantize=format, **options)
        wide = load_layer(tmp_path, config, decoded)
        for name in MATRICES:
            want = ew.quantize(getattr(wide, name), format, **options)
            assert save(getattr(layer, name).weight.state_dict()) == save(want.state_dict())
    assert_computes(layer, Data("cpu", dtype).normal(5, 272))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "mxfp4"}, "`quantize` is 'mxfp4', but the experts are int4 with integer zeros in groups of 32"),
        ({"quantize": "fp8"}, "`quantize` is 'fp8', .* never requantised"),
        ({"quantize": "int4", "group_size": 64}, "`group_size` is 64, .* never requantised"),
        ({"quantize": "int4", "zeros": "float"}, "`zeros` is 'float', .* never requantised"),
        ({"quantize": "int4", "group_size": 48}, "`group_size` is 48, but must be a multiple of 32"),
        ({"quantize": "fp6", "group_size": 32}, "applies only to 'int4'"),
        ({"group_size": 32}, "applies only with quantize='int4'"),
    ],
)
def test_stored_int4_is_never_requantised(tmp_path, options, message):
    config, tensors, plain = make_int4(awq())
    assert_holds_layer_1(load_layer(tmp_path, config, tensors, quantize="int4", dtype=F32), plain)
    with pytest.raises(ValueError, match=message):
        ew.MoE.from_pretrained(tmp_path, layer=1, **options)


def test_a_weight_that_cannot_be_quantised_is_named(tmp_path):
    config, _, plain = make_int4(awq())
    plain[UP + "weight"][3, 5] = torch.nan
    with pytest.raises(ew.Error, match=r"cannot quantise expert 2 of `gate_up`: .* NaN at \[99, 5\]"):
        load_layer(tmp_path, config, plain, quantize="int4")


@pytest.fixture
def layer(tmp_path, device):
    return load_layer(tmp_path, *make_int4(SETTINGS["gptq-act-order"]), device=device)


def test_the_layer_warms_up_compiles_and_passes_gradients(layer, tmp_path, device):
    x = Data(device, F16).normal(20, 160)
    layer.warm_up()
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    config, _, plain = make_int4(SETTINGS["gptq-act-order"])
    wide_x = x.cpu().float().requires_grad_()
    load_layer(tmp_path / "wide", config, plain)(wide_x).backward(wide_x.detach())
    layer(x.requires_grad_()).backward(x.detach())
    assert_matches(x.grad, wide_x.grad.double(), slack=2.0)
    with pytest.raises(TypeError, match="the layer's are low-bit"):
        layer.recipe = ew.Recipe("block")


def test_the_layer_is_saved_in_the_versioned_layout_however_it_is_moved(layer, device):
    x, state = Data(device, F16).normal(9, 160), layer.state_dict()
    parts = {name.partition(".")[2] for name in state if name.startswith("down.")}
    assert parts == {"header", "codes", "scales", "zeros", "groups"}
    assert_same_bits(
        ew.QuantizedWeight.from_state_dict(state, prefix="down.").dequantize(F32), decoded_state(layer)["down"]
    )
    loaded, assigned = copy.deepcopy(layer).to("meta").to_empty(device=device), copy.deepcopy(layer).to("meta")
    loaded.load_state_dict(load(save(state)))
    assigned.load_state_dict(load(save(state)), assign=True)
    moved = torch.nn.Sequential(copy.deepcopy(layer)).to("cpu", F32).type(torch.float64).to(device, F16)
    for other in (loaded, assigned.to(device), moved):
        assert_same_bits(other(x), layer(x))
    file = io.BytesIO()
    torch.save(layer.down, file)
    assert state["down.codes"].numpy().tobytes() in file.getvalue()
    assert save(torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict(prefix="down.")) == save(
        {name: tensor for name, tensor in state.items() if name.startswith("down.")}
    )


def test_a_state_of_another_format_or_with_parts_lost_is_refused(tmp_path):
    config, tensors, plain = make_int4(awq())
    layer, wide = load_layer(tmp_path, config, tensors), load_layer(tmp_path, config, plain)
    for target, source in ((wide, layer), (layer, wide), (layer, load_layer(tmp_path, config, plain, quantize="fp6"))):
        with pytest.raises(TypeError, match=r"`gate_up` is .*, but the (layer|module)'s is"):
            target.load_state_dict(source.state_dict(), strict=False)
    with pytest.raises(ValueError, match=r"must be a low-bit weight of shape \[4, 192, 160\]"):
        layer.load_state_dict(load_layer(tmp_path, *make_int4(awq(), inner=64)).state_dict())
    for lost, error in (("down.zeros", ValueError), ("down.", RuntimeError)):
        with pytest.raises(error, match="zeros"):
            layer.load_state_dict({name: t for name, t in layer.state_dict().items() if not name.startswith(lost)})


def on_a_rank(rank, folder):
    group = rank.group(E, 20, 160, 2)
    layer = ew.MoE.from_pretrained(folder, layer=1, ep=group)
    alone = ew.MoE.from_pretrained(folder, layer=1, device=rank.device)
    own = slice(group.local_experts.start, group.local_experts.stop)
    for name in ("gate_up", "down"):
        assert_same_bits(decoded_state(layer)[name], decoded_state(alone)[name][own])
    x = Data(rank.device, F16, seed=rank.number).normal([20, 0, 5][rank.number], 160)
    want = alone(x).double()
    layer.warm_up()
    torch.distributed.barrier()
    assert_matches(layer(x), want)


def test_a_rank_reads_only_its_own_experts(tmp_path, device):
    on_ranks(3, device, on_a_rank, write(tmp_path, *make_int4(SETTINGS["gptq-act-order"])[:2]))


def run(folder, device, *options):
    command = [sys.executable, "-m", "expertway", "run", "--json", "--model", folder, "--layer", "1", "--tokens", "4"]
    return subprocess.run([*command, "--device", device, *options], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("name", "options", "held"),
    [
        ("gptq-act-order", ["--ranks", "2"], "in int4 as stored"),
        ("mxfp4", [], "in mxfp4 as stored"),
        ("plain", ["--quantize", "fp6", "--ranks", "1"], "quantised to fp6_e3m2"),
    ],
)
def test_the_command_line_checks_a_low_bit_layer(tmp_path, device, name, options, held):
    config, tensors, plain = make_mxfp4() if name == "mxfp4" else make_int4(SETTINGS["gptq-act-order"])
    done = run(write(tmp_path, config, plain if name == "plain" else tensors), device, *options)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["check"]["matches"] and report["check"]["error"] > 0 and report["model"].endswith(held)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "format", "held"),
    [
        *(([None], format, f"quantised to {format}") for format in ("nvfp4", "mxfp8", "int8")),
        (["nvfp4", "nvfp4", "channel"], None, "gate and up in nvfp4 as stored, down decoded from FP8 to bfloat16"),
    ],
)
def test_the_command_line_takes_the_8_bit_formats_nvfp4_and_mixes(tmp_path, device, kinds, format, held):
    settings = modelopt("NVFP4", quantized_layers={"a": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}})
    done = run(write(tmp_path, *make_mixed(settings, kinds)[:2]), device, *(["--quantize", format] if format else []))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["check"]["matches"] and report["model"].endswith(held)


def test_the_command_line_refuses_to_requantise_and_names_a_cut_off_file(tmp_path):
    done = run(write(tmp_path, *make_int4(awq())[:2]), "cpu", "--quantize", "mxfp4")
    assert done.returncode == 1 and "the experts are int4 already" in done.stderr
    (tmp_path / SINGLE).write_bytes((tmp_path / SINGLE).read_bytes()[:-100])
    done = run(tmp_path, "cpu")
    assert done.returncode == 1 and "model.safetensors is cut off" in done.stderr
