"""A two-layer model whose experts can be sharded over ranks, and the steps that train it."""

import torch
from torch import nn

import expertway as ew
from support import checkpoints

H, I, K = 32, 32, 2
# Of each batch. Every number of ranks from 1 to 4 divides it.
TOKENS = 24


def write(folder, experts, top_k=K):
    """A checkpoint with the MoE layers 0 and 1, each with a shared expert."""
    generator, shapes = torch.Generator().manual_seed(0), {}
    for block in ("model.layers.0.mlp.", "model.layers.1.mlp."):
        shapes |= {f"{block}gate.weight": (experts, H), f"{block}gate.e_score_correction_bias": (experts,)}
        for module in [*(f"experts.{e}" for e in range(experts)), "shared_experts"]:
            for projection, shape in (("gate", (I, H)), ("up", (I, H)), ("down", (H, I))):
                shapes[f"{block}{module}.{projection}_proj.weight"] = shape
    tensors = {name: torch.randn(shape, generator=generator) / H**0.5 for name, shape in shapes.items()}
    sizes = {"n_routed_experts": experts, "moe_intermediate_size": I, "n_group": 1, "routed_scaling_factor": 1.0}
    sizes["num_experts_per_tok"] = top_k
    return checkpoints.write(folder, checkpoints.CONFIG | sizes, tensors)


class Block(nn.Module):
    def __init__(self, folder, index, device, **options):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, H, device=device))
        self.moe = ew.MoE.from_pretrained(folder, layer=index, device=device, dtype=torch.float32, **options)
        self.moe.requires_grad_()

    def forward(self, x):
        # A GPU has no float32 GEMM. Float16 rounds little enough to show a wrong gradient.
        with torch.autocast("cuda", torch.float16, enabled=x.is_cuda):
            return x + self.moe(x * self.gain)


def model(folder, device, **options):
    return nn.Sequential(*(Block(folder, index, device, **options) for index in range(2)))


def loss(model, step, device, rank=0, ranks=1):
    x = torch.randn(TOKENS, H, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank].to(device)
    return (model(x) - x.flip(1)).square().mean()


def train(model, optimizer, steps, device, rank=0, ranks=1, foreach=None):
    """Each step's loss over all ranks, and the gradient's norm, which is always clipped."""
    found = []
    for step in steps:
        optimizer.zero_grad()
        own = loss(model, step, device, rank, ranks)
        own.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05, foreach=foreach).item()
        optimizer.step()
        total = own.detach() / ranks
        if ranks > 1:
            torch.distributed.all_reduce(total)
        assert norm > 0.05
        found.append([total.item(), norm])
    return torch.tensor(found)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def assert_close(got, want, device):
    tolerance = 1e-4 if device == "cpu" else 1e-2
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * want.abs().mean().item())
