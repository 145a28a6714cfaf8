"""Saves a program as an artifact, and exports an artifact in other forms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.state import state_of
from slotgraph.executor.export.artifact import Artifact, Chain, paths_of
from slotgraph.executor.export.tables import PRECISIONS
from slotgraph.executor.export.writing import write_artifact
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.executor.tables.rows import ArrayRows
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.ir import Graph
from slotgraph.graph.opdef import Role
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.passes.stages import without_stages
from slotgraph.graph.plans.planner import with_results
from slotgraph.graph.program import Program
from slotgraph.graph.registry import definition

FORMS = ("native", "onnx", *PRECISIONS, "delta")


def inference_graph(program: Program, feeds: Sequence[str], fetches: Sequence[str]) -> Graph:
    """Returns the test clone, cut down to these feeds and what the fetches need."""
    if not fetches:
        raise ProgramError("an inference model needs at least one variable to fetch")
    whole = with_results(without_stages(program.clone(for_test=True).graph), [*fetches, *feeds])
    for name in feeds:
        if whole.producers[name].kind != "feed":
            raise ProgramError(f"{name!r} cannot be a feed: it was not declared with data()")
    for name in fetches:
        kind = whole.producers[name].kind
        if kind in ("table", "clock") or definition(kind).role is Role.REPORT:
            raise ProgramError(f"{name!r} is a {kind}, which cannot be an inference model's output")
    graph = prune(whole)
    for op in graph.of_kind("sample"):
        raise ProgramError(
            f"{', '.join(fetches)} would depend on sample_ids(), at {op.source}, which is for training"
        )
    if missing := [repr(op.output) for op in graph.of_kind("feed") if op.output not in feeds]:
        raise ProgramError(f"computing {', '.join(fetches)} also needs {', '.join(missing)} among the feeds")
    return replace(graph, results=tuple(fetches))


def _base(chain: Chain | None, path: PathLike) -> Artifact | None:
    if chain is None:
        return None
    check_apart(chain, path)
    return Artifact.open(chain)


def check_apart(chain: Chain, path: PathLike) -> None:
    for source in paths_of(chain):
        if as_path(path).resolve() in (source.resolve(), (source / "model").resolve()):
            raise StorageError(f"will not overwrite {path}, which the export is made from")


def save_program(
    path: PathLike,
    program: Program,
    feeds: Sequence[str],
    fetches: Sequence[str],
    scope: Scope,
    extras: Extras,
    base: Chain | None = None,
) -> None:
    graph = inference_graph(program, feeds, fetches)
    arrays = state_of(graph, scope, counts=False) | extras.arrays
    scope.placement.workers.once(
        str(as_path(path)),
        lambda: write_artifact(as_path(path), graph, feeds, arrays, extras.data, base=_base(base, path)),
    )


def export_inference_model(
    model: Chain,
    path: PathLike,
    *,
    to: str,
    base: Chain | None = None,
    joins: Mapping[str, Any] | None = None,
    parameters: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Writes a saved model as "native", as "onnx", with "fp32", "fp16" or "int8" tables, or as a "delta".

    A delta needs its `base`, and with one, "native" writes a delta for the native export of that.
    `model` and `base` may each be a list of a model and its deltas. `joins` gives files or tables that
    replace the model's joined ones, by their keys. `parameters` replaces dense ones, by name.
    """
    if to not in FORMS:
        raise ProgramError(f"cannot export to {to!r}; the forms are {', '.join(FORMS)}")
    if to != "native" and (to == "delta") != (base is not None):
        raise ProgramError(
            "a delta needs a base, the model that it follows; of the others, only native takes one"
        )
    check_apart(model, path)
    source = Artifact.open(model).with_joined(joins or {})
    for name, values in (parameters or {}).items():
        if (
            name not in source.graph.types
            or source.graph.producers[name].kind != "parameter"
            or source.arrays[name].shape != values.shape
        ):
            raise ProgramError(f"the model has no parameter {name!r} of the shape {values.shape}")
        source = replace(source, arrays=source.arrays | {name: ArrayRows(values.astype(np.float32))})
    if isinstance(source.data.get("pipe_command"), str):  # as release 0.1 stored it, secrets and all
        source = replace(source, data=source.data | {"pipe_command": True})
    if to == "native":
        from slotgraph.executor.export.native.folder import write_native

        return write_native(source, as_path(path), _base(base, path))
    if to == "onnx":
        try:
            from slotgraph.executor.export.onnx_export import write_onnx
        except ModuleNotFoundError as error:
            raise StorageError(f"{error}; install it with pip install 'slotgraph[onnx]'") from None
        write_onnx(source, as_path(path))
        return
    contents = source.graph, source.feeds, source.arrays, source.data
    write_artifact(as_path(path), *contents, precision=to, base=_base(base, path))
