"""Wrote the files of this folder with release 0.1.0. They stand for those that users have, so never replace them.

    python write.py EMPTY_FOLDER

`expected.safetensors` has the inputs, and what that release computed from each object before it was saved.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import expertway as ew
from expertway import te

H, I, E, K = 16, 16, 4, 2
BF16 = torch.bfloat16
LOW_BIT = ("int4", "fp6_e3m2", "fp6_e2m3", "mxfp4")
BLOCK = "model.layers.0.mlp."


def normal(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(BF16)


def write_sources():
    """DeepSeek-V3 has a shared expert, and gpt-oss has biases."""
    deepseek = {"gate.weight": normal(E, H), "gate.e_score_correction_bias": normal(E).float() / 8}
    for module in [*(f"experts.{e}" for e in range(E)), "shared_experts"]:
        for projection, shape in (("gate", (I, H)), ("up", (I, H)), ("down", (H, I))):
            deepseek[f"{module}.{projection}_proj.weight"] = normal(*shape)
    gpt_oss = {"router.weight": normal(E, H), "router.bias": normal(E)}
    for projection, shape in (("gate_up", (H, 2 * I)), ("down", (I, H))):
        gpt_oss[f"experts.{projection}_proj"] = normal(E, *shape)
        gpt_oss[f"experts.{projection}_proj_bias"] = normal(E, shape[1])
    common = {"hidden_size": H, "intermediate_size": I, "num_experts_per_tok": K, "hidden_act": "silu"}
    routing = {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    for name, tensors, config in (
        ("deepseek_v3", deepseek, {"moe_intermediate_size": I, "n_routed_experts": E, "n_shared_experts": 1} | routing),
        ("gpt_oss", gpt_oss, {"num_local_experts": E, "swiglu_limit": 7.0}),
    ):
        folder = Path("sources", name)
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"model_type": name} | common | config) + "\n")
        save_file({BLOCK + key: tensor for key, tensor in tensors.items()}, folder / "model.safetensors")


def layer_of(model, **options):
    return ew.MoE.from_pretrained(f"sources/{model}", layer=0, **options)


def tokens():
    """No rounding can change which experts they choose, and between them they choose all."""
    x = torch.randn(64, H).to(BF16)
    for layer in map(layer_of, ("deepseek_v3", "gpt_oss")):
        logits = layer(x, return_routing=True)[1].logits.float()
        scores = logits if layer.correction_bias is None else logits.sigmoid() + layer.correction_bias
        best = scores.topk(K + 1).values
        x = x[best[:, -2] - best[:, -1] > 0.1]
    assert len(x) >= 8 and layer(x[:8], return_routing=True)[1].counts.all()
    return x[:8].clone()


def train(call):
    for _ in range(3):
        call().float().square().sum().backward()


def write_weights(expected):
    w = normal(2, 4, 64)
    weights = {format: ew.quantize(w, format) for format in LOW_BIT} | {"fp8": ew.quantize(normal(2, 16, 16), "fp8")}
    weights |= {
        f"int4-{zeros}": ew.quantize(w, "int4", group_size=32, zeros=zeros) for zeros in ("integer", "symmetric")
    }
    parts, groups = weights["int4-integer"].state_dict(), (torch.arange(64, dtype=torch.int32) % 2).repeat(2, 1)
    weights["int4-reordered"] = ew.QuantizedWeight.int4(
        parts["codes"], parts["scales"], parts["zeros"], group_size=32, groups=groups
    )
    torch.save(weights, "weights.pt")
    expected |= {f"weights/{name}": weight.dequantize() for name, weight in weights.items()}


def write_layers(expected):
    x = expected["x"]
    Path("layers").mkdir()
    layers = {"shared": layer_of("deepseek_v3"), "biases": layer_of("gpt_oss"), "delayed": layer_of("deepseek_v3")}
    layers |= {format: layer_of("deepseek_v3", quantize=format) for format in ("fp8", *LOW_BIT)}
    delayed = layers["delayed"].requires_grad_()
    delayed.recipe = ew.Recipe("delayed", history=4)
    train(lambda: delayed(x))
    delayed.zero_grad()
    for name, layer in layers.items():
        save_file(layer.state_dict(), f"layers/{name}.safetensors")
        if name not in ("biases", "fp6_e3m2", "fp6_e2m3", "mxfp4"):
            torch.save(layer, f"layers/{name}.pickle.pt")
        if name in ("biases", "delayed", "fp8", "int4"):
            torch.save(layer.state_dict(), f"layers/{name}.pt")
        if name != "delayed":
            expected[f"layers/{name}"] = layer(x)
    recipes = {name: getattr(delayed, name).state_dict() for name in ("recipe", "shared_recipe")}
    torch.save(recipes, "layers/delayed.recipes.pt")
    dcp.save({name: layers[name].state_dict() for name in ("biases", "int4")}, checkpoint_id="distributed")


def write_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", world_size=3, rank=rank)
    x, pair = load_file("expected.safetensors")["x"], dist.new_group([0, 1])
    for group in [None, pair] if rank < 2 else [None]:
        with ew.ExpertGroup(group, num_experts=E, max_tokens=len(x), hidden=H, top_k=K, device="cpu") as ep:
            saved = {}
            for format in (None, "fp8", "int4"):
                layer = layer_of("gpt_oss", quantize=format, ep=ep).requires_grad_()
                # A rate of 0 fills the optimiser's state, and leaves the routing as it is.
                optimizer = torch.optim.AdamW(layer.parameters(), lr=0.0)
                layer(x).float().square().sum().backward()
                optimizer.step()
                own = {"layer": layer.state_dict(), "optimizer": optimizer.state_dict(), "y": layer(x).detach()}
                saved[format or "16-bit"] = own | {"parameters": [name for name, _ in layer.named_parameters()]}
            torch.save(saved, f"ranks/{rank}-of-{ep.ranks}.pt")


def write_casts(expected):
    x, w = expected["x"], normal(16, H).requires_grad_()
    expected["w"] = w.detach()
    recipes = {"block": ew.Recipe("block", gradients="e5m2"), "current": ew.Recipe("current", power_of_two=True)}
    recipes |= {"delayed": ew.Recipe("delayed", history=4, margin=1, algorithm="most_recent")}
    for recipe in recipes.values():
        train(lambda recipe=recipe: ew.linear(x, w, recipe=recipe))
    recipes["unused"] = ew.Recipe("delayed", history=4)
    torch.save(recipes, "recipes.pickle.pt")
    torch.save({name: recipe.state_dict() for name, recipe in recipes.items()}, "recipes.pt")

    history = ew.AmaxHistory(length=4, margin=1)
    for factor in (4, 1, 2):
        ew.cast(x * factor, "e5m2", history=history)
        history.update()
    torch.save(history, "history.pickle.pt")
    torch.save(history.state_dict(), "history.pt")
    expected["history/next"] = ew.cast(x, "e5m2", history=history).dequantize()
    history.update()
    expected["history/multiplier"] = history.multiplier

    casts = {format: ew.cast(x, format) for format in ("e5m2", "mxfp8", "nvfp4")}
    casts["e4m3"] = ew.cast(x, block=(1, 128), transposed=True)
    torch.save(casts, "casts.pickle.pt")
    expected |= {f"casts/{name}": cast.dequantize() for name, cast in casts.items()}
    expected["casts/transposed"] = casts["e4m3"].transposed.dequantize()
    torch.save([ew.Activation("relu2"), ew.Activation("swiglu_oai", limit=3.0, alpha=1.5)], "activations.pickle.pt")


def write_grouped_linears(expected):
    Path("te").mkdir()
    apart = te.GroupedLinear(2, H, 16, params_dtype=BF16, device="cpu")
    for parameter in apart.parameters():
        parameter.data.copy_(normal(*parameter.shape))
    expected["te"] = apart(expected["x"], [3, 5]).detach()
    options = {"single_grouped_weight": True, "single_grouped_bias": True, "recipe": ew.Recipe("delayed", history=4)}
    single = te.GroupedLinear(2, H, 16, params_dtype=BF16, device="cpu", **options)
    single.load_state_dict(apart.state_dict())
    train(lambda: single(expected["x"], [3, 5]))
    single.zero_grad()
    for name, module in (("apart", apart), ("single", single)):
        torch.save(module.state_dict(), f"te/{name}.pt")
        torch.save(module, f"te/{name}.pickle.pt")
    torch.save(single.recipe.state_dict(), "te/recipe.pt")


def write_models(expected):
    import transformers

    from expertway.transformers import from_pretrained, set_recipe

    sizes = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    sizes |= {"num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.AutoConfig.for_model("qwen3_moe", initializer_range=0.25, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).save_pretrained("sources/qwen3_moe")
    ids = expected["ids"] = torch.arange(8)[None]

    model = from_pretrained("sources/qwen3_moe", quantize="int4", group_size=32)
    model.save_pretrained("transformers/int4")
    torch.save(model.state_dict(), "transformers/int4.pt")
    torch.save(model, "transformers/int4.pickle.pt")
    expected["transformers/int4"] = model.float()(ids).logits.detach()

    model = transformers.AutoModelForCausalLM.from_pretrained("sources/qwen3_moe", experts_implementation="expertway")
    expected["transformers/delayed"] = model(ids).logits.detach()
    set_recipe(model, ew.Recipe("delayed", history=4))
    train(lambda: model(ids).logits)
    model.zero_grad()
    torch.save(model.state_dict(), "transformers/delayed.pt")
    torch.save(model, "transformers/delayed.pickle.pt")
    torch.save(model.model.layers[0].mlp.experts.expertway_recipe.state_dict(), "transformers/recipe.pt")


def main(folder):
    os.chdir(folder)
    torch.manual_seed(0)
    write_sources()
    expected = {"x": tokens()}
    for write in (write_weights, write_layers, write_casts, write_grouped_linears, write_models):
        write(expected)
    save_file({name: tensor.contiguous() for name, tensor in expected.items()}, "expected.safetensors")
    Path("ranks").mkdir()
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(write_rank, (f"{meeting}/store",), nprocs=3)


if __name__ == "__main__":
    main(*sys.argv[1:])
