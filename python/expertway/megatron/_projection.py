"""The parameters of one projection of a rank's experts, as Megatron initialises, reduces and saves them."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group, make_sharded_tensors_for_checkpoint
from torch import Tensor

from .._native import Error
from .._ops._main_grad import MainGrad
from ..nn._microbatches import kept_cast
from ..quantization._recipe import Recipe
from ..quantization._weight_cast import WeightCast
from ..te._linear import GroupedLinear
from ..te._parameters import join, joined_main_grad

# What the two versions of Megatron-FSDP set on a parameter.
_FSDP_MARKS = ("__fsdp_param__", "_mfsdp_parameter_group")
_COPIED = (
    "Expertway copies the experts' weights in every call, because they do not lie at even steps in one buffer. If "
    "the padding of DDP's buckets lies between them, turn off `overlap_grad_reduce`, which leaves one bucket."
)


class Joined(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    cast: WeightCast | None
    main_grad: MainGrad


class Projection(GroupedLinear):
    """Has the names, shapes and order of TransformerEngine's parameters.

    Megatron goes by all three: Muon takes only matrices, and some checkpoints of an optimiser go by position.
    `shape` is that of one expert's whole weight. Tensor parallelism splits its dimension `axis`, in `stride` parts.
    """

    # DDP lays out `main_grad` backwards, and a wgrad can add to it only if the weights lie in the same order.
    _step = -1

    def __init__(self, experts: int, shape: tuple[int, int], axis: int, stride: int, config: Any, groups: Any) -> None:
        outputs, inputs = (size // groups.expt_tp.size() if dim == axis else size for dim, size in enumerate(shape))
        super().__init__(
            experts,
            inputs,
            outputs,
            fuse_wgrad_accumulation=config.gradient_accumulation_fusion,
            init_method=_leave_empty,
            bias=config.add_bias_linear,
            params_dtype=config.params_dtype,
            device="cpu" if config.use_cpu_initialization else torch.cuda.current_device(),
        )
        self._shape, self._axis, self._stride, self._groups = shape, axis, stride, groups
        self._split_axes = {"weight": axis} | ({"bias": 0} if axis == 0 else {})
        has_dense_layout = (
            config.expert_model_parallel_size == 1
            and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
            and config.expert_gtp_weight_remat_size == config.gtp_weight_remat_size
        )
        for kind in self._kinds():
            for part in self._parts(kind):
                # Without `allreduce`, DDP reduces a gradient only over the ranks that have the same expert.
                vars(part)["allreduce"] = has_dense_layout
                if kind in self._split_axes:
                    layers.set_tensor_model_parallel_attributes(part, True, axis, stride)

    @torch.no_grad()
    def initialize(self, method: Any, on_cpu: bool) -> None:
        """Draws from the generators that Megatron's own experts draw from."""
        tp = self._groups.expt_tp
        for weight in self._parts("weight"):
            if on_cpu:
                layers._initialize_affine_weight_cpu(
                    weight,
                    *self._shape,
                    weight.shape[self._axis],
                    self._axis,
                    method,
                    self._stride,
                    params_dtype=weight.dtype,
                    rank=tp.rank(),
                    world_size=tp.size(),
                    skip_set_tensor_parallel_attributes=True,
                )
            else:
                with layers.get_cuda_rng_tracker().fork(layers.get_expert_parallel_rng_tracker_name()):
                    method(weight)

    def lies_backwards(self) -> bool:
        """Whether the last expert comes first in memory, as in the buffer of Megatron's distributed optimiser."""
        first, last = (getattr(self, f"weight{expert}") for expert in (0, self.num_gemms - 1))
        if any(hasattr(first, mark) for mark in _FSDP_MARKS):
            raise Error(
                "`use_megatron_fsdp` is True, but with Expertway's experts must be False: it may move the weights "
                "between the forward and the backward pass; use DistributedDataParallel"
            )
        return last.storage_offset() < first.storage_offset()

    def forward(  # type: ignore[override]
        self, backwards: bool, recipe: Recipe | None, is_first_microbatch: bool | None
    ) -> Joined:
        """All the experts as one. `backwards` puts the last expert first.

        This is the module's call because DDP waits in its hook for the parameters that it is still gathering.
        """
        order = slice(None, None, -1 if backwards else 1)
        parts = self._parts("weight")[order]
        # Without `fused`, DDP's hook adds to `main_grad`.
        weight = join(parts, False, fused=self.fuse_wgrad_accumulation)
        if not torch.compiler.is_compiling() and weight.data_ptr() != parts[0].data_ptr():
            warnings.warn(_COPIED, stacklevel=1)
        return Joined(
            weight,
            join(self._parts("bias")[order], False) if self.use_bias else None,
            kept_cast(self, f"weight{range(self.num_gemms)[order][0]}", weight, recipe, is_first_microbatch),
            partial(joined_main_grad, parts, False) if self.fuse_wgrad_accumulation else None,
        )

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None) -> dict[str, Any]:
        """An entry for each tensor of each expert, with the key and the place that `TEGroupedMLP` expects."""
        groups, entries, metadata = self._groups, {}, ensure_metadata_has_dp_cp_group(metadata)
        for local in range(self.num_gemms):
            expert, experts = groups.ep.rank() * self.num_gemms + local, groups.ep.size() * self.num_gemms
            if metadata.get("singleton_local_shards"):
                key_prefix, offsets = f"{expert}.{prefix}", sharded_offsets
            else:
                key_prefix, offsets = prefix, (*sharded_offsets, (len(sharded_offsets), expert, experts))
            state = {kind: getattr(self, f"{kind}{local}") for kind in self._kinds()}
            state["_extra_state"] = self.get_extra_state()
            shards = make_sharded_tensors_for_checkpoint(
                state, "", self._split_axes, offsets, tp_group=groups.expt_tp, dp_cp_group=metadata["dp_cp_group"]
            )
            replace_prefix_for_sharding(shards, "", key_prefix)
            for kind, shard in shards.items():
                shard.replica_id = (*shard.replica_id[:2], groups.expt_dp.rank())
                entries[prefix + (kind if (kind, local) == ("_extra_state", 0) else f"{kind}{local}")] = shard
        return entries

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for local in range(1, self.num_gemms):
            state_dict.pop(f"{prefix}_extra_state{local}", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _leave_empty(weight: Tensor) -> None:
    """`Projection.initialize` comes later, if at all."""
