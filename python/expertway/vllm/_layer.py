"""The class that vLLM builds in place of its `RoutedExperts`, and its registration."""

import functools
from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts

from .._native import Error, __version__
from . import _log, _method
from ._refusals import Refusal


class ExpertwayRoutedExperts(RoutedExperts):
    def __init__(self, layer_name: str, params_dtype: Any, moe_config: Any, *args: Any, **options: Any) -> None:
        settings = dict(vars(moe_config))
        self._is_ours = True
        try:
            super().__init__(layer_name, params_dtype, moe_config, *args, **options)
            _log.note(layer_name, True, self.quant_method.description)
            return
        except Refusal as refusal:
            _log.note(layer_name, False, str(refusal))
        # A refusal can come once the parameters exist. vLLM's method may pad them, so it starts from nothing.
        self.__dict__.clear()
        vars(moe_config).update(settings)
        self._is_ours = False
        super().__init__(layer_name, params_dtype, moe_config, *args, **options)

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        stock = super()._get_quant_method(prefix, quant_config, moe_config)
        return _method.named(type(stock).__name__)(self, stock) if self._is_ours else stock

    def load_repacked(
        self, param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: Any, expert_id: Any, **options: Any
    ) -> bool:
        """The loader of a parameter that is no longer in the checkpoint's layout."""
        if expert_id is not None and self._map_global_expert_id_to_local_expert_id(expert_id) < 0:
            return False
        raise Error(
            f"`{weight_name}` has been repacked, and cannot be loaded in place; update it through vLLM's "
            "`reload_weights`, or between `initialize_layerwise_reload` and `finalize_layerwise_reload`"
        )

    def get_expert_weights(self) -> list[Tensor]:
        return [rows for rows in super().get_expert_weights() if rows.numel() or not self._is_ours]

    def train(self, mode: bool = True) -> Any:
        # Every loader ends with `eval`, the first sign that the model has no more layers to come.
        _log.report()
        return super().train(mode)


def _note_other_class(parent: nn.Module, name: str, module: Any) -> None:
    """vLLM replaces a class by its name, so a model's own subclass escapes."""
    if isinstance(module, RoutedExperts) and not isinstance(module, ExpertwayRoutedExperts):
        _log.report_class(type(module).__name__)


@functools.cache
def install(switch: str) -> None:
    RoutedExperts.register_oot(ExpertwayRoutedExperts)
    nn.modules.module.register_module_module_registration_hook(_note_other_class)
    # vLLM's compile cache is keyed by these variables. A graph that was traced for its own method may pad the rows.
    envs.environment_variables[switch] = lambda: __version__
