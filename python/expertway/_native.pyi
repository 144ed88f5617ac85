from typing import Any, TypeAlias

# Argument name, address, position in DTYPES, shape, strides.
View: TypeAlias = tuple[str, int, int, tuple[int, ...], tuple[int, ...]]
# GPU ordinal or -1 for the CPU, stream, most threads or SMs to use or 0 for all.
Place: TypeAlias = tuple[int, int, int]
# Kind, limit, alpha.
ActivationSpec: TypeAlias = tuple[str, float | None, float | None]

__version__: str
DTYPES: list[str]

class Error(RuntimeError): ...

class Call:
    scratch_bytes: int
    def run(self, out: View, scratch: View) -> None: ...
    def warm_up(self) -> None: ...

class StoredLayer:
    dtype: str
    shapes: list[tuple[str, list[int]]]
    activation: ActivationSpec
    float32_logits: bool
    routing: dict[str, Any]
    def __init__(self, folder_or_hub_id: str, layer: int) -> None: ...
    def read(self, name: str, out: View) -> None: ...

def main(args: list[str]) -> int: ...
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
