"""`ew.MoE`'s `input_format`, `block`, and layers whose two projections have different formats."""

import copy
import functools
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save

import expertway as ew
from expertway.nn import moe
from support import quantized
from support.checkpoints import BLOCK, E, assert_holds_layer_1, decoded_state, make_fp8, write
from support.packed_checkpoints import A8, MX, NV, auto_round, compressed, gptq, groups, make_int4, make_mixed, modelopt
from support.problems import BF16, F32, Data
from support.ranks import on_ranks
from support.reference import assert_matches, assert_same_bits

MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
OPTIONS = [{"quantize": name} for name in ("nvfp4", "mxfp8", "int8")]
OPTIONS += [{"quantize": "fp8", "block": block} for block in ("channel", "tensor", (32, 32))]
W4A16, W4A8 = compressed(), compressed(group=A8)


def load_layer(folder, config, tensors, *_, **options):
    return ew.MoE.from_pretrained(write(folder, config, tensors), layer=1, **options)


def named(settings, *targets):
    return settings | {"config_groups": {"group_0": settings["config_groups"]["group_0"] | {"targets": targets}}}


@pytest.mark.parametrize(
    ("settings", "kinds", "want"),
    [
        (W4A8, None, "fp8"),
        (W4A16, None, None),
        (compressed(group={"input_activations": A8["input_activations"] | {"num_bits": 16}}), None, None),
        (compressed(num_bits=8, group=A8), None, None),
        (groups(named(W4A8, "re:.*experts"), W4A16), [W4A16], "fp8"),
        (groups(named(W4A16, "re:.*experts"), W4A8), [W4A16], None),
        (groups(named(W4A16, "re:.*shared"), W4A8), [W4A16], None),
        (groups(named(W4A16, "re:.*the_tools_own_name"), W4A8), [W4A16], None),
        (groups(compressed(**MX, group=A8), compressed(**NV, group=A8)), ["mxfp4", "mxfp4", "nvfp4"], None),
        (groups(compressed(**MX, group=A8), compressed(**NV, group=A8)), ["mxfp4", "mxfp4", None], "fp8"),
        (modelopt("W4A8_MXFP4_FP8"), ["mxfp4"], "fp8"),
        (modelopt("W4A16_MXFP4"), ["mxfp4"], None),
        (modelopt("NVFP4"), ["nvfp4"], None),
        (modelopt("MXFP4", quantized_layers={"a": {"quant_algo": "W4A16_MXFP4"}}), ["mxfp4"], None),
        (auto_round(act_bits=8), [gptq(sym=True)], "fp8"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, ["mxfp4"], "fp8"),
    ],
)
def test_inputs_are_cast_by_default_only_where_the_checkpoint_quantises_them(tmp_path, settings, kinds, want):
    assert load_layer(tmp_path, *make_mixed(settings, kinds or [settings])).input_format == want


def test_input_format_can_be_chosen_reaches_the_experts_and_is_pickled(tmp_path, monkeypatch, device):
    config, tensors, plain = make_int4(W4A8)
    layer, seen = load_layer(tmp_path, config, tensors, device=device, dtype=BF16), []
    x = Data(device).normal(3, 160)
    layer.warm_up()
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    assert pickle.loads(pickle.dumps(layer)).input_format == "fp8"
    assert load_layer(tmp_path, config, tensors, input_format=None).input_format is None
    assert load_layer(tmp_path, config, plain, quantize="nvfp4", input_format="fp8").input_format == "fp8"

    # Its shared expert is in 16 bits, and `quantize` would make that 4-bit too.
    tensors = {name: each for name, each in tensors.items() if "shared" not in name}
    tensors |= {name: each for name, each in plain.items() if "shared" in name}
    assert load_layer(tmp_path, config, tensors, quantize="int4").input_format is None
    partly = load_layer(tmp_path, config, tensors, device=device, dtype=BF16)
    monkeypatch.setattr(moe, "experts", lambda x, *_, input_format, **__: seen.append(input_format) or x)
    layer(x), partly(x)
    layer.input_format = None
    layer(x)
    assert seen == ["fp8", "fp8", "fp8", None, None, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_format": "int8"}, "`input_format` is 'int8', but must be 'auto', 'fp8' or None"),
        ({"input_format": "fp8", "quantize": "int8"}, "`input_format` is 'fp8', but the routed experts must then be"),
        ({"block": "channel"}, "`block` is 'channel', but applies only with quantize='fp8'"),
        ({"block": "channel", "quantize": "int8"}, "applies only to 'fp8'"),
        ({"block": (32, 48), "quantize": "fp8"}, "second side of `block` is 48"),
        (
            {"block": "channel", "quantize": "fp8"},
            "`block` is 'channel', but the experts are fp8 in blocks of 16 by 128 already",
        ),
    ],
)
def test_an_option_that_does_not_apply_is_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load_layer(tmp_path, *make_fp8(), **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_layer_that_is_quantised_as_it_loads_saves_and_pickles(tmp_path, device, options):
    config, _, plain = make_fp8()
    wide = load_layer(tmp_path, config, {name: tensor.to(BF16) for name, tensor in plain.items()})
    layer = ew.MoE.from_pretrained(tmp_path, layer=1, device=device, **options)
    for name in MATRICES:
        want = ew.quantize(getattr(wide, name), options["quantize"], block=options.get("block"))
        assert save(layer._weight(name).state_dict()) == save(want.state_dict())
    x, other = Data(device).normal(5, 272), copy.deepcopy(layer).to("meta").to_empty(device=device)
    other.load_state_dict(load(save(layer.state_dict())))
    assert_same_bits(other(x), layer(x))
    torch.save(layer, file := io.BytesIO())
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), layer(x))


@pytest.mark.parametrize("rows", [48, 192, 256])
def test_a_state_is_never_read_with_other_blocks_than_it_was_made_with(tmp_path, rows):
    config, _, plain = make_fp8(hidden=256, inner=128)
    layers = [load_layer(tmp_path, config, plain, quantize="fp8", block=(each, 128)) for each in (rows, 128, 64)]
    wide = load_layer(tmp_path, config, plain)
    want = ew.quantize(wide.gate_up, "fp8", block=(rows, 128)).dequantize(F32)
    assert_same_bits(decoded_state(layers[0])["gate_up"], want)
    for other in layers[1:]:
        try:
            other.load_state_dict(layers[0].state_dict())
        except RuntimeError as error:
            assert "size mismatch for gate_up_scales" in str(error)
        else:
            assert_same_bits(decoded_state(other)["gate_up"], want)


@pytest.mark.parametrize("block", [(128, 128), (192, 128), (64, 256)])
def test_block_may_name_what_is_stored(tmp_path, block):
    config, tensors, plain = make_fp8(inner=96, block=block)
    assert_holds_layer_1(load_layer(tmp_path, config, tensors, quantize="fp8", block=block, dtype=F32), plain)


def test_the_default_type_is_that_of_an_unquantised_projection(tmp_path):
    assert load_layer(tmp_path, *of_algorithms("nvfp4", "nvfp4", None)).down.dtype == F32


def test_an_empty_shared_expert_may_have_scales(tmp_path):
    config, tensors, _ = make_fp8(block=None)
    tensors |= {name: each[:0] for name, each in tensors.items() if "shared" in name and each.dim()}
    assert load_layer(tmp_path, config | {"n_shared_experts": 0}, tensors).shared_down is None


def test_fp8_in_small_blocks_can_become_low_bit_but_mxfp8_cannot(tmp_path):
    config, tensors, plain = make_fp8(block=(32, 32))
    assert_holds_layer_1(load_layer(tmp_path, config, tensors, quantize="fp8", block=(32, 32), dtype=F32), plain)
    got, want = (load_layer(tmp_path, config, each, quantize="int4", dtype=F32) for each in (tensors, plain))
    assert save(got.state_dict()) == save(want.state_dict())
    with pytest.raises(ValueError, match="the experts are mxfp8 already"):
        load_layer(tmp_path, *make_mixed(modelopt("MXFP8"), ["mxfp8"]), quantize="int4")


def of_algorithms(*kinds):
    """A layer whose gate, up and down are of those kinds."""
    names = ("NVFP4", "MXFP8", "FP8_PER_CHANNEL_PER_TOKEN")
    return make_mixed(
        modelopt("MIXED_PRECISION", quantized_layers={name: {"quant_algo": name} for name in names}), kinds
    )


@pytest.mark.parametrize(("first", "second"), [("channel", "nvfp4"), ("mxfp8", None), (None, "channel")])
def test_the_two_projections_may_have_any_two_formats(tmp_path, first, second):
    config, tensors, plain = of_algorithms(first, first, second)
    layer, x = load_layer(tmp_path, config, tensors, dtype=F32), Data("cpu", F32).normal(5, 160)
    formats = [getattr(layer._weight(name), "format", None) for name in MATRICES]
    assert formats == [{"channel": "fp8"}.get(kind, kind) for kind in (first, second) * 2]
    assert_holds_layer_1(layer, plain)
    assert_matches(layer(x), load_layer(tmp_path, config, plain)(x).double())


def test_gate_and_up_may_not_mix_4_bit_floats_with_another_format(tmp_path):
    with pytest.raises(ew.Error, match=f"`{BLOCK}experts.0.gate_proj.weight.*` are not quantised alike"):
        load_layer(tmp_path, *of_algorithms("nvfp4", "mxfp8", None))


def assert_computes(layer, state, x):
    y, routing = layer(x, return_routing=True)
    is_plain_fp8 = torch.is_tensor(layer.down)
    run = functools.partial(quantized.experts, x, casts=(is_plain_fp8,) * 2)
    want = run(*ew.route(routing.logits, bias=layer.correction_bias, **layer._routing), state["gate_up"], state["down"])
    want += run(torch.zeros(len(x), 1), torch.ones(len(x), 1), state["shared_gate_up"], state["shared_down"])
    (quantized.assert_matches if is_plain_fp8 else assert_matches)(y, want)


def on_a_rank(rank, folder):
    group = rank.group(E, 96, 272, 2)
    own = slice(group.local_experts.start, group.local_experts.stop)
    # With 96 tokens, a layer on one rank takes the same GEMM as one across ranks, and so rounds to FP8 alike.
    x, many = (Data(rank.device, seed=rank.number).normal(tokens, 272) for tokens in (5, 96))
    for options in OPTIONS:
        layer, other = (ew.MoE.from_pretrained(folder, layer=1, ep=group, dtype=BF16, **options) for _ in range(2))
        alone = ew.MoE.from_pretrained(folder, layer=1, device=rank.device, dtype=BF16, **options)
        for name in ("gate_up", "down"):
            assert_same_bits(decoded_state(layer)[name], decoded_state(alone)[name][own])
        for state in (layer.state_dict(), alone.state_dict()):
            for name, buffer in other.named_buffers():
                if name.endswith((".data", "down_scales")):
                    buffer.zero_()
            other.load_state_dict(state)
            assert_same_bits(other(x), layer(x))
        for each in (layer, alone):
            assert_computes(each, decoded_state(alone), x)
        assert_matches(layer(many), alone(many).double())


@pytest.mark.slow
def test_each_format_is_spread_over_ranks_and_saved_from_them(tmp_path, device):
    on_ranks(2, device, on_a_rank, write(tmp_path, *make_fp8()[::2]))
