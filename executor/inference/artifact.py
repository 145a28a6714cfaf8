"""The inference artifact: a folder with the pruned program and its weights as plain arrays."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.checkpoint.state import PathLike, differences, state_of, unplaced
from slotgraph.executor.executor import Executor, fetch_names
from slotgraph.executor.folders import FolderFormat
from slotgraph.executor.parallel.placement import Placement
from slotgraph.executor.tables.rows import ArrayRows, Rows, row_blocks
from slotgraph.graph import serialization
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.ir import Graph
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.passes.stages import without_stages
from slotgraph.graph.plans.step import with_results
from slotgraph.graph.program import Program, default_main_program
from slotgraph.graph.variable import Variable

ARTIFACT = FolderFormat("slotgraph-model", 1, "an inference model")
_PROGRAM = "program.json"

Variables = Sequence[Variable | str] | Variable | str


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_array(path: Path, rows: Rows) -> None:
    """A .npy file, whose data is aligned, so it can be mapped."""
    dtype = np.dtype(rows.dtype).newbyteorder("<")
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype.str, "fortran_order": False, "shape": rows.shape}
        )
        for start, stop in row_blocks(rows.shape):
            file.write(np.ascontiguousarray(rows.read(start, stop), dtype).data)


def inference_graph(program: Program, feeds: Sequence[str], fetches: Sequence[str]) -> Graph:
    """The test clone, cut down to these feeds and what the fetches need."""
    if not fetches:
        raise ProgramError("an inference model needs at least one variable to fetch")
    whole = with_results(without_stages(program.clone(for_test=True).graph), [*fetches, *feeds])
    for name in feeds:
        if whole.producers[name].kind != "feed":
            raise ProgramError(f"{name!r} cannot be a feed: it was not declared with data()")
    graph = prune(whole)
    if missing := [repr(op.output) for op in graph.of_kind("feed") if op.output not in feeds]:
        raise ProgramError(f"computing {', '.join(fetches)} also needs {', '.join(missing)} among the feeds")
    return replace(graph, results=tuple(fetches))


def write_artifact(
    folder: Path,
    graph: Graph,
    feeds: Sequence[str],
    arrays: Mapping[str, Rows],
    data: Mapping[str, Any] | None = None,
) -> None:
    """`arrays` holds the weights. It and `data` may hold more, such as a fitted feature spec."""
    files = {name: f"array-{number}.npy" for number, name in enumerate(arrays)}
    with ARTIFACT.replacing(folder) as new:
        new.mkdir()
        (new / _PROGRAM).write_text(serialization.dumps(graph))
        for name, file in files.items():
            _write_array(new / file, arrays[name])
        signature = {
            side: [{"name": name, "type": str(graph.types[name])} for name in names]
            for side, names in (("feeds", feeds), ("fetches", graph.results))
        }
        checksums = {file: _sha256(new / file) for file in (_PROGRAM, *files.values())}
        ARTIFACT.write_manifest(
            new, {**signature, "arrays": files, "checksums": checksums, "data": data or {}}
        )


@dataclass(frozen=True)
class Artifact:
    graph: Graph
    feeds: list[str]
    fetches: list[str]
    arrays: dict[str, Rows]  # mapped from disk
    data: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Artifact":
        manifest = ARTIFACT.read_manifest(folder)

        def checked(file: str) -> Path:
            path = folder / file
            if Path(file).name != file:
                raise StorageError(f"{folder} is damaged: its manifest points outside it, to {file!r}")
            if not path.is_file():
                raise StorageError(f"{folder} is incomplete: {file} is missing")
            if _sha256(path) != manifest["checksums"].get(file):
                raise StorageError(f"{folder} is damaged: {file} does not match its checksum")
            return path

        graph = serialization.loads(checked(_PROGRAM).read_text())
        try:
            arrays: dict[str, Rows] = {
                name: ArrayRows(np.load(checked(file), "r", allow_pickle=False))
                for name, file in manifest["arrays"].items()
            }
        except ValueError as error:
            raise StorageError(f"{folder} is damaged: {error}") from None
        for name, problem in differences(graph, arrays).items():
            raise StorageError(f"{folder} is damaged: {name!r} {problem}")
        feeds, fetches = ([entry["name"] for entry in manifest[side]] for side in ("feeds", "fetches"))
        return cls(graph, feeds, fetches, arrays, manifest["data"])

    def program(self) -> Program:
        """The program, with the weights in a scope of its own."""
        program = Program.from_graph(self.graph)
        program.scope = unplaced(self.graph, self.arrays, Placement())
        program.scope.declared_by = {op.output: program for op in self.graph.of_kind("table")}
        return program


def save_inference_model(
    path: PathLike,
    feed_vars: Variables,
    fetch_vars: Variables,
    executor: Executor,
    *,
    program: Program | None = None,
) -> None:
    """Write what it takes to compute `fetch_vars` from `feed_vars`, with the executor's current weights.

    The program is that of the fetched variables unless it is given. Only an earlier model is overwritten.
    """
    given = [fetch_vars] if isinstance(fetch_vars, Variable | str) else fetch_vars
    program = program or next(
        (each.program for each in given if isinstance(each, Variable)), default_main_program()
    )
    feeds = fetch_names(program, feed_vars)
    graph = inference_graph(program, feeds, fetch_names(program, fetch_vars))
    scope = executor.scope_for(program)
    weights = state_of(graph, scope, counts=False)
    scope.placement.workers.once(os.fspath(path), lambda: write_artifact(Path(path), graph, feeds, weights))


def load_inference_model(path: PathLike) -> tuple[Program, list[str], list[Variable]]:
    """The saved program, its feeds' names and its fetch variables. Any executor can run it.

    Its weights are in `program.scope`, so loading disturbs no other model.
    """
    artifact = Artifact.open(Path(path))
    program = artifact.program()
    return program, artifact.feeds, [program.var(name) for name in artifact.fetches]
