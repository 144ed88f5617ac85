"""V1's tuning settings and size hint."""

from ._checks import integer, up

# A buffer of the hinted size combines this many tokens of each rank in one round.
_ROUND_TOKENS = 1024
# The bytes of the routing weights that follow each partial sum.
CARRIED_BYTES = 128


class Config:
    """`num_sms` is the most SMs that a call uses, or 0 for all. The chunk sizes are checked, and have no effect."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        self._sms = integer("num_sms", num_sms, 0)
        nvl_send = integer("num_max_nvl_chunked_send_tokens", num_max_nvl_chunked_send_tokens)
        integer("num_max_nvl_chunked_recv_tokens", num_max_nvl_chunked_recv_tokens, nvl_send + 1)
        rdma_send = integer("num_max_rdma_chunked_send_tokens", num_max_rdma_chunked_send_tokens)
        integer("num_max_rdma_chunked_recv_tokens", num_max_rdma_chunked_recv_tokens, 2 * rdma_send)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """A size that keeps the links busy. Any other works too."""
        sum_bytes = up(integer("hidden_bytes", hidden_bytes), 16) + CARRIED_BYTES
        return 2 * _ROUND_TOKENS * min(integer("num_ranks", num_ranks), 8) * sum_bytes

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Normal mode needs no such memory."""
        return 0
