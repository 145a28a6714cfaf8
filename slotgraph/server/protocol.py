"""The Open Inference Protocol's REST messages, with the extension for binary tensors."""

import math
import struct
from collections.abc import Mapping
from itertools import accumulate, pairwise
from operator import mul
from typing import Annotated, Any

import msgspec
import numpy as np

from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.data.features.spec import Numeric
from slotgraph.executor.serving.limits import check_items
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.graph.types import TensorType
from slotgraph.server.bodies import check_rows, nested, parsed, to_json
from slotgraph.server.settings import MOST_NESTING, Refusal, ServerOptions

HEADER_LENGTH = "inference-header-content-length"
OFFSETS = "@offsets"
_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{name}{bits}": np.dtype(f"<{kind}{bits // 8}")
    for name, kind in (("UINT", "u"), ("INT", "i"), ("FP", "f"))
    for bits in (8, 16, 32, 64)[kind == "f" :]
}
_DATATYPES = {dtype.name: name for name, dtype in _DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool, int}, "u": {int}, "i": {int}, "f": {int, float, type(None)}}
_LENGTH = struct.Struct("<I")
_LARGEST_SIZE = 1 << 31
_Size = Annotated[int, msgspec.Meta(ge=0, le=_LARGEST_SIZE)]
_Element: Any = nested(MOST_NESTING, objects=False)


class Parameters(msgspec.Struct):
    """The parameters of the binary tensor extension. The protocol lets a server ignore any others."""

    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str | None = None

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            raise ValueError("of Triton's extensions, this server has only binary tensor data")


class Tensor(msgspec.Struct):
    """One of a request's inputs."""

    name: str
    shape: Annotated[list[_Size], msgspec.Meta(min_length=1, max_length=MOST_NESTING + 1)]
    datatype: str
    parameters: Parameters = msgspec.field(default_factory=Parameters)
    data: list[_Element] | None = None

    def refusal(self, problem: str) -> Refusal:
        return Refusal(400, f"the input {self.name!r} {problem}")


class Wanted(msgspec.Struct):
    """An output that a request asks for."""

    name: str
    parameters: Parameters = msgspec.field(default_factory=Parameters)


class Inference(msgspec.Struct):
    """The JSON of a request."""

    inputs: list[Tensor]
    outputs: list[Wanted] | None = None
    id: str | None = None
    parameters: Parameters | None = None


def _texts(tensor: Tensor, data: memoryview) -> list[str]:
    texts, at = [], 0
    try:
        while at < len(data):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            texts.append(str(data[start:at], "utf-8"))
    except (struct.error, UnicodeDecodeError) as error:
        raise tensor.refusal(f"has no UTF-8 text as its element {len(texts)}: {error}") from None
    if at > len(data):
        raise tensor.refusal("ends within an element")
    return texts


def _from_json(tensor: Tensor, dtype: np.dtype | None) -> np.ndarray:
    elements = tensor.data or []
    while elements and all(type(each) is list for each in elements):
        elements = [each for inner in elements for each in inner]
    if dtype is None:  # as pandas marks missing text
        elements = [None if type(each) is float and math.isnan(each) else each for each in elements]
    allowed = {str, type(None)} if dtype is None else _JSON_TYPES[dtype.kind]
    for element in elements:
        if type(element) not in allowed:
            raise tensor.refusal(f"holds {element!r:.50}, which is not {tensor.datatype}")
    try:
        with np.errstate(over="raise"):
            return np.array(elements, object if dtype is None else dtype)
    except (OverflowError, FloatingPointError):
        raise tensor.refusal(f"holds a number that does not fit {tensor.datatype}") from None


def _array(tensor: Tensor, data: memoryview | None) -> np.ndarray:
    if tensor.datatype not in (*_DTYPES, "BYTES"):
        raise tensor.refusal(
            f"has the datatype {tensor.datatype!r}, which is not BYTES, {', '.join(_DTYPES)}"
        )
    dtype = _DTYPES.get(tensor.datatype)
    if (data is None) == (tensor.data is None):
        raise tensor.refusal("needs either `data` or a `binary_data_size`")
    if data is None:
        values = _from_json(tensor, dtype)
    elif dtype is None:
        values = np.array(_texts(tensor, data), object)
    elif len(data) % dtype.itemsize:
        raise tensor.refusal("ends within an element")
    else:
        values = np.frombuffer(data, dtype)
    if len(values) != math.prod(tensor.shape) or not 0 < math.prod(tensor.shape[1:]) <= _LARGEST_SIZE:
        raise tensor.refusal(f"has {len(values):,} elements, which do not fill the shape {tensor.shape}")
    return values.reshape(tensor.shape)


def read_request(
    body: bytes, header_length: str | None, settings: ServerOptions
) -> tuple[Inference, dict[str, Any]]:
    """Parses an inference request, and returns it with its inputs as columns."""
    if header_length is not None and not (
        header_length.isdecimal() and len(header_length) < 20 and int(header_length) <= len(body)
    ):
        raise Refusal(400, f"Inference-Header-Content-Length must be at most the body's {len(body)} bytes")
    view, at = memoryview(body), int(header_length or len(body))
    request, columns = parsed(body[:at], Inference), dict[str, Any]()
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size
        if tensor.name in columns:
            raise tensor.refusal("is given twice")
        columns[tensor.name] = _array(tensor, None if size is None else view[at : (at := at + size)])
    if at != len(body):
        raise Refusal(
            400, f"the JSON and the binary inputs take {at:,} bytes, but the body has {len(body):,}"
        )
    for name in [name.removesuffix(OFFSETS) for name in columns if name.endswith(OFFSETS)]:
        offsets, values = columns.pop(name + OFFSETS).ravel(), columns.get(name, ())
        is_whole = (
            name in columns
            and offsets.dtype.kind in "iu"
            and len(offsets)
            and (offsets[0], offsets[-1]) == (0, len(values))
        )
        if not is_whole or (offsets[1:] < offsets[:-1]).any():
            raise Refusal(
                400, f"{name + OFFSETS!r} must be integers that rise from 0 to the length of {name!r}"
            )
        columns[name] = Ragged(values, offsets.astype(np.int64))
    if len(sizes := {len(column): name for name, column in columns.items()}) != 1:
        counts = ", ".join(f"{name!r} has {size}" for size, name in sizes.items())
        raise Refusal(400, f"the inputs must have one number of rows: {counts or 'there are none'}")
    check_rows(max(sizes), settings)
    # Each element and each inner list becomes a Python object, from as little as one byte.
    shapes = [tensor.shape[:1] if tensor.shape[1:] == [1] else tensor.shape for tensor in request.inputs]
    check_items(sum(sum(accumulate(shape, mul)) for shape in shapes), settings.max_items)
    return request, columns


def _python_values(column: np.ndarray | Ragged) -> list[Any]:
    if isinstance(column, Ragged):
        values = _python_values(column.values)
        return [values[start:stop] for start, stop in pairwise(column.offsets.tolist())]
    array = column[:, 0] if column.shape[1:] == (1,) else column
    if array.dtype.kind != "f" or array.itemsize == 8:
        return array.tolist()
    if (np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1)).any():
        # An id this large may have been rounded. With its dtype, it is refused as an id but read as a number.
        return list(array)
    if array.dtype == np.float32:  # it stands for the shortest decimal that gives it, as in a Parquet file
        array = array.astype(np.dtypes.StringDType()).astype(float)
    return array.tolist()


def as_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = map(_python_values, columns.values())
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def write_response(
    request: Inference, head: dict[str, Any], outputs: Mapping[str, Any]
) -> tuple[bytes, int | None]:
    """Returns the response body and, if binary data follows its JSON, the length of the JSON."""
    arrays: dict[str, np.ndarray] = {}
    for name, output in outputs.items():
        is_ragged = isinstance(output, Ragged)
        arrays |= {name: output.values, name + OFFSETS: output.offsets} if is_ragged else {name: output}
    described, binary = [], []
    for wanted in request.outputs or map(Wanted, arrays):
        if (array := arrays.get(wanted.name)) is None:
            raise Refusal(
                400,
                f"the model has no output {wanted.name!r}, only {', '.join(arrays)}",
            )
        entry: dict[str, Any] = {
            "name": wanted.name,
            "shape": array.shape,
            "datatype": _DATATYPES[array.dtype.name],
        }
        is_binary = wanted.parameters.binary_data
        if is_binary or (is_binary is None and request.parameters and request.parameters.binary_data_output):
            binary.append(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
            described.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            described.append(entry | {"data": array.ravel()})
        if len(described) > len(arrays):
            raise Refusal(400, "an output is asked for twice")
    text = to_json(head | {"id": request.id or "", "outputs": described})
    return b"".join([text, *binary]), len(text) if binary else None


def _tensors(name: str, type: TensorType) -> list[dict[str, Any]]:
    own = {"name": name, "datatype": _DATATYPES[type.dtype], "shape": type.shape}
    offsets = {"name": name + OFFSETS, "datatype": "INT64", "shape": [-1]}
    return [own, offsets] if type.sequence else [own]


def signature(model: Scorer) -> dict[str, Any]:
    """Describes a model's inputs and outputs.

    A raw column accepts any datatype, and is listed with the one that can hold all of its values.
    """
    artifact, types = model.artifact, model.artifact.graph.types
    if model.features:
        widths = {
            each.source: each.width for each in model.features.spec.features if isinstance(each, Numeric)
        }
        inputs = [
            {
                "name": name,
                "datatype": "FP64" if name in widths else "BYTES",
                "shape": [-1, widths.get(name, 1)],
            }
            for name in model.columns
        ]
    else:
        inputs = [each for name in artifact.feeds for each in _tensors(name, types[name])]
    named = zip(artifact.output_names, artifact.fetches, strict=True)
    return {"inputs": inputs, "outputs": [each for name, own in named for each in _tensors(name, types[own])]}
