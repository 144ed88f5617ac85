"""Times a forward and backward pass of Megatron-Core's or torchtitan's MoE layer on one GPU, with either's experts.

python benches/trainers.py megatron --shapes A B --tokens 8192
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from timing import describe_gpu, print_row, time_in_turns
from workloads import SHAPES

# The relative L2 difference from stock that two sound BF16 layers stay within.
TOLERANCE = 2e-2
STD = 0.02


def megatron_layers(shape, device):
    """Under DDP with the distributed optimiser's buffers, so that a pass ends with FP32 sums in `main_grad`."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig

    from expertway.megatron import replace_experts

    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel()
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=8,
        hidden_size=shape.hidden,
        moe_ffn_hidden_size=shape.intermediate,
        num_moe_experts=shape.experts,
        moe_router_topk=shape.top_k,
        moe_router_dtype="fp32",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    stock = get_moe_module_spec(use_te=HAVE_TE, num_experts=shape.experts, moe_grouped_gemm=True)
    layers = {}
    for spec in stock, replace_experts(stock):
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        layer = spec(config=config, pg_collection=ProcessGroupCollection.use_mpu_process_groups()).to(device)
        layer.set_layer_number(1)
        # Each kind of experts has its own order of parameters, but the same order within a projection.
        projections = [[p for name, p in layer.named_parameters() if key in name] for key in ("router", "fc1", "fc2")]
        fill([parameter for projection in projections for parameter in projection])
        wrapped = DistributedDataParallel(config, ddp, layer)
        layers[type(layer.experts).__name__] = lambda x, wrapped=wrapped: wrapped(x[:, None])[0][:, 0]
    return layers


def torchtitan_layers(shape, device):
    """With BF16 parameters, as FSDP gathers them, and with the activation compiled, as its models have it."""
    from torchtitan.distributed.local_compile import apply_local_compile
    from torchtitan.models.common.activation import Softmax
    from torchtitan.models.common.config_utils import make_routed_experts_config

    from expertway.torchtitan import fused_experts

    apply_local_compile(["fused_binary_activation"])
    sizes = {"dim": shape.hidden, "hidden_dim": shape.intermediate, "num_experts": shape.experts, "top_k": shape.top_k}
    stock = make_routed_experts_config(**sizes, param_init={}, enable_ep=False)
    router, score = (
        torch.nn.Linear(shape.hidden, shape.experts, False, device, torch.bfloat16),
        Softmax.Config().build(),
    )
    layers = {}
    for config in stock, fused_experts(stock):
        with torch.device(device):
            experts = config.build().bfloat16()
        fill([router.weight, *experts.parameters()])

        def layer(x, experts=experts):
            experts.zero_grad()
            scores, ids = score(router(x).float()).topk(shape.top_k)
            counts = torch.zeros(len(x), shape.experts, dtype=torch.bool, device=device).scatter_(1, ids, True).sum(0)
            return experts(x, scores, ids, counts)

        layers[type(experts).__name__] = layer
    return layers


@torch.no_grad()
def fill(parameters):
    torch.manual_seed(0)
    for parameter in parameters:
        parameter.normal_(std=STD)


def checked_steps(layers, x):
    """A forward and backward pass of each layer. The first is stock, and the second must agree with it."""
    grad = torch.randn_like(x)

    def step(layer):
        y = layer(leaf := x.detach().requires_grad_())
        y.backward(grad)
        return y.detach().float(), leaf.grad.float()

    for name, want, got in zip(("result", "input's gradient"), *map(step, layers.values()), strict=True):
        difference = float((got - want).norm() / want.norm())
        assert difference < TOLERANCE, f"the {name} differs from stock's by {difference:.3f}"
    return {
        name: lambda layer=layer: layer(x.detach().requires_grad_()).backward(grad) for name, layer in layers.items()
    }


def main(device="cuda"):
    frameworks = {"megatron": megatron_layers, "torchtitan": torchtitan_layers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=frameworks)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["A"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[8192])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each layer in each case")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    cases = []
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{folder}/store", world_size=1, rank=0)
        for name in options.shapes:
            layers = frameworks[options.framework](SHAPES[name], device)
            print_row(["us", *layers, "ratio"])
            for tokens in options.tokens:
                x = torch.randn(tokens, SHAPES[name].hidden, dtype=torch.bfloat16, device=device)
                times = time_in_turns(checked_steps(layers, x), options.seconds)
                stock, ours = (each["us"] for each in times.values())
                print_row([f"{name} {tokens}", f"{stock:.0f}", f"{ours:.0f}", f"{ours / stock:.2f}"])
                cases.append({"shape": name, "tokens": tokens, **times})
        dist.destroy_process_group()
    if options.json:
        options.json.write_text(json.dumps(describe_gpu() | {"framework": options.framework, "cases": cases}, indent=1))


if __name__ == "__main__":
    main()
