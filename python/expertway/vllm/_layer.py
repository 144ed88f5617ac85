"""The class that vLLM builds in place of its `RoutedExperts`, and its registration."""

import os
from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts

from .._engines._refusal import Refusal
from .._native import Error, __version__
from . import _log, _method, _unloaded
from ._formats import GPT_OSS

_RELOAD_MODE = "VLLM_RELOAD_MODE"


class ExpertwayRoutedExperts(RoutedExperts):
    def __init__(self, layer_name: str, params_dtype: Any, moe_config: Any, *args: Any, **options: Any) -> None:
        settings = dict(vars(moe_config))
        self._is_ours = True
        try:
            super().__init__(layer_name, params_dtype, moe_config, *args, **options)
            _log.note(layer_name, True, self.quant_method.description)
            if moe_config.is_lora_enabled:
                # Only workers need vLLM's LoRA package, and other processes must not risk initialising CUDA.
                from . import _lora

                _lora.install()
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

    def weight_loader(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        # An update first runs each loader on the meta device, to count its values.
        if self._is_ours and shard_id in ("w1", "w3") and not param.is_meta:
            _unloaded.before_gate_or_up(param, loaded_weight, weight_name, expert_id)
        return super().weight_loader(param, loaded_weight, weight_name, shard_id, expert_id, return_success)

    vars(weight_loader).update(vars(RoutedExperts.weight_loader))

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


def _replace_gpt_oss(cls: Any) -> None:
    """From vLLM 0.36, gpt-oss has a subclass for its loader. Importing a model early could initialise CUDA."""
    if (cls.__module__, cls.__name__) == ("vllm.model_executor.models.gpt_oss", GPT_OSS):
        cls.register_oot(type(f"Expertway{GPT_OSS}", (ExpertwayRoutedExperts, cls), {"__module__": __name__}))


def _reload_layerwise() -> None:
    """From vLLM 0.36, an update may instead write checkpoints' tensors into the memory of repacked weights."""
    if _RELOAD_MODE not in envs.environment_variables:
        return
    if (mode := getattr(envs, _RELOAD_MODE)) not in ("auto", "layerwise"):
        raise Error(f"`{_RELOAD_MODE}` is {mode!r}, but with EXPERTWAY_VLLM=1 must be 'layerwise', 'auto' or unset")
    os.environ[_RELOAD_MODE] = "layerwise"


def install(switch: str) -> None:
    _reload_layerwise()
    if switch in envs.environment_variables:
        return
    RoutedExperts.register_oot(ExpertwayRoutedExperts)
    RoutedExperts.__init_subclass__ = classmethod(_replace_gpt_oss)
    for subclass in RoutedExperts.__subclasses__():
        _replace_gpt_oss(subclass)
    nn.modules.module.register_module_module_registration_hook(_note_other_class)
    # vLLM's compile cache is keyed by these variables. A graph that was traced for its own method may pad the rows.
    envs.environment_variables[switch] = lambda: __version__
