"""A tiny DeepSeek-V3 checkpoint, written tensor by tensor so that tests can corrupt it."""

import json

import torch
from safetensors.torch import save_file

import expertway as ew
from support.quantized import decode, random_blocks

H, I, E = 32, 16, 4
BLOCK = "model.layers.1.mlp."
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG = {
    "model_type": "deepseek_v3",
    "hidden_size": H,
    "intermediate_size": 64,
    "moe_intermediate_size": I,
    "n_routed_experts": E,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "hidden_act": "silu",
}


def make_tensors(dtype=torch.bfloat16):
    """Layer 0 is dense, and layers 1 and 2 have experts."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"model.embed_tokens.weight": (4096, H), "model.layers.0.mlp.gate_proj.weight": (64, H)}
    for block in (BLOCK, "model.layers.2.mlp."):
        shapes[block + "gate.weight"] = (E, H)
        shapes[block + "gate.e_score_correction_bias"] = (E,)
        for module in [*(f"experts.{e}" for e in range(E)), "shared_experts"]:
            for projection, shape in (("gate", (I, H)), ("up", (I, H)), ("down", (H, I))):
                shapes[f"{block}{module}.{projection}_proj.weight"] = shape
    tensors = {name: torch.randn(shape, generator=generator) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    return {name: tensor if name.endswith("bias") else tensor.to(dtype) for name, tensor in tensors.items()}


def make_fp8(hidden=272, inner=80, block=(128, 128), scale_dtype=torch.float32, **quantization):
    """A config, the tensors of layer 1 with FP8 experts, and the same tensors decoded to float32."""
    generator = torch.Generator().manual_seed(0)
    tensors = {BLOCK + "gate.weight": (torch.randn(E, hidden, generator=generator) / hidden**0.5).bfloat16()}
    tensors[BLOCK + "gate.e_score_correction_bias"] = torch.randn(E, generator=generator) / 8
    plain = {name: tensor.float() for name, tensor in tensors.items()}
    for module in [*(f"experts.{e}" for e in range(E)), "shared_experts"]:
        for projection, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            name = f"{BLOCK}{module}.{projection}_proj.weight"
            data, scales = random_blocks(generator, shape, block or shape)
            scales = scales.to(scale_dtype)
            tensors |= {name: data, f"{name}_scale_inv": scales if block else scales.view(())}
            plain[name] = decode(data, scales, block).float()
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block} | quantization
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner}
    return CONFIG | sizes | {"quantization_config": quantization}, tensors, plain


def write(folder, config=CONFIG, tensors=None, sharded=False):
    """When sharded, layer 1 straddles `a` and `b`, and everything else is in `c`."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = make_tensors() if tensors is None else tensors
    (folder / "config.json").write_text(json.dumps(config))
    if not sharded:
        save_file(tensors, folder / SINGLE)
        return folder
    files = {name: ("ab"["down" in name] if name.startswith(BLOCK) else "c") + ".safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def decoded_state(layer):
    """The layer's state, with each quantised weight's tensors replaced by the float32 values that they stand for."""
    saved = {
        name: entry.to_local() if hasattr(entry, "to_local") else entry for name, entry in layer.state_dict().items()
    }
    state = {name: tensor for name, tensor in saved.items() if "." not in name}
    for name in (name.removesuffix(".header") for name in list(saved) if name.endswith(".header")):
        # With expert parallelism, it counts the experts of all ranks.
        saved[f"{name}.header"] = saved[f"{name}.header"].index_fill(0, torch.tensor(3), len(saved[f"{name}.codes"]))
        state[name] = ew.QuantizedWeight.from_state_dict(saved, prefix=f"{name}.").dequantize(torch.float32)
    for name, block_rows in layer._block_rows.items():
        state[name] = decode(state[name], state.pop(f"{name}_scales"), (block_rows, 128)).float()
    return state


def assert_holds_layer_1(layer, tensors=None, rounded_to=None):
    tensors = make_tensors() if tensors is None else tensors

    def stack(modules, *projections):
        return torch.stack([torch.cat([tensors[f"{BLOCK}{m}.{p}_proj.weight"] for p in projections]) for m in modules])

    routed = [f"experts.{e}" for e in range(E)]
    want = {
        "router": tensors[BLOCK + "gate.weight"],
        "correction_bias": tensors[BLOCK + "gate.e_score_correction_bias"],
        "gate_up": stack(routed, "gate", "up"),
        "down": stack(routed, "down"),
        "shared_gate_up": stack(["shared_experts"], "gate", "up"),
        "shared_down": stack(["shared_experts"], "down"),
    }
    got = decoded_state(layer)
    got |= {name: tensor.to(rounded_to).float() for name, tensor in got.items() if rounded_to and tensor.dim() == 3}
    torch.testing.assert_close(got, want, rtol=0, atol=0)
