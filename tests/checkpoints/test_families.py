"""`ew.MoE` against the MoE block of every family that transformers has."""

import copy
import json
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import expertway as ew
from expertway import _native
from expertway.nn import _steps
from support.checkpoints import SINGLE
from support.families import LAYER, TOP_K, E, H, config_class, families, run_block, save_tiny
from support.problems import BF16, F32, Data
from support.ranks import on_ranks
from support.reference import assert_matches, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")
HASHED = {"mlp_layer_types": ["hash_moe"] * 4}
# Between them, these take every step that only some families take.
STEPS = {
    "axk1": ("axk1", {}),
    "cohere2_moe": ("cohere2_moe", {}),
    "deepseek_v2": ("deepseek_v2", {}),
    "deepseek_v4-hashed": ("deepseek_v4", HASHED),
    "ernie4_5_moe": ("ernie4_5_moe", {}),
    "gemma4": ("gemma4", {}),
    "hy_v4": ("hy_v4", {}),
    "jetmoe": ("jetmoe", {}),
    "laguna": ("laguna", {}),
    "llama4": ("llama4", {}),
    "longcat_flash": ("longcat_flash", {}),
    "nemotron_h": ("nemotron_h", {}),
    "qwen2_moe": ("qwen2_moe", {}),
}
QUICK = ("deepseek_v4-hashed", "gemma4", "llama4", "nemotron_h", "qwen2_moe")


def load(folder, **options):
    return ew.MoE.from_pretrained(folder, layer=LAYER, **options)


def inputs(device="cpu", dtype=F32, count=50):
    token_ids = torch.randint(96, (1, count), generator=torch.Generator().manual_seed(0))
    return Data(device, dtype).normal(1, count, H), token_ids.to(device)


def assert_computes(layer, reference):
    """In float32, the result and the gradients of the input and of every parameter that both hold alike."""
    (x, token_ids), grads = inputs(), Data("cpu", F32).normal(2, 50, H)[1:]
    x.requires_grad_()
    got, want = layer.requires_grad_()(x, token_ids=token_ids), run_block(reference, x, token_ids)
    assert_matches(got, want.detach().double())
    theirs = [each for each in reference.parameters() if each.requires_grad and not each.is_meta]
    pairs = [(x, x)] + [(a, b) for a in layer.parameters() for b in theirs if torch.equal(a.flatten(), b.flatten())]
    assert {id(a) for a, _ in pairs} >= {
        id(each) for each in layer.parameters() if each.dim() == 1 or each is layer.router
    }
    ours, theirs = zip(*pairs, strict=True)
    for a, b in zip(torch.autograd.grad(got, ours, grads), torch.autograd.grad(want, theirs, grads), strict=True):
        assert_matches(a.flatten(), b.flatten().double())


def is_refused(folder, family):
    model_type = config_class(family).model_type
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ew.Error) as error:
        load(folder)
    return f'its model type is "{model_type}"' in str(error.value)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("family", families())
def test_every_family_matches_transformers_or_is_refused_by_name(tmp_path, family):
    if is_refused(tmp_path, family):
        return
    for published in (True, False):
        reference = save_tiny(tmp_path, family, save_original_format=published)
        assert_computes(load(tmp_path, dtype=F32), reference)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_manual_lists_the_families_that_load(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text().partition("## Models")[2]
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\| `.*?\|", manual.partition("\n##")[0], re.MULTILINE))))
    loaded = {family for family in families() if not is_refused(tmp_path, family)}
    assert len(loaded) >= 55 and loaded == listed - {"kimi_k2", "step3p5"}


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("axk2", {"n_group": None, "topk_group": None}),
        ("cohere2_moe", {"expert_selection_fn": "softmax", "shared_expert_combination_strategy": "sum"}),
        ("cohere2_moe", {"num_shared_experts": 0, "norm_topk_prob": True}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v4", HASHED),
        ("deepseek_v4", {"scoring_func": "sigmoid", "hidden_act": "silu"}),
        ("ernie4_5_moe", {"moe_norm_min": 1e-12, "moe_num_shared_experts": 0}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
        ("laguna", {"moe_router_logit_softcapping": 0.0}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("llama4", {"num_experts_per_tok": 1}),
        ("longcat_flash", {"zero_expert_num": 0}),
        ("mistral4", {"norm_topk_prob": True}),
        ("nemotron_h", {"moe_latent_size": None, "mlp_hidden_act": "relu2"}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
        ("step3p7", {"swiglu_limits": [9, 9, 9, 0], "swiglu_limits_shared": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_familys_other_settings_match_transformers(tmp_path, family, settings):
    reference = save_tiny(tmp_path, family, settings)
    assert_computes(load(tmp_path, dtype=F32), reference)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_offset_of_lfm2_shows_when_all_scores_are_small(tmp_path):
    reference, layer = save_tiny(tmp_path, "lfm2_moe"), load(tmp_path, dtype=F32)
    x = (-13 * layer.router.pinverse().sum(dim=1)).view(1, 1, H)
    assert_matches(layer(x), run_block(reference, x, None).detach().double())


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("hunyuan_v1_moe", {"n_group": False, "routed_scaling_factor": False, "moe_intermediate_size": [48] * 4}),
        ("minimax_m2", {"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0}),
        ("afmoe", {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1}),
        ("dots1", {"scoring_func": "noaux_tc"}),
        *((family, {"norm_topk_prob": False}) for family in ("gpt_oss", "granitemoe", "mixtral", "qwen3_vl_moe")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_that_only_a_models_authors_write_are_accepted_if_they_change_nothing(tmp_path, family, changes):
    reference, path = save_tiny(tmp_path, family), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_computes(load(tmp_path, dtype=F32), reference)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("published", [True, False], ids=["published", "fused"])
@pytest.mark.parametrize("family", ["gemma4", "granitemoeshared", "llama4", "minimax_m3_vl", "nemotron_h", "step3p7"])
def test_each_layout_of_the_experts_is_read_from_fp8(tmp_path, family, published):
    # Every matrix then fits in one block.
    save_tiny(tmp_path, family, {"shared_intermediate_size": 48}, save_original_format=published)
    stored, decoded, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, tensor in load_file(tmp_path / SINGLE).items():
        stored[name] = decoded[name] = tensor.clone()
        if tensor.dim() > 1 and re.search(r"(gate|up|down|latent)_proj|_linear\.|\.w\d\.", name):
            scales = 2.0 ** torch.randint(-3, 3, (*tensor.shape[:-2], 1, 1), generator=generator)
            stored |= {name: (tensor / scales).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            decoded[name] = stored[name].float() * scales
    save_file(decoded, tmp_path / SINGLE)
    want, path = load(tmp_path, dtype=F32), tmp_path / "config.json"
    save_file(stored, tmp_path / SINGLE)
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))
    got, (x, _) = load(tmp_path, dtype=F32), inputs()
    assert got.gate_up.dtype == got.shared_down.dtype == torch.float8_e4m3fn
    assert_matches(got(x), want(x).double())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder and the reference of an entry of `STEPS`, which tests may not change."""
    known = {}

    def get(name):
        if name not in known:
            folder = tmp_path_factory.mktemp(name)
            known[name] = folder, save_tiny(folder, *STEPS[name])
        return known[name]

    return get


each_step = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in STEPS]
)


@pytest.mark.cpu
@each_step
def test_each_step_matches_transformers(saved, name):
    folder, reference = saved(name)
    assert_computes(load(folder, dtype=F32), reference)


def close_rows(got, want, bound):
    """The share of the tokens that are within `bound`. Rounding sends the others to other experts."""
    return ((got.cpu().float() - want).norm(dim=-1) < bound * want.norm(dim=-1)).float().mean()


@each_step
def test_each_step_runs_and_trains_in_bfloat16(saved, name, device):
    layer, wide = load(saved(name)[0], device=device).requires_grad_(), load(saved(name)[0], dtype=F32)
    x, token_ids = inputs(device, BF16)
    layer.warm_up()
    got, routing = layer(x, token_ids=token_ids, return_routing=True)
    assert got.dtype == BF16 and close_rows(got, wide(x.cpu().float(), token_ids=token_ids.cpu()), 0.03) >= 0.9
    assert routing.counts.shape == routing.logits.shape[1:] and routing.counts.sum() == 50 * TOP_K
    got.backward(x)
    assert all(each.grad.isfinite().all() and each.grad.any() for each in layer.parameters())
    with torch.autocast(device, BF16):
        assert_same_bits(wide.to(device)(x.float(), token_ids=token_ids), got)
    assert layer(x[:, :0], token_ids=token_ids[:, :0]).shape == (1, 0, H)


@each_step
def test_each_step_leaves_padding_out(saved, name, device):
    layer, (x, token_ids) = load(saved(name)[0], device=device).requires_grad_(), inputs(device, BF16)
    mask = x[..., 0] > 0
    padded = {"x": x.where(mask[..., None], torch.nan), "token_ids": token_ids.where(mask, -100), "mask": mask}
    got, routing = layer(**padded, return_routing=True)
    want, alone = layer(x[mask], token_ids=token_ids[mask], return_routing=True)
    assert_matches(got[mask], want.detach().double())
    assert not got[~mask].any() and torch.equal(routing.counts, alone.counts)
    got.backward(x)
    assert all(each.grad.isfinite().all() for each in layer.parameters())
    if layer.token_experts is None:
        torch.testing.assert_close(layer.balancing_loss(routing), layer.balancing_loss(alone))
    else:
        with pytest.raises(ValueError, match="looks its experts up in `token_experts`"):
            layer.balancing_loss(routing)


@pytest.mark.parametrize("quantize", ["fp8", "fp6_e2m3"])
@each_step
def test_each_step_is_kept_by_quantising_saving_and_pickling(saved, tmp_path, name, quantize, device):
    (x, token_ids), folder = inputs(device, BF16), saved(name)[0]
    layer = load(folder, quantize=quantize, device=device)
    got = layer(x, token_ids=token_ids)
    assert close_rows(got, load(folder, device=device)(x, token_ids=token_ids).cpu().float(), 0.2) == 1
    other = copy.deepcopy(layer)
    for tensor in (*other.parameters(), other.correction_bias, other.token_experts):
        if tensor is not None:
            tensor.zero_()
    other.load_state_dict(layer.state_dict())
    torch.save(other, tmp_path / "layer.pt")
    assert_same_bits(torch.load(tmp_path / "layer.pt", weights_only=False)(x, token_ids=token_ids), got)


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_each_step_compiles_to_one_graph(saved, name, device):
    layer = load(saved(name)[0], device=device).requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (9, 20):
        x, token_ids = inputs(device, BF16, count)
        got, want = (module(x, token_ids=token_ids) for module in (compiled, layer))
        assert_same_bits(got, want)
        for a, b in zip(*(torch.autograd.grad(y, list(layer.parameters()), x) for y in (got, want)), strict=True):
            assert_matches(a.flatten(), b.flatten().double())


def across_ranks(rank, folders):
    for folder in folders:
        alone = load(folder, device=rank.device).requires_grad_()
        # Llama 4 sends each slot as a token.
        ep = rank.group(E, 50 * TOP_K, alone.down.shape[1], 1 if "llama4" in folder.name else TOP_K)
        layer, (x, token_ids) = load(folder, ep=ep).requires_grad_(), inputs(rank.device, BF16, 20 + rank.number)
        x.requires_grad_()
        got, want = (module(x, token_ids=token_ids) for module in (layer, alone))
        assert_matches(got, want.detach().double())
        assert_matches(torch.autograd.grad(got, x, x)[0], torch.autograd.grad(want, x, x)[0].double())
        ep.close()


@pytest.mark.slow
def test_each_step_runs_and_trains_across_ranks(saved, device):
    on_ranks(2, device, across_ranks, [saved(name)[0] for name in STEPS])


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "step"),
    [
        *(("deepseek_v4", {}, None), ("nemotron_h", {"moe_latent_size": None}, None), ("minimax_m3_vl", {}, None)),
        *((*STEPS[name], "`[a-z_]+`") for name in STEPS),
    ],
)
def test_the_command_runs_a_family_or_names_what_it_would_drop(tmp_path, capfd, family, settings, step):
    save_tiny(tmp_path, family, settings)
    status = _native.main(["expertway", "run", "--model", str(tmp_path), "--layer", str(LAYER), "--device", "cpu"])
    printed = "".join(capfd.readouterr())
    assert (status == 0) == (step is None) and re.search(
        f"the layer has {step}" if step else "matches float64", printed
    )


@pytest.mark.cuda
@pytest.mark.parametrize("name", STEPS)
def test_a_cuda_graph_captures_each_step(saved, name):
    layer, (x, token_ids), graph = load(saved(name)[0], device="cuda"), inputs("cuda", BF16), torch.cuda.CUDAGraph()
    layer.warm_up()
    with torch.cuda.graph(graph):
        y = layer(x, token_ids=token_ids)
    x.copy_(x.flip(2))
    graph.replay()
    assert_same_bits(y, layer(x, token_ids=token_ids))


@pytest.mark.cpu
@pytest.mark.parametrize("name", STEPS)
def test_warm_up_routes_as_a_call_does(saved, name):
    """The router's kernel depends on its options, and on the width of its logits."""
    layer, (x, token_ids) = load(saved(name)[0]), inputs("cpu", BF16)
    with mock.patch.object(_steps, "route", wraps=ew.route) as route:
        layer.warm_up()
        layer(x, token_ids=token_ids)
    warmed, called = ((call.args[0].shape[1], call.args[1:], call.kwargs) for call in route.call_args_list)
    assert str(warmed) == str(called)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek_v4-hashed", {"norm_topk_prob": False}),
        ("deepseek_v4-hashed", {"scoring_func": "relu"}),
        ("deepseek_v4-hashed", {"swiglu_limit": None}),
        ("deepseek_v4-hashed", {"swiglu_limit": [1.0, 1.0]}),
        ("nemotron_h", {"mlp_hidden_act": "gelu_new"}),
        ("nemotron_h", {"moe_latent_size": 12}),
        ("nemotron_h", {"route_scale": 3.0}),
        ("nemotron_h", {"use_grouped_topk": False}),
        ("qwen2_moe", {"moe_apply_router_weight_on_input": True}),
        ("qwen2_moe", {"moe_router_logit_softcapping": 30.0}),
        ("qwen2_moe", {"routed_scaling_factor": 2.0}),
        ("qwen2_moe", {"score_func": "sigmoid"}),
        ("qwen2_moe", {"norm_topk_prob": None, "model_type": "qwen3_next"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_setting_that_the_family_does_not_follow_is_refused_by_name(saved, tmp_path, name, changes):
    config = json.loads((saved(name)[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ew.Error, match=f"`{next(iter(changes))}`"):
        load(tmp_path)


@pytest.mark.cpu
def test_biases_of_a_shared_expert_are_refused_by_name(tmp_path):
    save_tiny(tmp_path, "nemotron_h", {"mlp_bias": True})
    with pytest.raises(ew.Error, match=r"\.bias` has no known role"):
        load(tmp_path)


@pytest.mark.cpu
def test_a_table_of_experts_and_its_token_ids_are_checked(tmp_path):
    save_tiny(tmp_path, "deepseek_v4", HASHED)
    layer, (x, token_ids) = load(tmp_path, dtype=F32), inputs()
    with pytest.raises(TypeError, match="`token_ids` is of type NoneType, but this layer looks its experts up"):
        layer(x)
    with pytest.raises(ValueError, match=r"`token_ids` is \[50\] on cpu, but must be \[1, 50\]"):
        layer(x, token_ids=token_ids[0])
    with pytest.raises(IndexError, match="`token_ids` holds an id that is not from 0 to 95"):
        layer(x, token_ids=token_ids - 96)
    tensors, key = load_file(tmp_path / SINGLE), f"model.layers.{LAYER}.ffn.gate.tid2eid"
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors | {key: tensors[key].int()}, tmp_path / SINGLE)
    assert torch.equal(load(tmp_path).half().token_experts, layer.token_experts)
    for table in (tensors[key] - 1, tensors[key] + 2**32, tensors[key].float(), tensors[key][:, 1:].contiguous()):
        save_file(tensors | {key: table}, tmp_path / SINGLE)
        with pytest.raises(ew.Error, match=f"tid2eid` (holds an id that is not from 0 to {E - 1}|is F32|has shape)"):
            load(tmp_path)


def change_tensor(folder, ending, change):
    """Replaces one tensor of the saved layer, and returns its new value."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    (key,) = (name for name in tensors if f"layers.{LAYER}." in name and name.endswith(ending))
    tensors[key] = change(tensors[key])
    save_file(tensors, folder / SINGLE)
    return tensors[key]


@pytest.mark.parametrize(
    ("family", "settings", "ending"),
    [
        ("ernie4_5_moe", {}, "gate.weight"),
        pytest.param("hunyuan_v1_moe", {}, "wg.weight", marks=pytest.mark.slow),
        pytest.param("longcat_flash", {}, "classifier.weight", marks=pytest.mark.slow),
        pytest.param("step3p7", {"need_fp32_gate": True}, "gate.weight", marks=pytest.mark.slow),
    ],
)
def test_a_float32_router_is_never_rounded(tmp_path, family, settings, ending, device):
    save_tiny(tmp_path, family, settings)
    assert load(tmp_path).router.dtype == BF16
    router = change_tensor(tmp_path, ending, lambda w: Data("cpu", F32).normal(*w.shape) / 8).to(device)

    def check(layer, dtype):
        x = inputs(device, dtype)[0]
        y, routing = layer(x, return_routing=True)
        assert y.dtype == dtype and (routing.logits - x[0].double() @ router.double().T).abs().max() < 1e-5
        return x[0], routing.logits

    layer = load(tmp_path, device=device).requires_grad_()
    layer.warm_up()
    x, logits = check(layer, BF16)
    logits.sum().backward()
    assert_matches(layer.router.grad.to(BF16), x.double().sum(dim=0).expand_as(router))
    check(layer.half(), torch.float16)
    assert torch.equal(layer.state_dict()["router"], router) and layer.router.grad.dtype == F32
    with torch.autocast(device, BF16):
        check(layer.float(), BF16)
    check(pickle.loads(pickle.dumps(layer.bfloat16())), BF16)
    check(load(tmp_path, quantize="fp8", device=device), BF16)
    with pytest.raises(TypeError, match=r"the layer's type, torch\.bfloat16"):
        layer(x.float())


@pytest.mark.slow
def test_a_float32_router_is_not_rounded_by_inductor(tmp_path, device):
    save_tiny(tmp_path, "hunyuan_v1_moe")
    change_tensor(tmp_path, "wg.weight", lambda w: Data("cpu", F32).normal(*w.shape) / 8)
    layer, (x, _) = load(tmp_path, device=device), inputs(device, BF16)
    torch.compiler.reset()
    got, want = (each(x, return_routing=True)[1].logits for each in (torch.compile(layer, fullgraph=True), layer))
    assert (got - want).abs().max() < 1e-5


@pytest.mark.cpu
@pytest.mark.slow
def test_a_bias_under_which_transformers_chooses_from_dropped_groups_is_refused(tmp_path):
    save_tiny(tmp_path, "axk2")
    change_tensor(tmp_path, "correction_bias", lambda bias: bias - 2)
    with pytest.raises(ew.Error, match="`e_score_correction_bias` is negative"):
        load(tmp_path)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_the_comparison_with_transformers_fails_without_any_one_step(saved, name):
    folder, reference = saved(name)
    layer, (x, token_ids) = load(folder, dtype=F32), inputs()
    want = run_block(reference, x, token_ids).detach().double()
    parts = [part for part in layer.state_dict() if re.search("norm|factors|bias|^shared_gate$|^token", part)]
    changes = [{"_steps": {key: layer._steps[key] for key in layer._steps.keys() - {step}}} for step in layer._steps]
    changes += [{part: None} for part in parts]
    if layer._shared_activation != layer._activation:
        changes.append({"_shared_activation": layer._activation})
    assert changes
    for change in changes:
        other = copy.deepcopy(layer)
        vars(other).update(change)
        with pytest.raises((AssertionError, ValueError)):
            assert_matches(other(x, token_ids=token_ids), want)


@pytest.mark.cpu
@pytest.mark.slow
def test_a_negative_token_id_is_an_error_under_inductor_too(saved):
    layer, (x, token_ids) = load(saved("deepseek_v4-hashed")[0], dtype=F32), inputs()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    assert_matches(compiled(x, token_ids=token_ids), layer(x, token_ids=token_ids).double())
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled(x, token_ids=token_ids - 96)
