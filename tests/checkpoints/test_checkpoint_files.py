"""What `ew.MoE.from_pretrained` reads from a folder, and what it refuses."""

import json
import os
import struct

import pytest
import torch

import expertway as ew
from support.checkpoints import BLOCK, CONFIG, INDEX, SINGLE, H, I, assert_holds_layer_1, make_tensors, write

pytestmark = pytest.mark.cpu


def load(folder, **options):
    return ew.MoE.from_pretrained(folder, **{"layer": 1, **options})


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("wanted", [None, torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_weights_are_converted_as_pytorch_would_and_the_correction_bias_is_not(tmp_path, stored, wanted):
    tensors = make_tensors(stored)
    layer = load(write(tmp_path, tensors=tensors), dtype=wanted)
    assert_holds_layer_1(layer, {n: t if n.endswith("bias") else t.to(wanted or stored) for n, t in tensors.items()})


def test_a_weight_too_large_for_float16_is_refused(tmp_path):
    tensors = make_tensors()
    tensors[BLOCK + "experts.3.up_proj.weight"][5, 5] = 2**17
    with pytest.raises(ew.Error, match=r"experts\.3\.up_proj\.weight` holds 131072, .* too large for float16"):
        load(write(tmp_path, tensors=tensors), dtype=torch.float16)


def test_only_the_layers_own_shards_are_needed(tmp_path):
    (write(tmp_path, sharded=True) / "c.safetensors").unlink()
    assert_holds_layer_1(load(tmp_path))
    with pytest.raises(ew.Error, match=r"has no c\.safetensors"):
        load(tmp_path, layer=2)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", ""])
def test_a_language_model_is_found_inside_a_wrapper(tmp_path, prefix):
    tensors = {prefix + name.removeprefix("model."): tensor for name, tensor in make_tensors().items()}
    tensors["vision_tower.layers.1.mlp.fc1.weight"] = torch.zeros(8, 8)
    config = {"model_type": "kimi_k25", "hidden_size": 8, "text_config": {**CONFIG, "model_type": "kimi_k2"}}
    assert_holds_layer_1(load(write(tmp_path, config, tensors)))


def test_config_may_have_a_byte_order_mark_and_whole_numbers_written_as_floats(tmp_path):
    text = json.dumps({**CONFIG, "hidden_size": float(H), "quantization_config": None}, indent=1)
    (write(tmp_path) / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_holds_layer_1(load(tmp_path))


def test_config_may_have_pythons_infinity_and_nan_where_the_layer_does_not_use_them(tmp_path):
    unused = {"note": 'a "NaN\\', "limits": [float("inf"), -float("inf"), float("nan")]}
    assert_holds_layer_1(load(write(tmp_path, CONFIG | unused)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deepseek_v9"}, 'model type is "deepseek_v9"'),
        ({"model_type": None}, "no `model_type`"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"quantization_config": []}, "`quantization_config` in config.json is"),
        ({"scoring_func": "softmax"}, '`scoring_func` in config.json is "softmax"'),
        ({"topk_method": "greedy"}, '`topk_method` in config.json is "greedy"'),
        ({"hidden_act": "relu"}, '`hidden_act` in config.json is "relu"'),
        ({"swiglu_limit": 10}, "`swiglu_limit` in config.json is 10"),
        ({"norm_topk_prob": "false"}, "`norm_topk_prob` .* must be true or false"),
        ({"routed_scaling_factor": None}, "no `routed_scaling_factor`"),
        ({"routed_scaling_factor": 1e300}, "`routed_scaling_factor`"),
        ({"routed_scaling_factor": float("inf")}, '`routed_scaling_factor` in config.json is "Infinity"'),
        ({"hidden_size": 36}, "`hidden_size` in config.json is 36, but must be a multiple of 8"),
        ({"hidden_size": 2**62}, "`hidden_size`"),
        ({"hidden_size": 2**24}, r"gate.weight` has shape \[4, 32\]"),
        ({"n_routed_experts": 10**9}, "`n_routed_experts` .* 1 to 2048"),
        ({"num_experts": 8}, "`num_experts` in config.json is 8, but must be 4"),
        ({"num_experts_per_tok": -1}, "`num_experts_per_tok`"),
        ({"num_experts_per_tok": 3}, "`top_k` is 3"),
        ({"n_group": 3}, "`groups` is 3"),
        ({"n_shared_experts": 2}, r"shared_experts.gate_proj.weight` has shape \[16, 32\], .* \[32, 32\]"),
        ({"n_shared_experts": 0}, "shared_experts.down_proj.weight` has no known role"),
        ({"model_type": "qwen3_moe"}, "`n_group` in config.json is 2, but must be 1 or absent"),
        ({"model_type": "mistral4"}, "e_score_correction_bias` has no known role"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_setting_that_is_unknown_or_does_not_fit_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ew.Error, match=message):
        load(write(tmp_path, CONFIG | changes))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("experts.2.up_proj.weight", None, "`model.layers.1.mlp` has no `experts.2.up_proj.weight`"),
        ("gate.e_score_correction_bias", None, "has no `gate.e_score_correction_bias`"),
        ("experts.4.up_proj.weight", torch.zeros(I, H), "experts.4.up_proj.weight` has no known role"),
        ("experts.0.up_proj.bias", torch.zeros(I), "up_proj.bias` has no known role"),
        ("experts.0.up_proj.weight_scale_inv", torch.zeros(1, 1), "weight_scale_inv` has no known role"),
        ("experts.0.up_proj.weight", torch.zeros(H, I), r"has shape \[32, 16\]"),
        ("experts.0.up_proj.weight", torch.zeros(I, H, dtype=torch.float8_e4m3fn), "is F8_E4M3"),
    ],
)
def test_a_tensor_that_is_missing_unknown_or_misshapen_is_refused_by_name(tmp_path, name, tensor, message):
    tensors = {key: value for key, value in (make_tensors() | {BLOCK + name: tensor}).items() if value is not None}
    with pytest.raises(ew.Error, match=message):
        load(write(tmp_path, tensors=tensors))


def test_two_copies_of_a_layer_are_refused(tmp_path):
    tensors = make_tensors() | {"language_model." + BLOCK + "gate.weight": torch.zeros(4, H)}
    with pytest.raises(ew.Error, match="repeats"):
        load(write(tmp_path, tensors=tensors))


def with_header(edit):
    def corrupt(data):
        end = 8 + struct.unpack("<Q", data[:8])[0]
        header = json.loads(data[8:end])
        header[BLOCK + "gate.weight"].update(edit)
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data[end:]

    return corrupt


@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        (SINGLE, lambda data: b"", "cut off"),
        (SINGLE, lambda data: data[:100], "cut off"),
        (SINGLE, lambda data: data[:-1], "cut off"),
        (SINGLE, lambda data: data + b"\0", "too long"),
        (SINGLE, lambda data: b"\xff" * 8 + data[8:], "not safetensors"),
        (SINGLE, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (SINGLE, lambda data: data[:8] + b"[" + data[9:], "bad header"),
        (SINGLE, with_header({"data_offsets": [0, 256]}), "bad header"),
        (SINGLE, with_header({"data_offsets": [2**64 - 1, 0]}), "bad header"),
        (SINGLE, with_header({"shape": [2**40, 2**40]}), "bad header"),
        ("config.json", lambda data: data[:50], "not a JSON object"),
        ("config.json", lambda data: b"[]", "not a JSON object"),
        ("config.json", lambda data: b'{"a":' * 100_000, "not a JSON object"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "save it again as UTF-8"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, corrupt, message):
    path = write(tmp_path) / file
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ew.Error, match=f"{file} .*{message}"):
        load(tmp_path)


def test_an_oversized_file_or_a_pipe_is_not_read(tmp_path):
    config = write(tmp_path) / "config.json"
    os.truncate(config, 2**33)
    with pytest.raises(ew.Error, match="may have at most 100000000"):
        load(tmp_path)
    config.unlink()
    os.mkfifo(config)
    with pytest.raises(ew.Error, match="not a regular file"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../outside/a.safetensors", "only name files inside"),
        ("{outside}/a.safetensors", "only name files inside"),
        ("", "only name files inside"),
        ("b.safetensors", "does not hold it"),
        (7, "must have a `weight_map`"),
    ],
)
def test_an_index_must_point_at_the_right_file_in_its_own_folder(tmp_path, file, message):
    outside, index = write(tmp_path / "outside", sharded=True), write(tmp_path / "model", sharded=True) / INDEX
    files = json.loads(index.read_text())["weight_map"]
    files[BLOCK + "gate.weight"] = file.format(outside=outside) if isinstance(file, str) else file
    index.write_text(json.dumps({"weight_map": files}))
    with pytest.raises(ew.Error, match=message):
        load(index.parent)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layer": 0}, ValueError, "`layer` is 0, which is a dense layer; the model's MoE layers are 1 to 2"),
        ({"layer": 3}, ValueError, "`layer` is 3, which does not exist"),
        ({"layer": -1}, ValueError, "`layer` is -1"),
        ({"layer": "1"}, TypeError, "`layer` is '1'"),
        ({"quantize": "int3"}, ValueError, "`quantize` is 'int3', but must be 'fp8'"),
        ({"quantize": True}, TypeError, "`quantize` is True"),
        ({"dtype": torch.float64}, TypeError, "`dtype` is torch.float64"),
    ],
)
def test_a_bad_option_is_named(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        load(write(tmp_path), **options)


def test_a_path_that_is_not_a_models_folder_is_explained(tmp_path):
    for path, message in [
        (tmp_path / "absent", "no such folder"),
        (tmp_path, "has no config.json"),
        (write(tmp_path / "model") / SINGLE, "pass the folder"),
    ]:
        with pytest.raises(ew.Error, match=message):
            load(path)
