"""Says which layers are Expertway's, and why any other is not."""

import itertools
import re

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

# vLLM shows only the loggers below its own.
_logger = init_logger("vllm.expertway")
# The names of layers, by whether they are ours, and by their format or else the reason.
_unreported: dict[tuple[bool, str], list[str]] = {}


def note(layer_name: str, is_ours: bool, detail: str) -> None:
    _unreported.setdefault((is_ours, detail), []).append(layer_name)


def report() -> None:
    """Writes a line for each kind of layer that was noted since the last call. Each pipeline stage has its own."""
    if _unreported and get_tensor_model_parallel_rank() == 0:
        for (is_ours, detail), names in _unreported.items():
            if is_ours:
                _logger.info("Expertway runs %s (%s).", _abridged(names), detail)
            else:
                _logger.warning("Expertway leaves %s to vLLM: %s.", _abridged(names), detail)
    _unreported.clear()


def report_class(name: str) -> None:
    _logger.warning_once("Expertway leaves each %s to vLLM: the model has a class of its own for its experts.", name)


def _abridged(names: list[str]) -> str:
    """Such as `model.layers.{0-2,5}.mlp.experts`."""
    numbers: dict[str, list[int]] = {}
    for name in names:
        number = re.search(r"(?<=\.)\d+(?=\.)", name)
        pattern = name if number is None else f"{name[: number.start()]}{{}}{name[number.end() :]}"
        numbers.setdefault(pattern, []).extend([int(number[0])] if number else [])
    return ", ".join(pattern.replace("{}", _runs(own)) for pattern, own in numbers.items())


def _runs(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    text = ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return text if len(numbers) == 1 else f"{{{text}}}"
