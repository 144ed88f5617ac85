"""The ranks of a buffer, and how they pass Python objects to one another."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._native import Error
from ..distributed._network import gather_objects, membership
from ._checks import ArgumentError, require

_Value = TypeVar("_Value")


def group_size(group: dist.ProcessGroup) -> int:
    # torch.distributed knows no rank of a group that is not registered with it, as those of vLLM's elastic EP are not.
    if isinstance(group, dist.ProcessGroup):
        return group.size()
    try:
        return membership(group, "group")[1]
    except (TypeError, ValueError) as error:
        raise ArgumentError(error) from None


class Ranks:
    """Those of a process group or, without one, of an mpi4py communicator. `home` is the current GPU, or the CPU."""

    def __init__(self, group: dist.ProcessGroup | None, comm: Any = None) -> None:
        require(group is not None or comm is not None, "`group` and `comm` are both None, but one must be given")
        self._group, self._comm = group, comm
        self.count: int = comm.Get_size() if group is None else group_size(group)
        self.rank: int = comm.Get_rank() if group is None else group.rank()
        # The ranks of such a group may each have another default group, or none. PyTorch 2.7 lacks this method.
        self.store = group.get_group_store() if group is not None and hasattr(group, "get_group_store") else None
        has_gpu = torch.cuda.is_available()
        self.home = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")

    def all_gather(self, value: Any) -> list[Any]:
        if self._group is None:
            return list(self._comm.allgather(value))
        try:
            return gather_objects(value, self._group, self.home)
        except RuntimeError as error:
            raise Error(f"`group` failed while the ranks were comparing their settings: {error}") from error

    def agree(self, check: Callable[[], tuple[dict[str, object], _Value]]) -> list[_Value]:
        """Runs `check` on every rank, and fails on all if it does on one.

        It returns named settings, which must be the same everywhere, and a value. Those of all ranks are returned.
        """
        try:
            own = check()
        except Exception as error:
            self.all_gather(str(error))
            raise
        heard = self.all_gather(own)
        for peer, said in enumerate(heard):
            if isinstance(said, str):
                raise Error(f"rank {peer} has refused its arguments: {said}")
        for peer, (settings, _) in enumerate(heard):
            for name, first in heard[0][0].items():
                other = settings.get(name)
                require(first == other, f"{name} is {first} on rank 0 and {other} on rank {peer}, but must be the same")
        return [value for _, value in heard]
