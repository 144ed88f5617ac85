"""`ew.MoE` against transformers' own blocks, and as a module."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import expertway as ew
from support import checkpoints
from support.problems import Data
from support.reference import assert_matches, assert_same_bits

SIZES = {"vocab_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "hidden_size": 64, "num_experts_per_tok": 3}
GROUPED = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
GROUPED |= {"intermediate_size": 16, "moe_intermediate_size": 32}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
# Where a weight is square, its shape cannot show that it was read the wrong way round.
MODELS = {
    "deepseek_v3": ("deepseek_v3", GROUPED | LATENT | {"n_shared_experts": 2}),
    "deepseek_v3-unshared": ("deepseek_v3", GROUPED | LATENT | {"n_shared_experts": 0, "norm_topk_prob": False}),
    "deepseek_v32": ("deepseek_v32", GROUPED | LATENT),
    "glm4_moe": ("glm4_moe", GROUPED | {"hidden_act": "gelu_pytorch_tanh"}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 6, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "olmoe": ("olmoe", {"num_experts": 6, "intermediate_size": 64, "hidden_act": "gelu"}),
    "mixtral": ("mixtral", {"num_local_experts": 6, "intermediate_size": 40}),
    "granitemoe": ("granitemoe", {"num_local_experts": 6, "intermediate_size": 32}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 6, "intermediate_size": 64}),
    "gpt_oss-half": ("gpt_oss", {"num_local_experts": 6, "intermediate_size": 32}),
}


def save_tiny(folder, model_type, settings, **options):
    """Saves a model in bfloat16, and returns the MoE block of its layer 1 in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    model = transformers.AutoModel.from_config(config, experts_implementation="eager").bfloat16().eval()
    block = getattr(model.layers[1], "mlp", None) or model.layers[1].block_sparse_moe
    for name, tensor in block.state_dict().items():
        # gpt-oss's gates must reach its clamp.
        tensor.normal_(std=0.5 if model_type == "gpt_oss" and "gate_up" in name else 0.125)
    model.save_pretrained(folder, **options)
    return block.float()


def assert_computes(layer, block):
    x = torch.randn(50, layer.router.shape[1], generator=torch.Generator().manual_seed(1)).to(layer.router.dtype)
    if layer.correction_bias is None:
        # Logits rounded to 16 bits may choose either side of a near tie.
        bias = None if layer.router_bias is None else layer.router_bias.cpu().float()
        logits = torch.nn.functional.linear(x.float(), layer.router.cpu().float(), bias).sort(descending=True).values
        top_k = layer._routing["top_k"]
        x = x[logits[:, top_k - 1] - logits[:, top_k] > 2**-7 * logits[:, top_k - 1 : top_k + 1].abs().amax(dim=1)]
    assert len(x) > 25
    with torch.no_grad():
        want = block(x.float()[None])
    want = want[0] if isinstance(want, tuple) else want
    assert_matches(layer(x.to(layer.router.device)[None]), want.double())


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("published", [True, False], ids=["published", "fused"])
@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_transformers(tmp_path, name, published):
    shard_size = "40KB" if published else "1GB"
    block = save_tiny(tmp_path, *MODELS[name], save_original_format=published, max_shard_size=shard_size)
    assert (tmp_path / checkpoints.INDEX).exists() == published
    assert_computes(ew.MoE.from_pretrained(tmp_path, layer=1, dtype=torch.float32), block)


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_the_stored_type_matches_transformers(tmp_path, name, device):
    block = save_tiny(tmp_path, *MODELS[name])
    layer = ew.MoE.from_pretrained(tmp_path, layer=1, device=device)
    assert (layer.gate_up.dtype, layer.gate_up.device.type) == (torch.bfloat16, device)
    assert_computes(layer, block)


@pytest.mark.cpu
@pytest.mark.parametrize("inputs_first", [True, False])
@pytest.mark.parametrize("intermediate", [32, 64])
def test_qwen3_vl_is_read_in_either_order_though_one_weight_is_square(tmp_path, intermediate, inputs_first):
    settings = {"num_experts": 6, "moe_intermediate_size": intermediate, "head_dim": 128}
    block = save_tiny(tmp_path, "qwen3_vl_moe_text", settings, save_original_format=False)
    transformers.Qwen3VLMoeConfig(text_config=SIZES | settings).save_pretrained(tmp_path)
    tensors = {
        f"model.language_model.{name}": tensor.mT.contiguous() if inputs_first and tensor.dim() == 3 else tensor.clone()
        for name, tensor in load_file(tmp_path / checkpoints.SINGLE).items()
    }
    save_file(tensors, tmp_path / checkpoints.SINGLE)
    assert_computes(ew.MoE.from_pretrained(tmp_path, layer=1, dtype=torch.float32), block)


@pytest.mark.cpu
def test_the_clamp_of_gpt_oss_comes_from_its_config(tmp_path):
    model_type, settings = MODELS["gpt_oss"]
    block = save_tiny(tmp_path, model_type, settings | {"swiglu_limit": 3.0})
    block.experts.limit = 3.0  # transformers does not read the setting
    assert_computes(ew.MoE.from_pretrained(tmp_path, layer=1, dtype=torch.float32), block)


@pytest.mark.cpu
def test_a_layer_of_the_real_granite_matches_transformers():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = transformers.AutoModel.from_pretrained(name, num_hidden_layers=4, experts_implementation="eager")
    block, layer = model.layers[3].block_sparse_moe.float(), ew.MoE.from_pretrained(name, layer=3)
    assert_computes(layer, block)
    assert_computes(layer.float(), block)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_moe", "gpt_oss"])
def test_gradients_match_transformers(tmp_path, name):
    block = save_tiny(tmp_path, *MODELS[name])
    layer, data = ew.MoE.from_pretrained(tmp_path, layer=1, dtype=torch.float32), Data("cpu", torch.float32)
    x, grads = data.normal(1, 50, 64).requires_grad_(), data.normal(1, 50, 64)
    assert not layer(x.detach()).requires_grad

    def gradients(module, *parameters):
        y = module.requires_grad_()(x)
        return torch.autograd.grad(y[0] if isinstance(y, tuple) else y, (x, *parameters), grads)

    router = block.router if name == "gpt_oss" else block.gate
    want = gradients(block, router.weight, block.experts.down_proj)
    got = gradients(layer, *layer.parameters())
    assert all(gradient.any() for gradient in got)
    got = dict(zip(("x", *dict(layer.named_parameters())), got, strict=True))
    assert_matches(got["x"], want[0].double())
    assert_matches(got["router"], want[1].double())
    assert_matches(got["down"].flatten(1), (want[2].mT if name == "gpt_oss" else want[2]).flatten(1).double())


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_float32_master_weights_train_under_autocast(tmp_path, name, device):
    save_tiny(tmp_path, *MODELS[name])
    narrow = ew.MoE.from_pretrained(tmp_path, layer=1, device=device).requires_grad_()
    wide, x = copy.deepcopy(narrow).float(), Data(device).normal(50, 64)
    with torch.autocast(device, torch.bfloat16):
        got = wide(x.float())
    want = narrow(x)
    assert_same_bits(got, want)
    torch.autograd.backward([got, want], [x, x])
    for master, parameter in zip(wide.parameters(), narrow.parameters(), strict=True):
        assert master.grad.dtype == torch.float32
        assert_matches(parameter.grad, master.grad.double())


@pytest.fixture
def layer(tmp_path, device):
    return ew.MoE.from_pretrained(checkpoints.write(tmp_path), layer=1, device=device)


def tokens(*leading, device):
    return (
        torch.randn(*leading, checkpoints.H, generator=torch.Generator().manual_seed(sum(leading)))
        .bfloat16()
        .to(device)
    )


def test_any_leading_dimensions_are_kept(layer, device):
    x = tokens(2, 3, device=device)
    assert_same_bits(layer(x), layer(x.view(6, -1)).view_as(x))
    assert_same_bits(layer(x.transpose(0, 1)), layer(x.transpose(0, 1).contiguous()))
    assert_same_bits(layer(x[0, 0]), layer(x[0, :1])[0])
    assert layer(x[:, :0]).shape == (2, 0, checkpoints.H)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.cpu)])
def test_bad_input_is_refused(layer, device):
    x = tokens(4, device=device)
    with pytest.raises(ValueError, match=r"`x` has shape \[4, 16\], but must be \[\.\.\., 32\]"):
        layer(x[:, :16])
    with pytest.raises(TypeError, match=r"`x` is torch\.float32"):
        layer(x.float())
    with pytest.raises(ValueError, match="`x` is on meta"):
        layer(x.to("meta"))
    with pytest.raises(TypeError, match=r"`recipe` is 'block', but must be None or an ew\.Recipe"):
        layer.recipe = "block"


def test_the_routing_serves_a_balancing_loss(layer, device):
    x = tokens(3, 7, device=device)
    y, routing = layer.requires_grad_()(x, return_routing=True)
    assert_same_bits(y, layer(x))
    rows = x.view(21, -1).double()
    assert_matches(routing.logits, rows @ layer.router.detach().double().T)
    ids, _ = ew.route(routing.logits, 2, score="sigmoid", bias=layer.correction_bias, groups=2)
    assert routing.counts.tolist() == ids.flatten().bincount(minlength=checkpoints.E).tolist()
    (routing.logits * routing.counts).sum().backward()
    assert_matches(layer.router.grad, routing.counts.double()[:, None] * rows.sum(dim=0))
    assert layer.gate_up.grad is None
    assert layer(x[:0], return_routing=True)[1].counts.tolist() == [0] * checkpoints.E


def test_a_recipe_reaches_the_routed_experts_and_a_copy_the_shared_one(layer, device):
    x = tokens(40, device=device)
    plain = layer.requires_grad_()(x)
    layer.recipe = recipe = ew.Recipe("delayed")
    assert layer.recipe is recipe and layer.shared_recipe is not recipe
    both = layer(x)
    both.backward(x)
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in layer.parameters())
    assert 0 < (both - plain).norm() < 0.15 * plain.norm()
    layer.recipe = ew.Recipe("block")
    both, layer.shared_recipe = layer(x), None
    assert not torch.equal(layer(x), both) and not torch.equal(layer(x), plain)
    layer.recipe = None
    assert_same_bits(layer(x), plain)


def test_the_correction_bias_keeps_every_bit_through_casts_and_moves(layer, device):
    exact = layer.correction_bias.clone()
    assert not torch.equal(exact, exact.half().float())
    parent = torch.nn.Sequential(layer).half().to("cpu", torch.float32).to(device, torch.bfloat16)
    assert (layer.gate_up.dtype, layer.correction_bias.device.type) == (torch.bfloat16, device)
    assert_same_bits(parent.state_dict()["0.correction_bias"], exact)


def test_a_state_dict_carries_the_whole_layer(layer, tmp_path, device):
    other, x = copy.deepcopy(ew.MoE.from_pretrained(tmp_path, layer=2, device=device)), tokens(9, device=device)
    assert not torch.equal(other(x), layer(x))
    other.load_state_dict(layer.state_dict())
    other.warm_up()
    assert_same_bits(other(x), layer(x))


def test_it_compiles_to_one_graph(layer, device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (tokens(2, 5, device=device), tokens(3, 7, device=device)):
        assert_same_bits(compiled(x), layer(x))


def test_training_compiles_to_one_graph(layer, device):
    def step(module):
        y, routing = module(tokens(9, device=device), return_routing=True)
        loss = y.sum() + (routing.logits.softmax(dim=1) * routing.counts).sum()
        return torch.autograd.grad(loss, list(layer.parameters()))

    layer.requires_grad_().recipe = ew.Recipe("block")
    for got, want in zip(step(torch.compile(layer, fullgraph=True, backend="aot_eager")), step(layer), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_cuda_graph_follows_new_tokens(layer, device):
    x, graph = tokens(8, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, routing = layer(x, return_routing=True)
    x.copy_(tokens(9, device=device)[:8])
    graph.replay()
    assert_same_bits(y, layer(x))
    assert torch.equal(routing.counts, layer(x, return_routing=True)[1].counts)


WARM_UP = """
import pathlib, sys, torch, expertway as ew
layer = ew.MoE.from_pretrained(sys.argv[1], layer=1, device="cuda")
layer.warm_up()
entries = lambda: {path for path in pathlib.Path(sys.argv[2]).rglob("*") if path.is_file()}
warm, x = entries(), torch.randn(16384, layer.router.shape[1], device="cuda", dtype=torch.bfloat16)
for count in [*range(1, 600), *range(600, 16384, 37), 16384]:
    y = layer(x[:count])
assert y.isfinite().all() and warm and entries() == warm, entries() - warm
"""


@pytest.mark.cuda
@pytest.mark.parametrize("files", [lambda: (), lambda: checkpoints.make_fp8()[:2]], ids=["bf16", "fp8"])
def test_nothing_is_compiled_after_warm_up(tmp_path, files):
    folder, cache = checkpoints.write(tmp_path / "model", *files()), tmp_path / "cache"
    environment = os.environ | {"EXPERTWAY_CACHE": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WARM_UP, folder, cache], env=environment, check=True, timeout=120)
