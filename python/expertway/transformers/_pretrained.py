"""Loads a whole transformers model, quantised or on a group: finds its files, and checks what comes of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import safe_open

from .. import _download, _native
from .._runtime._tensors import FLOATS
from ..functional import require_group
from ..nn import _held, _loading
from . import _spread
from ._models import NAME
from ._quantizer import Job, misshapen
from ._share import Share

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_FP8_INPUTS = "fp8_inputs"
# These would choose other files than the ones that were checked, or treat the experts as plain tensors.
_REFUSED_OPTIONS = (
    *("config", "gguf_file", "state_dict", "subfolder", "variant", "quantization_config", "experts_implementation"),
    *("distributed_config", "tp_plan", "ignore_mismatched_sizes", "output_loading_info", "torch_dtype"),
    "trust_remote_code",
)


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    zeros: str | None = None,
    block: str | tuple[int, int] | None = None,
    input_format: str | None = "auto",
    dtype: torch.dtype | str | None = None,
    model_class: Any = transformers.AutoModelForCausalLM,
    ep: ExpertGroup | None = None,
    **options: Any,
) -> Any:
    """A model whose routed experts run on Expertway, and whose weights stay quantised if they are stored so.

    `quantize` names a format of `ew.quantize` for experts that are not low-bit, and `group_size`, `zeros` and `block`
    are as there. `input_format` is as for `ew.MoE.from_pretrained`, and becomes an attribute of each experts module.
    `options`, such as `revision` or `device_map`, are those of `model_class.from_pretrained`.

    With `ep`, all of its ranks load the model. Each reads only its own routed experts, which become `DTensor`s.
    """
    request = _loading.Request(quantize, group_size, zeros, block)
    _loading.check_options(folder_or_hub_id, request, input_format)
    if refused := [name for name in options if name in _REFUSED_OPTIONS]:
        raise TypeError(f"`{refused[0]}` is not an option of this loader; leave it out")
    if not isinstance(model_class, type) or not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"`model_class` is {model_class!r}, but must be a class such as transformers.AutoModel")
    chosen = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen is not None and chosen not in FLOATS:
        raise TypeError(f"`dtype` is {dtype!r}, but must be torch.bfloat16, torch.float16 or torch.float32")
    places = options.get("device_map")
    if quantize and "meta" in map(str, places.values() if isinstance(places, dict) else [places]):
        raise ValueError(
            f"`device_map` is {places!r}, but `quantize` needs the weights' values, which 'meta' does not hold; "
            "name a device such as 'cpu' or 'cuda'"
        )
    if ep is not None:
        require_group(ep)
        _require_on(ep.device, places)

    folder = _folder(folder_or_hub_id, {name: options.pop(name) for name in _HUB_OPTIONS if name in options}, ep)
    stored = _native.StoredModel(str(folder))
    try:
        settings = transformers.PreTrainedConfig.get_config_dict(folder)[0]
        config, options = _config(folder, settings, model_class, options)
        if "generation_config" not in options and (folder / "generation_config.json").is_file():
            options["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)
        options["dtype"] = chosen or config.dtype or torch.bfloat16
        model_class, options["config"] = _concrete(model_class, config)
        with ExitStack() as files:
            share = Share(ep, folder, stored.other_tensors) if ep else None
            job = Job(stored, _opener(folder, files), request, input_format, _saved_with_fp8_inputs(settings), share)
            model = _load(model_class, job, options)
    except _native.Error as error:
        # Only this rank may have read what is wrong, and the others would wait for it.
        if ep:
            ep._refuse(error)
        raise _native.Error(f"cannot load {folder_or_hub_id}: {error}") from None
    if ep:
        _spread.join(model, ep)
    model.name_or_path = model.config.name_or_path = str(folder_or_hub_id)
    return model


def _require_on(device: torch.device, device_map: Any) -> None:
    places = device_map.values() if isinstance(device_map, dict) else [] if device_map is None else [device_map]
    if any(place not in (device, str(device), device.type, device.index) for place in places):
        raise ValueError(
            f"`device_map` is {device_map!r}, but with `ep` the whole model is on the group's device; pass "
            f"'{device}', or leave it out"
        )


def _folder(folder_or_hub_id: str | os.PathLike[str], hub_options: dict[str, Any], ep: ExpertGroup | None) -> Path:
    name = os.path.expanduser(folder_or_hub_id)
    if os.path.exists(name) or name.count("/") != 1 or not name[0].isalnum():
        return Path(name)
    # Some repositories hold a second copy of the weights, for another library.
    wanted, copies = ["*.json", "*.safetensors"], ["*/*", "consolidated*"]
    try:
        folder = Path(_download.snapshot(name, allow_patterns=wanted, ignore_patterns=copies, **hub_options))
    except _native.Error as error:
        raise _native.Error(f"cannot load {name}: there is no such folder, and the download failed: {error}") from error
    # The folder is named after its commit, and a branch may move while the ranks look it up.
    commit = ep._agree(f"{name}@{hub_options.get('revision') or 'main'}", folder.name) if ep else folder.name
    return folder if commit == folder.name else _folder(name, hub_options | {"revision": commit}, None)


def _saved_with_fp8_inputs(settings: dict[str, Any]) -> list[str]:
    """In a model that this loader has saved, the experts whose `input_format` is "fp8"."""
    own = settings.get("quantization_config") or {}
    paths = own.get(_FP8_INPUTS, []) if own.get("quant_method") == NAME else []
    if not isinstance(paths, list):
        raise _native.Error(f"`{_FP8_INPUTS}` in config.json is {paths!r}, but must be a list of modules' names")
    return paths


def _config(
    folder: Path, settings: dict[str, Any], model_class: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model's config, and the options that are not settings of it."""
    model_type, reader = settings.get("model_type"), getattr(model_class, "config_class", None)
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        reader = reader or transformers.AutoConfig
        config, options = reader.from_pretrained(folder, return_unused_kwargs=True, trust_remote_code=False, **options)
    else:
        # transformers converts tensors by the model type, which must therefore be that of the class.
        settings = {key: value for key, value in settings.items() if key not in ("model_type", "auto_map")}
        reader = reader or _config_class(settings.get("architectures"), model_type)
        config, options = reader.from_dict(settings, return_unused_kwargs=True, **options)
    for owner in (config, config.get_text_config()):
        vars(owner).pop("quantization_config", None)
    return config, options


def _config_class(architectures: object, model_type: object) -> Any:
    for name in architectures if isinstance(architectures, list) else ():
        if found := getattr(getattr(transformers, str(name), None), "config_class", None):
            return found
    raise _native.Error(
        f"transformers has neither its `model_type`, {model_type!r}, nor its `architectures`, {architectures!r}, and "
        "this loader runs no code from a checkpoint; pass a class that computes the same as `model_class`"
    )


def _concrete(model_class: Any, config: Any) -> tuple[Any, Any]:
    """The class that an automatic one stands for, and its config. Only such a class loads from tensors."""
    if classes := getattr(model_class, "_model_mapping", None):
        if type(config) not in classes:
            raise _native.Error(f"{model_class.__name__} has no {config.model_type} model; pass another `model_class`")
        model_class = classes[type(config)]
    text = config.get_text_config()
    return model_class, text if model_class.config_class is type(text) else config


def _opener(folder: Path, files: ExitStack) -> Callable[[str, str], Any]:
    """Gives the tensor with some name in some file, not yet read."""
    opened: dict[str, Any] = {}

    def tensor(name: str, file: str) -> Any:
        if file not in opened:
            # With a mapping, every 16-bit expert that had been read would stay resident.
            opened[file] = files.enter_context(safe_open(folder / file, framework="pt", backend="pread"))
        return opened[file].get_slice(name)

    return tensor


def _load(model_class: Any, job: Job, options: dict[str, Any]) -> Any:
    model, report = model_class.from_pretrained(
        None,
        state_dict=job.tensors,
        quantization_config=job,
        experts_implementation="expertway",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    # transformers would go on with random values.
    for name, found, shape in sorted(report["mismatched_keys"]):
        raise misshapen(name, found, shape)
    if missing := sorted(report["missing_keys"]):
        more = f" or for {len(missing) - 1} other tensors" if len(missing) > 1 else ""
        raise _native.Error(f"its files have nothing for `{missing[0]}`{more} of {type(model).__name__}")
    model.hf_quantizer.remove_quantization_config(model)
    if any(isinstance(module, _held.HeldWeight) for module in model.modules()):
        model.config.quantization_config = {"quant_method": NAME} | ({_FP8_INPUTS: job.casting} if job.casting else {})
        # This is saved too, so that transformers alone refuses the files, and does not make up the experts.
        model.config.experts_implementation = "expertway"
        # Such weights cannot be split into the checkpoint's tensors again, so all are saved under the model's names.
        model._weight_conversions = []
    return model
