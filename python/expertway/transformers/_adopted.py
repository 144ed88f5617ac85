"""Lets the experts of Llama 4 and Step3p7 follow `experts_implementation="expertway"`, which transformers ignores.

Their own code runs under every other setting.
"""

import functools
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe
from transformers.models.step3p7.modeling_step3p7 import Step3p7Experts

from ..nn._steps import weighted_inputs
from ._probe import NAME, has_experts, runs

# For each class that transformers has not hooked itself, whether its weights have their inputs first.
_TRANSPOSED: dict[Any, bool] = {
    cls: transposed
    for cls, transposed in ((Llama4TextExperts, True), (Step3p7Experts, False))
    if not hasattr(cls.forward, "__wrapped__")
}


def is_adopted(module: Any) -> bool:
    return isinstance(module, tuple(_TRANSPOSED))


def adopt(module: Any, config: Any = None) -> None:
    """Gives such experts in a model the attributes that transformers gives those which follow the setting."""
    config = module.config if isinstance(module, PreTrainedModel) else config
    if is_adopted(module) and not has_experts(module):
        module.is_transposed = next(value for cls, value in _TRANSPOSED.items() if isinstance(module, cls))
        module.config, module.has_gate, module.has_bias, module.is_concatenated = config, True, False, True
    for child in module.children():
        adopt(child, config)


def hook_classes() -> None:
    for cls in _TRANSPOSED:
        cls.forward = _dispatching(cls.forward)
    if Llama4TextExperts in _TRANSPOSED:
        Llama4TextExperts._apply_gate = _llama4_gate
        Llama4TextMoe.forward = _llama4_block(Llama4TextMoe.forward)


def _dispatching(own: Any) -> Any:
    @functools.wraps(own)
    def forward(self: Any, *args: Any, **options: Any) -> Any:
        # Llama 4's own call has one argument: a copy of every token for every expert.
        chosen = runs(self) and len(args) + len(options) > 1
        return (ALL_EXPERTS_FUNCTIONS.get_interface(NAME, own) if chosen else own)(self, *args, **options)

    return forward


def _llama4_gate(self: Any, gate_up: Tensor) -> Any:
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def _llama4_block(own: Any) -> Any:
    @functools.wraps(own)
    def forward(self: Any, hidden_states: Tensor) -> Any:
        # PEFT puts its layers around the experts.
        experts = self.experts.get_base_layer() if hasattr(self.experts, "get_base_layer") else self.experts
        if not (isinstance(experts, Llama4TextExperts) and runs(experts)):
            return own(self, hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        # The experts that were not chosen have a score of 0.
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.router.top_k, dim=1)
        shared = self.shared_expert(x)
        return shared + weighted_inputs(self.experts, x, ids, weights).to(shared.dtype), logits

    return forward
