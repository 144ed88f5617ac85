"""Says which layers are Expertway's, and why any other is not."""

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

from .._engines._report import Report

# vLLM shows only the loggers below its own.
_logger = init_logger("vllm.expertway")
_report = Report("vLLM", _logger)
note = _report.note


def report() -> None:
    """Writes a line for each kind of layer that was noted since the last call. Each pipeline stage has its own."""
    if _report:
        _report.flush(aloud=get_tensor_model_parallel_rank() == 0)


def report_class(name: str) -> None:
    _logger.warning_once("Expertway leaves each %s to vLLM: the model has a class of its own for its experts.", name)
