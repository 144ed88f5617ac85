"""Where DeepEP 1.2 had its `Buffer`."""

from .buffers.legacy import Buffer

__all__ = ["Buffer"]
