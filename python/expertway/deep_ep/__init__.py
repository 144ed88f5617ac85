"""DeepEP's interface on Expertway's exchange. The package expertway-deep-ep makes `import deep_ep` give this module."""

import torch

from ._domains import get_logical_domain_size, get_physical_domain_size
from .buffers.elastic import ElasticBuffer, EPHandle
from .buffers.legacy import Buffer, Config
from .utils.event import EventHandle, EventOverlap

# The release of DeepEP whose interface this is.
__version__ = "2.1.0"
__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]

topk_idx_t = torch.int64
