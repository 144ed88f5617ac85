"""The ranks' nodes, in DeepEP's terms."""

import math
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ._checks import require
from ._link import Link
from ._ranks import Ranks
from ._runtime import USUAL_SECONDS

_known: WeakKeyDictionary[dist.ProcessGroup, tuple[int, int]] = WeakKeyDictionary()


def note_domains(group: dist.ProcessGroup, nodes: list[list[int]]) -> tuple[int, int]:
    """DeepEP's domains are equal runs of consecutive ranks, so these are the longest that each lie in one node."""
    node_of = {rank: number for number, node in enumerate(nodes) for rank in node}
    size = math.gcd(len(node_of), *(rank for rank in range(1, len(node_of)) if node_of[rank] != node_of[rank - 1]))
    _known[group] = len(node_of) // size, size
    return _known[group]


def get_physical_domain_size(group: dist.ProcessGroup) -> tuple[int, int]:
    """The number of nodes, and of ranks in each. Collective, unless the group has had a buffer or a call."""
    require(isinstance(group, dist.ProcessGroup), f"`group` is {group!r}, but must be a process group")
    if group in _known:
        return _known[group]
    ranks = Ranks(group)
    link = Link(ranks, ranks.home, 0, USUAL_SECONDS, within_node=True)
    link.close()
    return note_domains(group, link.nodes)


def get_logical_domain_size(group: dist.ProcessGroup, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """The numbers of scale-out and of scale-up ranks."""
    physical = get_physical_domain_size(group)
    return physical if allow_hybrid_mode else (1, math.prod(physical))
