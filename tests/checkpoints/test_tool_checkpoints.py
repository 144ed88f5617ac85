"""Checkpoints that the real tools write, against those tools' own decoding. scripts/fetch-quantizers installs them."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import expertway as ew
from expertway.nn._held import HeldWeight
from support import tool_checkpoints
from support.checkpoints import SINGLE, decoded_state
from support.problems import F32
from support.reference import assert_matches, assert_same_bits
from support.transformers_checkpoints import eager, logits

from_pretrained = pytest.importorskip("expertway.transformers").from_pretrained
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOOLS = Path(__file__).parents[2] / "target/quantizers"
OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
# The cases whose int4 or MXFP4 experts have quantised inputs.
FP8_INPUTS = {
    "llmcompressor": {"int4-a8", "int4-afp8", "mxfp4-a4", "int4-a8-stacked", "attention-in-int8"},
    "modelopt": {"mxfp4", "mxfp4-a8", "mixed"},
    "auto_round": {"mxfp4", "mxfp4-compressed"},
    "torchao": set(),
}


def assert_equal(got, want, case):
    # auto-round takes the reciprocal of each NVFP4 scale twice, in float32, which can change its last bit.
    last_bit = 2**-23 if case.parts[-1] == "nvfp4" and "auto_round" in case.parts[-2] else 0
    # modelopt writes a few codes of NaN where blocks do not divide a matrix.
    torch.testing.assert_close(got, want, rtol=last_bit, atol=0, equal_nan=True)


def cases(kind):
    rows = [(tool, case, row[2]) for tool, own in tool_checkpoints.CASES.items() for case, row in own.items()]
    return [pytest.param(*row, id="-".join(row[:2])) for row in rows if isinstance(row[2], kind)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives the folder of a tool's cases."""

    @functools.cache
    def write(tool):
        if not (TOOLS / ".installed").exists():
            pytest.skip(f"{tool} is not installed; run scripts/fetch-quantizers")
        root = tmp_path_factory.mktemp(tool)
        environment = os.environ | dict.fromkeys((*OFFLINE, "TORCHDYNAMO_DISABLE"), "1")
        environment |= {"PYTHONPATH": str(TOOLS), "HF_HOME": str(root / "home"), "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, tool_checkpoints.__file__, tool, root]
        return root, subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)

    def folder(tool):
        root, done = write(tool)
        assert done.returncode == 0, done.stderr[-4000:]
        return root

    return folder


def rounding(case):
    """The type that the tool decodes to."""
    return load_file(case / "plain" / SINGLE)["model.layers.1.mlp.experts.0.up_proj.weight"].dtype


@pytest.mark.parametrize(("tool", "case", "formats"), cases(set))
def test_a_layer_has_the_weights_that_the_tool_decodes(written, tool, case, formats):
    case = written(tool) / case
    for number in (0, 1):
        layer = ew.MoE.from_pretrained(case / "quantised", layer=number, dtype=F32)
        assert layer._weight("gate_up").format in formats
        assert (layer.input_format == "fp8") == (case.name in FP8_INPUTS[tool])
        got = {name: tensor.to(rounding(case)).float() for name, tensor in decoded_state(layer).items()}
        want = ew.MoE.from_pretrained(case / "plain", layer=number, dtype=F32).state_dict()
        assert_equal(got, dict(want), case)


@pytest.mark.parametrize(("tool", "case", "formats"), cases(set))
@torch.no_grad()
def test_a_model_has_the_weights_that_the_tool_decodes(written, tmp_path, tool, case, formats):
    case = written(tool) / case
    model, want = from_pretrained(case / "quantised", dtype=F32), eager(case / "plain")
    held = {name: module.weight for name, module in model.named_modules() if isinstance(module, HeldWeight)}
    assert {weight.format for weight in held.values()} == formats
    assert (model.model.layers[1].mlp.experts.input_format == "fp8") == (case.name in FP8_INPUTS[tool])
    source = eager(case / "source").state_dict()
    assert set(held) == {name for name, tensor in want.state_dict().items() if not tensor.equal(source[name])}
    for name, weight in held.items():
        assert_equal(weight.dequantize(rounding(case)).float(), want.get_parameter(name), case)
        if not weight._is_packed:
            weight.data.copy_(weight.data.float().nan_to_num())
        want.get_parameter(name).copy_(weight.dequantize(F32))
    assert_matches(logits(model), logits(want).double())
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(("tool", "case", "message"), cases(str))
def test_a_format_that_expertway_lacks_is_named(written, tool, case, message):
    folder = written(tool) / case / "quantised"
    with pytest.raises(ew.Error, match=message):
        from_pretrained(folder)
    with pytest.raises(ew.Error, match=message):
        ew.MoE.from_pretrained(folder, layer=1)


@pytest.mark.parametrize("case", ["fp8-tensor", "mixed"])
def test_modelopts_settings_may_be_only_in_its_own_file(written, tmp_path, case):
    folder = shutil.copytree(written("modelopt") / case / "quantised", tmp_path / case)
    want, config = logits(from_pretrained(folder)), json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    assert_same_bits(logits(from_pretrained(folder)), want)
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(ew.Error, match="which no `quantization_config`"):
        from_pretrained(folder)
