from collections.abc import Callable
from typing import Any, TypeAlias

# Argument name, address, position in DTYPES, shape, strides.
View: TypeAlias = tuple[str, int, int, tuple[int, ...], tuple[int, ...]]
# GPU ordinal or -1 for the CPU, stream, most threads or SMs to use or 0 for all.
Place: TypeAlias = tuple[int, int, int]
# Kind, limit, alpha.
ActivationSpec: TypeAlias = tuple[str, float | None, float | None]
# Gives that many bytes.
Allocator: TypeAlias = Callable[[int], View]

__version__: str
DTYPES: list[str]

class Error(RuntimeError): ...

class Call:
    scratch_bytes: int
    def run(self, out: View, scratch: View) -> None: ...
    def run_across(self, group: Group, out: View, allocator: Allocator) -> None: ...
    def warm_up(self) -> None: ...

class Route: ...

class SentDispatch:
    def receive(
        self, place: Place, outputs: Callable[[int, int, int], list[View | None]], allocator: Allocator
    ) -> Route: ...

class SentCombine:
    def receive(self, place: Place, out: View) -> None: ...

class Group:
    local_experts: tuple[int, int]
    window_bytes: int
    timeout: float
    def __init__(
        self,
        place: Place,
        settings: tuple[int, int, int, int, str, float, bool] | str,
        rank: int,
        all_gather: Callable[[bytes], bytes],
    ) -> None: ...
    def set_timeout(self, timeout: float) -> None: ...
    def check(self) -> None: ...
    def refuse(self, reason: str) -> None: ...
    def close(self) -> None: ...
    def statistics(self, place: Place) -> tuple[list[int], list[float], list[int]]: ...
    def send_dispatch(
        self,
        place: Place,
        inputs: tuple[View, View | Route, View | None, View | None],
        options: tuple[bool, int | None],
        allocator: Allocator,
    ) -> SentDispatch: ...
    def send_combine(
        self, place: Place, rows: View, route: Route, terms: str, operands: list[View | None]
    ) -> SentCombine: ...

class StoredLayer:
    dtype: str
    shapes: list[tuple[str, list[int]]]
    activation: ActivationSpec
    float32_logits: bool
    routing: dict[str, Any]
    def __init__(self, folder_or_hub_id: str, layer: int) -> None: ...
    def read(self, name: str, first: int, out: View) -> None: ...

def main(args: list[str], deep_ep: tuple[bool, bool, str | None] | None = None) -> int: ...
def add_search_roots(folders: list[str]) -> None: ...
def check_activation(activation: ActivationSpec) -> None: ...
def cpu_isa() -> str: ...
def experts(
    place: Place,
    tokens: tuple[View, View, View],
    weights: tuple[View, View],
    biases: tuple[View | None, View | None],
    activation: ActivationSpec,
    interleaved: bool,
) -> Call: ...
def linear(place: Place, x: View, w: View, counts: View | None, bias: View | None) -> Call: ...
def route(
    place: Place,
    inputs: tuple[View, View | None],
    choice: tuple[int, int, int],
    scoring: tuple[str, bool, float],
    outputs: tuple[View, View],
) -> None: ...
