"""The hook on single experts modules: every one that transformers has, and some that try to mislead it."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import expertway as ew
from support.problems import BF16, F32, Data
from support.reference import assert_matches, assert_same_bits
from support.transformers_models import (
    E,
    H,
    I,
    build,
    config_for,
    load,
    mixtral,
    run,
    tokens,
    transformers,
    use_experts_implementation,
)

REFUSED = {
    "ErgoExperts": "it normalises each expert's result",
    "MuseSparkExperts": "it normalises each expert's result",
}
# Later releases give these a gate function that is one of ours.
REFUSED_IN_SOME_RELEASES = {"Inkling2Experts", "Inkling2LoopExperts"}


def hooked_classes():
    """Read from transformers' source, so that a new model joins the sweep with no change here."""
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = file.read_text()
        names = re.findall(r"^@use_experts_implementation\b(?s:.*?)^class (\w+)", source, re.MULTILINE)
        assert len(names) == source.count("\n@use_experts_implementation")
        yield from (pytest.param(file.parent.name, name, id=name) for name in names)


def check_against_eager(module, data):
    exact = copy.deepcopy(module).to("cpu", torch.float64)
    for gain in (1.0, 32.0):
        x, ids, topk_weights = tokens(data, gain)
        want = run(exact, "eager", x.cpu().double(), ids.cpu(), topk_weights.cpu().double())
        assert_matches(run(module, "expertway", x, ids, topk_weights), want)


@pytest.mark.parametrize(("model", "name"), list(hooked_classes()))
def test_every_hooked_module_is_right_or_refused(model, name):
    """In float32, the bound tells even the two forms of GELU apart."""
    data = Data("cpu", F32)
    module = build(load(model, name), config_for(model), data)
    if name in REFUSED:
        with pytest.raises(ew.Error, match=f"{name}: {REFUSED[name]}"):
            run(module, "expertway", *tokens(data))
        return
    try:
        check_against_eager(module, data)
    except ew.Error as error:
        assert name in REFUSED_IN_SOME_RELEASES and f"{name}: its gate function" in str(error), error


def test_every_hooked_module_orders_its_parameters_as_the_stand_ins_do():
    """PEFT names the adapter of a weight by its place."""
    for model, name in (each.values for each in hooked_classes()):
        names = [key for key, _ in build(load(model, name), config_for(model), Data("cpu")).named_parameters()]
        order = ew.transformers._plain._ORDER
        assert [key for key in names if key in order] == [key for key in order if key in names], name


def with_gate(gate):
    """A Mixtral module whose eager code and hook both apply `gate(gate, up)`."""
    cls = load("deepseek_v4", "DeepseekV4Experts")
    custom = type("CustomExperts", (cls,), {"_apply_gate": lambda self, y: gate(*y.chunk(2, dim=-1))})
    return build(custom, config_for("deepseek_v4"), Data("cpu", F32))


@pytest.mark.parametrize("name", sorted(transformers.activations.ACT2CLS.keys() - {"xielu"}))
def test_every_named_activation_is_right_or_refused(name):
    data = Data("cpu", F32)
    module = mixtral(data, hidden_act=name)
    if name in ("silu", "swish", "relu2") or (name.startswith("gelu") and name != "gelu_10"):
        check_against_eager(module, data)
    else:
        with pytest.raises(ew.Error, match=f"MixtralExperts: .*({type(module.act_fn).__name__}|act_fn.weight)"):
            run(module, "expertway", *tokens(data))


@pytest.mark.parametrize("limit", [None, 1.5, 7.0])
def test_the_clamp_after_the_activation_of_step3p7(limit):
    """In transformers 5.17 that model does not use the hook, so it is given one here."""
    cls, data = use_experts_implementation(type("Hooked", (load("step3p7", "Step3p7Experts"),), {})), Data("cpu", F32)
    module = build(cls, config_for("step3p7"), data)
    assert module.limit in (None, float("inf"))
    module.limit = limit or module.limit
    check_against_eager(module, data)


@pytest.mark.parametrize(
    "gate",
    [
        lambda g, u: F.silu(g.clamp(max=2.5)) * u.clamp(-2.5, 2.5),
        lambda g, u: (F.gelu(g.float().clamp(max=30.1)) * u.float().clamp(-30.1, 30.1)).to(g.dtype),
        lambda g, u: g * torch.sigmoid(0.9 * g) * (u + 1),
        lambda g, u: 4 * torch.tanh(g / 4) * torch.sigmoid(g) * 25 * torch.tanh(u / 25),
    ],
)
def test_constants_written_into_the_gate_are_found(gate):
    check_against_eager(with_gate(gate), Data("cpu", F32))


@pytest.mark.parametrize(
    "gate",
    [
        lambda g, u: F.silu(u) * g,
        lambda g, u: F.silu(g) * u * 1.001,
        lambda g, u: F.silu(g.clamp(max=7)) * u,
        lambda g, u: F.silu(g) * u.clamp(-1000, 1000),
        lambda g, u: F.silu(g.clamp(max=7)) * u.clamp(max=7),
        lambda g, u: F.silu(g.clamp(-7, 7)) * u.clamp(-7, 7),
        lambda g, u: F.silu(g.clamp(max=7)) * u.clamp(-9, 9),
        lambda g, u: (F.silu(g) * u).clamp(max=60000),
        lambda g, u: F.rms_norm(F.silu(g) * u, (I,)),
        lambda g, u: F.silu(g) * u.flip(1),
        lambda g, u: g * 0,
        lambda g, u: g.missing,
    ],
)
def test_near_misses_are_refused(gate):
    with pytest.raises(ew.Error, match="CustomExperts: its gate function"):
        run(with_gate(gate), "expertway", *tokens(Data("cpu", F32)))


def test_a_module_that_does_more_is_refused():
    base, data = load("mixtral", "MixtralExperts"), Data("cpu", F32)

    @use_experts_implementation
    class Residual(base):
        def forward(self, x, ids, weights):
            return x + base.forward.__wrapped__(self, x, ids, weights)

    with pytest.raises(ew.Error, match="Residual: its forward method does more"):
        run(mixtral(data, Residual), "expertway", *tokens(data))
    scaled = mixtral(data)
    scaled.register_buffer("expert_scales", torch.ones(E))
    with pytest.raises(ew.Error, match="holds expert_scales"):
        run(scaled, "expertway", *tokens(data))
    normalised = mixtral(data)
    normalised.has_post_expert_norm = True
    normalised.post_expert_norm = torch.nn.RMSNorm(H, elementwise_affine=False)
    with pytest.raises(ew.Error, match="normalises each expert's result"):
        run(normalised, "expertway", *tokens(data))


def test_a_changed_gate_is_noticed():
    data = Data("cpu", F32)
    module = clamped(data, 10.0)
    check_against_eager(module, data)
    module.limit = 1.0
    check_against_eager(module, data)
    module.act_fn = torch.nn.GELU()
    check_against_eager(module, data)


def clamped(data, limit, hidden_act="silu"):
    cls = load("deepseek_v4", "DeepseekV4Experts")
    config = config_for("deepseek_v4")
    vars(config).update(swiglu_limit=limit, hidden_act=hidden_act, _experts_implementation="expertway")
    return build(cls, config, data)


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_code_is_shared_only_between_equal_gates(dynamic):
    torch.compiler.reset()
    data = Data("cpu", F32)
    inputs = tokens(data, 8.0)
    compiled = torch.compile(
        lambda a, b: (a(*inputs), b(*inputs)), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )

    def check(*gates):
        modules = [clamped(data, *gate) for gate in gates]
        for got, module in zip(compiled(*modules), modules, strict=True):
            assert_same_bits(got, module(*inputs))

    check((1.0,), (2.0,))
    with torch.compiler.set_stance("fail_on_recompile"):
        check((1.0,), (2.0,))
    check((3.0,), (2.0,))
    check((4.0,), (2.0,))
    check((4.0, "gelu"), (2.0,))


def test_compiled_code_follows_the_recipe():
    torch.compiler.reset()
    data = Data("cpu")
    config = SimpleNamespace(**vars(config_for("mixtral")) | {"hidden_size": 48, "intermediate_size": 32})
    module, inputs = build(load("mixtral", "MixtralExperts"), config, data), data.tokens(data.ids(9, E, 2), 48).values()
    plain, compiled = run(module, "expertway", *inputs), torch.compile(module, fullgraph=True, backend="eager")
    assert_same_bits(compiled(*inputs), plain)
    ew.transformers.set_recipe(module, "block")
    assert_same_bits(compiled(*inputs), module(*inputs))
    assert not torch.equal(module(*inputs), plain)


def test_first_use_under_modes_that_hide_values():
    data = Data("cpu")
    with torch.device("meta"):
        inputs = torch.empty(5, H, dtype=BF16), torch.empty(5, 2, dtype=torch.int64), torch.empty(5, 2)
    module = clamped(data, 2.0).to("meta")
    with torch.device("meta"):
        assert module(*inputs).shape == (5, H)
    module, inputs = clamped(data, 2.0), tokens(data)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert module(*inputs).shape == (33, H)


def test_float32_activations_under_autocast(device):
    data = Data(device)
    module, (x, *routing) = clamped(data, 2.0), tokens(data)
    with torch.autocast(device, BF16):
        got = module(x.float(), *routing)
    assert_same_bits(got, module(x, *routing).float())


@pytest.mark.cuda
def test_first_use_inside_a_cuda_graph():
    data = Data("cuda")
    module, inputs, graph = clamped(data, 2.0), tokens(data), torch.cuda.CUDAGraph()
    want = copy.deepcopy(module)(*inputs)
    with torch.cuda.graph(graph):
        got = module(*inputs)
    graph.replay()
    assert_same_bits(got, want)
