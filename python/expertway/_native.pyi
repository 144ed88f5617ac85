from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

# Argument name, address, position in DTYPES, shape, strides.
View: TypeAlias = tuple[str, int, int, tuple[int, ...], tuple[int, ...]]
# GPU ordinal or -1 for the CPU, stream, most threads or SMs to use or 0 for all.
Place: TypeAlias = tuple[int, int, int]
# Kind, limit, alpha.
ActivationSpec: TypeAlias = tuple[str, float | None, float | None]
# Data, the scales of FP8, and the text of a `WeightFormat`.
Weight: TypeAlias = tuple[View, View | None, str]
# The name of the type, and the shape, of each tensor of a saved weight.
PartShapes: TypeAlias = Mapping[str, tuple[str, Sequence[int]]]
# The address and size of a run of host memory.
Bytes: TypeAlias = tuple[int, int]
# Rows, their scales if they are FP8, and the row to take for each if they are gathered.
Operand: TypeAlias = tuple[View, View | None, View | None]
# A format's name, and the rows of a block with a float32 scale.
FormatSpec: TypeAlias = tuple[str, int | None]
# Data, scales, and NVFP4's scale of the whole tensor.
CodedViews: TypeAlias = tuple[View, View, View | None]
# Gives that many bytes.
Allocator: TypeAlias = Callable[[int], View]
# From the rows, their type, their scales, the tokens and any counts, gives what a dispatch writes, and any extras.
Outputs: TypeAlias = Callable[[int, int, int, int, list[int]], tuple[list[View | None], object]]

# Gives that many bytes for an exchange between nodes, and is told whether they belong to a route.
NetworkMemory: TypeAlias = Callable[[int, bool], Tensor] | None

__version__: str
DTYPES: list[str]
TWO_THREADS: str

class Error(RuntimeError): ...

class Call:
    scratch_bytes: int
    def run(self, out: View, scratch: View) -> None: ...
    def run_across(
        self,
        group: Group,
        options: tuple[int, int | None],
        out: View,
        allocator: Allocator,
        network_memory: NetworkMemory,
    ) -> None: ...
    def warm_up(self) -> None: ...

class CastCall:
    scratch_bytes: int
    def run(
        self, plain: CodedViews | None, transposed: CodedViews | None, amax: View | None, scratch: View
    ) -> None: ...

class Route: ...

class SentDispatch:
    def receive(self, place: Place, outputs: Outputs, allocator: Allocator) -> Route: ...

class SentCombine:
    def receive(self, place: Place, out: View) -> None: ...

class Group:
    local_experts: tuple[int, int]
    name: int
    window_bytes: int
    timeout: float
    nodes: list[list[int]]
    network: tuple[int, bool, bool] | None
    def __init__(
        self,
        place: Place,
        settings: tuple[int, int, int, int, str, float, bool] | tuple[int, float, bool, bool] | str,
        rank: int,
        all_gather: Callable[[bytes], bytes],
        make_transport: Callable[[int, int], object],
    ) -> None: ...
    def notify_failure(self, reason: str) -> None: ...
    def set_timeout(self, timeout: float) -> None: ...
    def check(self) -> None: ...
    def refuse(self, reason: str) -> None: ...
    def close(self) -> None: ...
    def statistics(self, place: Place) -> tuple[list[int], list[float], list[int], list[list[int]], int, int]: ...
    def send_dispatch(
        self,
        place: Place,
        inputs: tuple[View, View | Route, View | None, View | None],
        options: tuple[bool, int | None, object],
        allocator: Allocator,
        network_memory: NetworkMemory,
    ) -> SentDispatch: ...
    def send_combine(
        self,
        place: Place,
        inputs: tuple[View, Route, str],
        operands: list[View | None],
        extras: object,
        network_memory: NetworkMemory,
    ) -> SentCombine: ...

class Barrier:
    def __init__(self, group: Group, place: Place, refusal: str | None, options: object) -> None: ...
    def receive(self, place: Place) -> None: ...

class Pipe:
    bytes: int
    def __init__(self, most_bytes: int, depth: int) -> None: ...
    def send(self, group: Group, place: Place, data: View, peer: int) -> None: ...
    def receive(self, group: Group, place: Place, data: View, peer: int) -> None: ...

class Table:
    own_shard: int
    def __init__(self, group: Group, place: Place, entries: int, row_bytes: int) -> None: ...
    def fetch(self, place: Place, views: tuple[View, View], scales: tuple[View, View] | None) -> None: ...
    def close(self) -> None: ...

class WeightFormat:
    FP8_BLOCK: int
    FP8_STEP: int
    PARTS: list[str]
    HEADER_FIELDS: list[str]
    name: str
    # Only FP8 has this.
    block_rows: int | None
    # These two are None unless the format has a choice of them.
    group_size: Any
    zeros: str | None
    # These describe one packed matrix. A part has a name, a shape and the name of its type.
    matrix_shape: tuple[int, int]
    matrix_bytes: int
    parts: list[tuple[str, list[int], str]]
    def __init__(self, text: str) -> None: ...
    def header(self, shape: Sequence[int], dtype: str) -> list[int]: ...
    @staticmethod
    def check_name(argument: str, value: object) -> str: ...
    @staticmethod
    def fp8(block_rows: int) -> WeightFormat: ...
    @staticmethod
    def check_fp8_shapes(data: Sequence[int], scales: Sequence[int], block_rows: int) -> None: ...
    @staticmethod
    def for_quantizing(
        name: str, shape: Sequence[int], dtype: str, group_size: int | None, zeros: str | None
    ) -> WeightFormat: ...
    @staticmethod
    def of_parts(name: str, group_size: int, parts: PartShapes) -> WeightFormat: ...
    @staticmethod
    def read_header(prefix: str, header: Sequence[int], parts: PartShapes) -> tuple[WeightFormat, str]: ...

class StoredLayer:
    dtype: str
    shapes: list[tuple[str, list[int]]]
    block_rows: dict[str, int]
    activation: ActivationSpec
    packings: dict[str, str]
    float32_logits: bool
    routing: dict[str, Any]
    commit: str | None
    def __init__(self, folder_or_hub_id: str, layer: int, revision: str | None, token: str | bool | None) -> None: ...
    def read(self, name: str, first: int, out: View) -> None: ...
    def read_packed(self, place: Place, start: tuple[str, int], format: str, out: View) -> None: ...

class StoredModel:
    modules: list[str]
    other_tensors: dict[str, str]
    def __init__(self, folder: str) -> None: ...
    def file(self, name: str) -> str | None: ...
    def experts(self, module: str, shape: Sequence[int], interleaved: bool) -> StoredLayer | None: ...
    def packing(self, module: str, shape: Sequence[int], has_bias: bool) -> str: ...
    def read(self, module: str, shape: Sequence[int], has_bias: bool, out: View) -> None: ...

def main(args: list[str], deep_ep: tuple[bool, bool, str | None] | None = None) -> int: ...
def add_search_roots(folders: list[str]) -> None: ...
def check_activation(activation: ActivationSpec) -> None: ...
def cpu_isa() -> str: ...
def experts(
    place: Place,
    tokens: tuple[View, View, View],
    weights: tuple[Weight, Weight],
    biases: tuple[View | None, View | None],
    activation: ActivationSpec,
    interleaved: bool,
) -> Call: ...
def linear(place: Place, x: View, w: Weight, counts: View | None, bias: View | None) -> Call: ...
def route(
    place: Place,
    inputs: tuple[View, View | None],
    choice: tuple[int, int, int],
    scoring: tuple[str, bool, float],
    outputs: tuple[View, View],
) -> None: ...
def pack(place: Place, format: str, parts: list[Bytes], out: Bytes) -> None: ...
def unpack(place: Place, format: str, data: Bytes, parts: list[Bytes]) -> None: ...
def quantize(place: Place, format: str, weight: View, out: Bytes) -> None: ...
def decode(place: Place, w: Weight, first_input: int, out: View) -> None: ...
def tile(shape: tuple[int, int], inner_k_tiles: int, codes: Bytes, out: Bytes) -> None: ...
def untile(shape: tuple[int, int], inner_k_tiles: int, tiled: Bytes, out: Bytes) -> None: ...
def get_dispatch_layout(place: Place, ids: View, outputs: tuple[View, View | None, View, View]) -> None: ...
def casts_activations(place: Place) -> bool: ...
def product(
    place: Place,
    inputs: tuple[Operand, Weight, View | None, View | None],
    activation: tuple[ActivationSpec, bool] | None,
    results: tuple[View, int, View | None, tuple[View, bool] | None],
    steady: bool,
    allocator: Allocator,
) -> None: ...
def weight_gradient(
    place: Place, inputs: tuple[Operand, Operand, View | None], out: View, allocator: Allocator
) -> None: ...
def cast(
    place: Place,
    x: View,
    format: FormatSpec,
    rule: tuple[str, bool, float],
    extras: tuple[View | None, View | None, View | None],
    training: tuple[int, View | None] | None,
) -> CastCall: ...
def dequantize(place: Place, coded: CodedViews, format: FormatSpec, out: View) -> None: ...
def sort_slots(place: Place, ids: View, outputs: tuple[View, View, View], scratch: Allocator) -> None: ...
def sum_slots(place: Place, rows: View, row_of_slot: View, topk_weights: View | None, out: View) -> None: ...
def activation_gradient(
    place: Place,
    inputs: tuple[View, View, View, View],
    activation: ActivationSpec,
    interleaved: bool,
    outputs: tuple[View, View, View],
) -> None: ...
def route_gradient(
    place: Place, inputs: tuple[View, View, View], scoring: tuple[str, bool, float], out: View
) -> None: ...
