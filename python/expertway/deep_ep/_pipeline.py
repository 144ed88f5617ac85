"""Pipeline send and receive, between neighbours in the ring of ranks."""

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from . import _checks
from ._checks import CPU, MIB, ArgumentError, require, up
from ._runtime import Owner
from ._stream_scope import AT_ONCE, StreamScope

_PIPELINE = "pipeline"
_MAX_BYTES, _MAX_MESSAGES = 2**35, 2**16


def _limits(num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> tuple[int, int]:
    return (
        _checks.integer("num_max_tensor_bytes", num_max_tensor_bytes, most=_MAX_BYTES),
        _checks.integer("num_max_inflight_tensors", num_max_inflight_tensors, most=_MAX_MESSAGES),
    )


class Pipeline(Owner):
    num_ranks: int
    _pipe: _native.Pipe | None = None
    # The messages that this rank has sent, less those that it has received.
    _surplus = 0

    @staticmethod
    def get_pp_buffer_size_hint(num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> int:
        size, depth = _limits(num_max_tensor_bytes, num_max_inflight_tensors)
        return up(4 * up(size, 32) * depth, 2 * MIB)

    def pp_set_config(self, num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> None:
        """Every rank sets the same limits at once, before any message, and with none unreceived."""
        runtime = self._live()
        runtime.require_one_node("pp_set_config")
        runtime.synchronize()

        def check() -> tuple[dict[str, object], int]:
            size, depth = _limits(num_max_tensor_bytes, num_max_inflight_tensors)
            return {"`num_max_tensor_bytes`": size, "`num_max_inflight_tensors`": depth}, self._surplus

        unreceived = sum(runtime.ranks.agree(check))
        require(unreceived <= 0, f"`pp_set_config` would lose {unreceived} messages; receive them first")
        pipe, self._pipe, self._surplus = _native.Pipe(num_max_tensor_bytes, num_max_inflight_tensors), None, 0
        # Only two ranks take part in a message, so the first on a device could not make all of them join.
        for device in dict.fromkeys((CPU, runtime.ranks.home)):
            runtime.join(_PIPELINE, device, pipe.bytes)
        self._pipe = pipe

    @torch.compiler.disable
    def pp_send(self, t: Tensor, dst_rank_idx: int, num_sms: int = 0) -> None:
        """Sends the bytes of `t` on the current stream, which waits only while the queue to that rank is full."""
        self._transfer(t, _checks.integer("dst_rank_idx", dst_rank_idx, 0, self.num_ranks - 1), num_sms, sends=True)

    @torch.compiler.disable
    def pp_recv(self, t: Tensor, src_rank_idx: int, num_sms: int = 0) -> None:
        """Fills `t` with the next message from that rank, on the current stream."""
        self._transfer(t, _checks.integer("src_rank_idx", src_rank_idx, 0, self.num_ranks - 1), num_sms, sends=False)

    def _transfer(self, t: Tensor, peer: int, num_sms: int, *, sends: bool) -> None:
        runtime, pipe = self._live(), self._pipe
        if pipe is None:
            raise ArgumentError("the pipeline has no limits yet; call `pp_set_config` first")
        device = runtime.device_of(t)
        _checks.tensor("t", t, device, (), None)
        require(sends or t.is_contiguous(), f"`t` has strides {list(t.stride())}, but must be contiguous")
        with StreamScope(t.get_device(), None, AT_ONCE, _checks.integer("num_sms", num_sms, 0)) as scope:
            data, link = t.contiguous(), runtime.links[_PIPELINE, device]
            view = "t", _tensors.address_of("t", data), _tensors.BYTE_CODE, (data.nbytes,), (1,), data.get_device()
            try:
                (pipe.send if sends else pipe.receive)(link.native, scope.context, view, peer)
            except _native.Error as error:
                runtime.end(error)
                raise
        self._surplus += 1 if sends else -1
        if not sends:
            torch.autograd.graph.increment_version(t)
