"""DDP and FSDP around experts that are spread over a group.

Neither may copy or shard such experts. Both take the mean of the ranks' gradients, whereas an expert's gradient is the
sum over the ranks that send it tokens. So the experts are left out of the wrapper, and their mean is taken here.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from .._ops._shards import restore_hooks
from . import _network
from ._expert_tensor import ExpertTensor


def fully_shard(
    module: Any, *, mesh: Any = None, ignored_params: set[nn.Parameter] | None = None, **options: Any
) -> Any:
    """PyTorch's `fully_shard`, for a module with spread experts. They stay where they are, and get FSDP's mean."""
    ignored = set(ignored_params or ())
    roots = module if isinstance(module, list) else [module]
    if not all(isinstance(root, nn.Module) for root in roots):
        raise TypeError(f"`module` is of type {type(module).__name__}, but must be a torch.nn.Module or a list of them")
    spread = [each for root in roots for each in _spread(root) if each.is_parameter]
    taken = [each for each in spread if each.tensor not in ignored]
    means = _means(taken, [dist.group.WORLD] if mesh is None else mesh.get_all_groups())
    result = fsdp.fully_shard(module, mesh=mesh, ignored_params=ignored | {each.tensor for each in spread}, **options)
    for mean in means:
        mean.install(mean.parameter.root)
        mean.fsdp = getattr(roots[0]._get_fsdp_state(), "_fsdp_param_group", None)
    return result


@functools.cache
def watch_wrappers() -> None:
    """From now on, a new `DistributedDataParallel` leaves spread experts out."""
    nn.modules.module.register_module_module_registration_hook(_before_ddp_starts)


def _before_ddp_starts(wrapper: nn.Module, name: str, module: nn.Module) -> None:
    """DDP takes its module after it has read what to ignore, and before it sends any weight."""
    if not (isinstance(wrapper, DistributedDataParallel) and name == "module"):
        return
    ignored, spread = wrapper.parameters_to_ignore, _spread(module)
    _refuse_unwrapped(module, dist.get_process_group_ranks(wrapper.process_group))
    # What the caller has left out keeps its sum, which the caller divides. DDP also leaves out what is frozen.
    taken = [each for each in spread if not ignored & each.names and each.tensor.requires_grad]
    for mean in _means(taken, [wrapper.process_group]):
        mean.install(wrapper)
    for each in spread:
        ignored |= each.names
        each.tensor._ddp_ignored = True


def _refuse_unwrapped(module: nn.Module, ranks: Sequence[int]) -> None:
    """`replicate`, and DDP on a slice of a mesh, put its local tensor in the place of each `DTensor`."""
    for spec in (each._st_info for each in module.parameters() if hasattr(each, "_st_info")):
        if spec.placements == (Shard(0),) and len(set(spec.mesh.mesh.tolist()) & set(ranks)) > 1:
            raise ValueError(
                "the module has experts that are spread over the ranks of this wrapper, which would give rank 0's to "
                "all; wrap a new model with DistributedDataParallel(model, process_group=...)"
            )


def refuse_mixed(weight: Tensor, mesh: dist.DeviceMesh, *, is_new: bool) -> None:
    """Refuses a plain parameter of one rank's experts, if a wrapper has taken it for the same as other ranks'.

    FSDP hands over a tensor of its own, so only a weight that `is_new` to its group can be one.
    """
    ddp, parameter = DistributedDataParallel._active_ddp_module, weight if weight._base is None else weight._base
    if not (ddp or is_new) or not isinstance(parameter, nn.Parameter):
        return
    wrappers = []
    if ddp and any(parameter is each for each in ddp._module_parameters):
        wrappers.append(("DDP", dist.get_process_group_ranks(ddp.process_group)))
    for module in list(_module_state_mapping) if is_new else ():
        group = getattr(fsdp.fully_shard.state(module), "_fsdp_param_group", None)  # type: ignore[attr-defined]
        if group and any(getattr(each, "_unsharded_param", None) is parameter for each in group.fsdp_params):
            wrappers.append(("FSDP", group.mesh_info.mesh.mesh.flatten().tolist()))
    for name, ranks in wrappers:
        if len(set(ranks) & set(mesh.mesh.tolist())) > 1:
            raise ValueError(
                f"`gate_up` holds this rank's experts, but is a plain parameter that {name} has treated as the same on "
                "all ranks; make each expert parameter from `ep.shard(tensor)` before wrapping the model"
            )


class _Spread:
    """A module's parameter or buffer that holds spread experts."""

    def __init__(self, root: nn.Module, owner: nn.Module, path: str, name: str) -> None:
        self.root, self.owner, self.name, self.is_parameter = root, owner, name, name in owner._parameters
        self.path = f"{path}.{name}".lstrip(".")
        # DDP spells those of its own module in both ways.
        self.names = {self.path, f"{path}.{name}"}

    @property
    def tensor(self) -> Any:
        return getattr(self.owner, self.name)


def _spread(root: nn.Module) -> list[_Spread]:
    return [
        _Spread(root, owner, path, name)
        for path, owner in root.named_modules()
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items())
        if isinstance(tensor, ExpertTensor)
    ]


class _Mean:
    """Turns one parameter's gradient into the mean over `ranks`. `copies` are those that hold the same experts."""

    def __init__(self, parameter: _Spread, ranks: int, copies: dist.ProcessGroup | None) -> None:
        self.parameter, self.ranks, self.copies = parameter, ranks, copies
        # FSDP's own parameters of the same module, whose divisor the caller can set.
        self.fsdp: Any = None

    def install(self, wrapper: nn.Module) -> None:
        """`wrapper` is the module that DDP or FSDP runs through, whose hooks are never part of a compiled graph."""
        local = self.parameter.tensor._local_tensor
        if self.copies and not local.is_meta:
            dist.broadcast(local.detach(), group=self.copies, group_src=0)
        self.attach()
        # `to_empty`, a cast, or a load with `assign` leaves the parameter without its hooks.
        wrapper.register_forward_pre_hook(self.before_forward)
        for module in {self.parameter.root, self.parameter.owner} - {wrapper}:
            module.register_forward_pre_hook(self.before_eager_forward)

    @torch.compiler.disable
    def before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self.attach()

    def before_eager_forward(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.before_forward()

    def attach(self) -> None:
        tensor = self.parameter.tensor
        if not _has_mean(tensor):
            needed = tensor.requires_grad
            tensor.requires_grad_().register_hook(self)
            tensor.requires_grad_(needed)
        restore_hooks(tensor)

    def __call__(self, grad: Any) -> Tensor | None:
        if grad is None:
            return None
        grad = grad / (getattr(self.fsdp, "gradient_divide_factor", None) or self.ranks)
        if self.copies:
            dist.all_reduce(grad._local_tensor, group=self.copies)
        return grad


def _has_mean(tensor: Any) -> bool:
    return any(isinstance(hook, _Mean) for hook in (tensor._backward_hooks or {}).values())


def _means(parameters: Iterable[_Spread], groups: Sequence[Any]) -> list[_Mean]:
    """For the parameters that have none yet. The wrapper's ranks are those that `groups` reach, one after another."""
    means, found = {}, {}
    for each in (each for each in parameters if not _has_mean(each.tensor)):
        if each.tensor._backward_hooks:
            raise ValueError(
                f"`{each.path}` has a gradient hook, but the wrapper now takes the mean of its gradient; delete a hook "
                "that divides by the number of ranks, and register any other after wrapping"
            )
        mesh = each.tensor.device_mesh
        if mesh not in found:
            found[mesh] = _layout(each, groups)
        means[id(each.tensor)] = _Mean(each, *found[mesh])
    return list(means.values())


def _layout(parameter: _Spread, groups: Sequence[Any]) -> tuple[int, dist.ProcessGroup | None]:
    """How many ranks the wrapper has, and those that hold this rank's experts, unless it is the only one."""
    mesh = parameter.tensor.device_mesh
    members = {dist.get_rank(): mesh.mesh.tolist()}
    for group in groups:
        gathered = _network.gather_over(members, mesh, group)
        members = {rank: ranks for some in gathered for rank, ranks in some.items()}
    for ranks in members.values():
        if len(ranks) != mesh.size() or not set(ranks) <= set(members):
            raise ValueError(
                f"`{parameter.path}` is spread over ranks {ranks}, but the wrapper's ranks are {sorted(members)}; they "
                "must be those of one or more whole ExpertGroups of the same size"
            )
    copies = sorted(rank for rank, ranks in members.items() if ranks.index(rank) == mesh.get_local_rank())
    return len(members), _group_of(tuple(copies), groups[0]) if len(copies) > 1 else None


@functools.cache
def _group_of(ranks: tuple[int, ...], like: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(list(ranks), backend=dist.get_backend(like), use_local_synchronization=True)
