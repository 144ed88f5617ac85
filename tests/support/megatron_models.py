"""Small Megatron-Core layers and models, with stock experts or Expertway's. Only ranks import this."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import expertway.megatron
from support import trainers

VOCABULARY, LENGTH, SEQUENCES, MICROBATCHES, LAYERS = 256, 16, 4, 2, 2
_layout = []


def make_groups(ep=1, etp=1):
    if _layout != [ep, etp]:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(expert_model_parallel_size=ep, expert_tensor_parallel_size=etp)
        _layout[:] = ep, etp


def config(ep=1, etp=1, **settings):
    make_groups(ep, etp)
    defaults = {"num_layers": LAYERS, "hidden_size": 64, "num_attention_heads": 4, "moe_ffn_hidden_size": 32}
    defaults |= {"num_moe_experts": 8, "gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
    defaults |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "transformer_impl": "local"}
    defaults |= {"use_cpu_initialization": True, "moe_router_dtype": "fp32"}
    if settings.get("bf16"):
        defaults["params_dtype"] = torch.bfloat16
    # Megatron's own check of this asks for TransformerEngine.
    fp8 = settings.pop("fp8", None)
    made = TransformerConfig(expert_model_parallel_size=ep, expert_tensor_parallel_size=etp, **defaults | settings)
    made.fp8 = fp8
    return made


def seed(number):
    torch.manual_seed(number)
    tensor_parallel.model_parallel_cuda_manual_seed(number)


def layer(config, ours):
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    spec = expertway.megatron.replace_experts(spec) if ours else spec
    seed(0)
    built = spec.submodules.mlp(config=config, pg_collection=ProcessGroupCollection.use_mpu_process_groups())
    built.set_layer_number(1)
    return built


def by_stock_name(module):
    """The parameters, with each expert's under the name that it has in `SequentialMLP`."""
    named = {}
    for name, parameter in module.named_parameters():
        start, found, end = name.partition("experts.linear_fc")
        if found and not start.endswith("shared_"):
            kind = end.rstrip("0123456789")
            name = f"{start}experts.local_experts.{end[len(kind) :]}.linear_fc{kind}"
        named[name] = parameter
    return named


@torch.no_grad()
def copy_parameters(source, target):
    source, target = by_stock_name(source), by_stock_name(target)
    assert source.keys() == target.keys()
    for name, parameter in target.items():
        parameter.copy_(source[name])


def gpt(config, ours, number=0):
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    seed(number)
    spec = expertway.megatron.replace_experts(spec) if ours else spec
    model = GPTModel(config, spec, VOCABULARY, LENGTH, pg_collection=ProcessGroupCollection.use_mpu_process_groups())
    return Float16Module(config, model) if config.bf16 else model


class Run:
    """A model under Megatron's DDP, optimiser and schedule."""

    def __init__(self, model, distributed=True, **options):
        self.config = model.config
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=distributed, **options)
        self.model = DistributedDataParallel(self.config, ddp, model)
        settings = {"lr": 2e-3, "bf16": self.config.bf16, "params_dtype": self.config.params_dtype}
        settings |= {"use_distributed_optimizer": distributed, "overlap_param_gather": ddp.overlap_param_gather}
        self.optimizer = get_megatron_optimizer(OptimizerConfig(**settings), [self.model])
        self.norms = []

    def backward(self, step):
        """Leaves the reduced gradients in `main_grad`, and returns the loss."""
        self.config.finalize_model_grads_func = finalize_model_grads
        self.config.no_sync_func = self.model.no_sync if self.model.ddp_config.overlap_grad_reduce else None
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        first = (step * dist.get_world_size() + dist.get_rank()) * MICROBATCHES
        losses = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=iter(range(first, first + MICROBATCHES)),
            model=self.model,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=SEQUENCES,
        )
        return torch.stack(losses).mean().item()

    def train(self, steps):
        losses = []
        for step in steps:
            losses.append(self.backward(step))
            succeeded, norm, _ = self.optimizer.step()
            assert succeeded
            self.norms.append(float(norm))
        return losses

    def _state(self, metadata, **options):
        metadata = metadata | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        weights = self.model.module.sharded_state_dict(metadata=metadata)
        return {"model": weights, "optimizer": self.optimizer.sharded_state_dict(weights, metadata=metadata, **options)}

    def save(self, folder, metadata):
        folder.mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self._state(metadata), str(folder))

    def load(self, folder, metadata):
        """Any key that only the checkpoint has, or only the model, is an error."""
        state = dist_checkpointing.load(self._state(metadata, is_loading=True), str(folder), strict="raise_all")
        self.model.module.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        # Without TransformerEngine or Apex, Megatron loads one count of steps, which every parameter then increments.
        for optimizer in self.optimizer.chained_optimizers:
            for own in optimizer.optimizer.state.values():
                own["step"] = own["step"].clone()


def _forward(seeds, model):
    tokens, labels = trainers.sequences(next(seeds), SEQUENCES, LENGTH, VOCABULARY)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    losses = model(tokens, torch.arange(LENGTH).expand_as(tokens), mask, labels=labels)
    return losses, lambda losses: (losses.mean(), losses.mean().detach())
