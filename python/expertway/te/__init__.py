"""TransformerEngine's Mixture-of-Experts calls, with its arguments and state-dict keys, on Expertway's kernels."""

from ._linear import GroupedLinear
from ._permute import moe_permute, moe_permute_and_pad_with_probs, moe_permute_with_probs, moe_unpermute

__all__ = ["GroupedLinear", "moe_permute", "moe_permute_and_pad_with_probs", "moe_permute_with_probs", "moe_unpermute"]
