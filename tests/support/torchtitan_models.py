"""Small torchtitan models, with stock experts or Expertway's. Only a rank that has torchtitan imports this."""

import dataclasses

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import OverrideConfig, apply_overrides
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import CosSinRoPE
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.qwen3 import flavors
from torchtitan.training_engine import TrainingEngine

from support import trainers

VOCABULARY, LENGTH, MICROBATCHES, LAYERS = 256, 64, 2, 2


class CausalAttention(InnerAttention):
    """Neither of torchtitan's kernels has a backward pass on the CPU. A microbatch here is one document."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
        heads = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=enable_gqa).transpose(
            0, 1
        )


def overridden(config):
    """As `--override` does."""
    assert apply_overrides(OverrideConfig(imports=["expertway.torchtitan.fused_experts"]), config)
    return config


def qwen3(parallelism):
    """Its debug model, made smaller."""
    config = flavors.build_model_config("debugmodel_moe", parallelism=parallelism, seq_len=LENGTH, attn_backend="flex")
    sizes = {"n_layers": LAYERS, "dim": config.dim, "n_heads": 2, "n_kv_heads": 2, "head_dim": 32}
    config.layers = flavors._build_qwen3_moe_layers(
        **sizes,
        moe_hidden_dim=32,
        num_experts=8,
        top_k=2,
        attn_backend="flex",
        rope=CosSinRoPE.Config(dim=32, max_context_length=LENGTH),
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    config.vocab_size = config.tok_embeddings.num_embeddings = config.lm_head.out_features = VOCABULARY
    config.local_compile_regions = []
    for layer in config.layers:
        sharding = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = CausalAttention.Config(sharding_config=sharding)
    return config


class Run:
    """The model in torchtitan's engine: FSDP, its optimiser and its checkpoints."""

    def __init__(self, ours, folder, ep=2, seed=0, **options):
        # It would give this run's tensors the meshes of an earlier run.
        _clear_sharding_prop_cache()
        parallelism = ParallelismConfig(expert_parallel_degree=ep)
        # On the CPU, the shards of a weight would otherwise start equal, and so would the ranks' experts.
        debug = DebugConfig(seed=2 * seed, distinct_seed_mesh_axes=["dp_shard"])
        sizes = {"max_context_length": LENGTH, "num_tokens_per_microbatch_per_dp_rank": LENGTH}
        config = TrainingEngine.Config(
            parallelism=parallelism,
            training=TrainingConfig(steps=50, disable_cuda_graphs=True, **sizes),
            optim=Optim.Config(
                optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
                lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
            ),
            loss=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY),
            checkpointer=CheckpointManager.Config(interval=1, keep_latest_k=0),
            **{"debug": debug} | options,
        )
        model = overridden(qwen3(parallelism)) if ours else qwen3(parallelism)
        self.engine = TrainingEngine(config, model_config=model, max_num_documents=None, output_dir=str(folder))
        self.engine.initialize(hf_assets_path=None)
        # Gloo has no PREMUL_SUM.
        for module in self.engine.model_parts[0].modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)

    def backward(self):
        """Leaves the reduced gradients in the model, and returns the loss of all ranks."""
        first = (self.engine.num_completed_steps * dist.get_world_size() + dist.get_rank()) * MICROBATCHES
        tokens = dist.get_world_size() * MICROBATCHES * LENGTH
        result = self.engine.forward_backward(
            microbatch_groups=[[_microbatch(seed)] for seed in range(first, first + MICROBATCHES)],
            global_loss_token_counts=tokens,
            global_routing_token_counts=torch.tensor([tokens]),
        )
        dist.all_reduce(loss := result.loss.detach().clone())
        return loss.item()

    def train(self, steps):
        losses = []
        for _ in range(steps):
            losses.append(self.backward())
            self.engine.optim_step()
        return losses

    def weights(self):
        return {name: p.full_tensor() for name, p in self.engine.model_parts[0].named_parameters()}


def _microbatch(seed):
    tokens, labels = (each.flatten() for each in trainers.sequences(seed, LENGTH // 8, 8, VOCABULARY))
    counts = {"loss_token_counts": torch.tensor(LENGTH), "routing_token_counts": torch.tensor([LENGTH])}
    padding = torch.zeros(LENGTH, dtype=torch.bool)
    return TokenizedTrainingMicrobatch(
        input=tokens, labels=labels, positions=torch.arange(LENGTH), padding_mask=padding, **counts
    )
