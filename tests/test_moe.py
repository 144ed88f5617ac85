"""`ew.MoE` against transformers' own blocks, and as a module."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints
import expertway as ew
from reference import assert_matches, assert_same_bits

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
def test_bad_input_and_gradients_are_refused(layer, device):
    x = tokens(4, device=device)
    with pytest.raises(ValueError, match=r"`x` has shape \[4, 16\], but must be \[\.\.\., 32\]"):
        layer(x[:, :16])
    with pytest.raises(TypeError, match=r"`x` is torch\.float32"):
        layer(x.float())
    with pytest.raises(ValueError, match="`x` is on meta"):
        layer(x.to("meta"))
    y = layer(x.requires_grad_())
    with pytest.raises(ew.Error, match="no gradient"):
        y.sum().backward()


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


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_cuda_graph_follows_new_tokens(layer, device):
    x, graph = tokens(8, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(tokens(9, device=device)[:8])
    graph.replay()
    assert_same_bits(y, layer(x))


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
def test_nothing_is_compiled_after_warm_up(tmp_path):
    folder, cache = checkpoints.write(tmp_path / "model"), tmp_path / "cache"
    environment = os.environ | {"EXPERTWAY_CACHE": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WARM_UP, folder, cache], env=environment, check=True, timeout=120)
