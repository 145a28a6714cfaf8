"""The stored form of a graph: JSON with a version. Types are inferred again on loading."""

import json
from pathlib import PurePath
from typing import Any

from slotgraph.graph import specs
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.ir import Graph, Op, Stage
from slotgraph.graph.registry import infer_types
from slotgraph.graph.source import SourceLine
from slotgraph.graph.types import TensorType
from slotgraph.graph.verifier import verify

FORMAT = "slotgraph-program"
VERSION = 1


def check_format(document: Any, format: str, version: int, what: str) -> None:
    """Raises StorageError if a stored document has another format, or is from a later release."""
    if not isinstance(document, dict) or document.get("format") != format:
        raise StorageError(f"{what} is not in the {format} format")
    found = document.get("version")
    if not isinstance(found, int) or not 1 <= found <= version:
        raise StorageError(
            f"{what} has format version {found}, and this slotgraph reads up to {version}; upgrade slotgraph"
        )


def to_document(graph: Graph) -> dict[str, Any]:
    ops = [
        {
            "op": op.kind,
            "inputs": list(op.inputs),
            "outputs": list(op.outputs),
            "attrs": {name: specs.to_json(value) for name, value in op.attrs.items()},
            "source": op.source and [PurePath(op.source.file).name, op.source.line],
            **({"stage": list(op.stage)} if op.stage else {}),
        }
        for op in graph.ops
    ]
    return {"format": FORMAT, "version": VERSION, "seed": graph.seed, "ops": ops}


def from_document(document: Any) -> Graph:
    check_format(document, FORMAT, VERSION, "the program")
    ops: list[Op] = []
    types: dict[str, TensorType] = {}
    try:
        for entry in document["ops"]:
            attrs = {name: specs.from_json(value) for name, value in entry["attrs"].items()}
            inferred = infer_types(entry["op"], [types[name] for name in entry["inputs"]], attrs)
            types.update(zip(entry["outputs"], inferred, strict=True))
            source = SourceLine(*entry["source"]) if entry["source"] else None
            stage = Stage(*entry["stage"]) if "stage" in entry else None
            names = tuple(entry["inputs"]), tuple(entry["outputs"])
            ops.append(Op(entry["op"], *names, inferred, attrs, source, stage))
        graph = Graph(tuple(ops), seed=int(document["seed"]))
        verify(graph)
    except (ProgramError, LookupError, TypeError, ValueError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise StorageError(f"the program is damaged, or from a later release: {problem}") from None
    return graph


def dumps(graph: Graph) -> str:
    return json.dumps(to_document(graph))


def loads(text: str) -> Graph:
    try:
        return from_document(json.loads(text))
    except json.JSONDecodeError as error:
        raise StorageError(f"the program is not valid JSON: {error}") from None
