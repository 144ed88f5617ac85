"""Says which layers are Expertway's, and why any other is not."""

import itertools
import logging
import re


class Report:
    def __init__(self, engine: str, logger: logging.Logger) -> None:
        self._engine, self._logger = engine, logger
        # The names of layers, by whether they are ours, and by their format or else the reason.
        self._unreported: dict[tuple[bool, str], list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._unreported)

    def note(self, layer_name: str, is_ours: bool, detail: str) -> None:
        self._unreported.setdefault((is_ours, detail), []).append(layer_name)

    def flush(self, aloud: bool) -> None:
        """Forgets the layers that were noted. With `aloud`, it first writes a line for each kind."""
        for (is_ours, detail), names in self._unreported.items() if aloud else ():
            if is_ours:
                self._logger.info("Expertway runs %s (%s).", _abridged(names), detail)
            else:
                self._logger.warning("Expertway leaves %s to %s: %s.", _abridged(names), self._engine, detail)
        self._unreported.clear()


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
