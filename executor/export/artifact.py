"""Reads an inference artifact, which is a folder with the pruned program and its weights, and its deltas."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.export.promotions import live_paths
from slotgraph.executor.export.reading import ARTIFACT, DELTA, Files, model_folder, open_files
from slotgraph.executor.export.tables import (
    EVICTED,
    PRECISIONS,
    SCALES,
    IdsOf,
    StoredTable,
    TableLayer,
    stored_dtype,
)
from slotgraph.executor.system.folders import format_of
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.executor.tables.bookkeeping import IDS
from slotgraph.executor.tables.rows import ArrayRows, Rows
from slotgraph.graph import serialization
from slotgraph.graph.errors import StorageError
from slotgraph.graph.ir import Graph
from slotgraph.graph.program import Program, Variable

if TYPE_CHECKING:
    from slotgraph.executor.data.features.fitted import FittedFeatures

PROGRAM, STABLEHLO = "program.json", "stablehlo.jaxexport"

Chain = PathLike | Sequence[PathLike]  # an artifact, or one and then its deltas in their order


@dataclass(frozen=True)
class Artifact:
    """An opened inference model, with any deltas applied."""

    graph: Graph
    feeds: list[str]
    arrays: dict[str, Rows]  # in their logical form, whatever their precision
    data: dict[str, Any]
    precision: str
    identity: str  # a digest of the content, the same for a full export as for a base with its deltas

    @property
    def fetches(self) -> list[str]:
        return list(self.graph.results)

    @property
    def output_names(self) -> list[str]:
        """The outputs' names: a job's labels, or else the names of the fetched variables."""
        return [each["name"] for each in self.data.get("outputs", ())] or self.fetches

    @property
    def tables(self) -> dict[str, StoredTable]:
        return {name: rows for name, rows in self.arrays.items() if isinstance(rows, StoredTable)}

    @cached_property
    def features(self) -> "FittedFeatures | None":
        return Extras(self.data, self.arrays).features()

    @classmethod
    def open(cls, chain: Chain, *, copy: bool = True, verify: bool = True) -> "Artifact":
        """Opens a model and applies its deltas. Without `copy`, later writes to its files would change it."""
        paths = paths_of(chain)
        if not paths:
            raise StorageError("expected the folder of an inference model, and then any deltas")
        folder, *deltas = map(model_folder, paths)
        if format_of(folder) == DELTA.name:
            raise StorageError(f"{folder} is a delta, which only has a meaning after its base")
        manifest = ARTIFACT.read_manifest(folder)
        artifact = read_artifact(folder, manifest, open_files(folder, manifest, copy=copy, verify=verify))
        for delta in deltas:
            artifact = artifact.updated(delta, copy=copy, verify=verify)
        return artifact

    def updated(self, delta: Path, *, copy: bool = True, verify: bool = True) -> "Artifact":
        manifest = DELTA.read_manifest(delta)
        if manifest.get("base") != self.identity:
            applied = "; it has been applied already" if manifest.get("identity") == self.identity else ""
            raise StorageError(
                f"{delta} is a delta for another base: it follows the model "
                f"{str(manifest.get('base'))[:12]}, and this one is {self.identity[:12]}{applied}"
            )
        return read_artifact(delta, manifest, open_files(delta, manifest, copy=copy, verify=verify), self)

    def joins_by(self, key: str) -> bool:
        """Returns whether it joins a table by this key, which may be written as on the command line."""
        from slotgraph.executor.data.features.side_files import join_for

        return bool(self.features and join_for(self.features.spec, key))

    def with_joined(self, tables: Mapping[str, Any]) -> "Artifact":
        """Returns the artifact with some joined tables replaced.

        `tables` maps join keys to files or tables. A retrieval model's table of items is its catalogue.
        """
        if not tables:
            return self
        from slotgraph.executor.data.events.catalogue import has_catalogue
        from slotgraph.executor.data.features.side_files import with_side_table
        from slotgraph.executor.export.relisting import with_attributes

        extras = Extras(dict(self.data), dict(self.arrays))
        if (features := extras.features()) is None:
            raise StorageError("the model has no fitted features, so it joins no table")
        for key, data in tables.items():
            features = with_side_table(features, key, data)
        graph = with_attributes(self.graph, features) if has_catalogue(features) else self.graph
        extras.add_features(features)
        return replace(self, graph=graph, data=extras.data, arrays=extras.arrays)

    def program(self) -> Program:
        """Returns the program, with the weights in a scope of its own."""
        # These import JAX, which scoring doesn't need.
        from slotgraph.executor.checkpoint.state import unplaced
        from slotgraph.executor.distributed.placement import Placement

        program = Program.from_graph(self.graph)
        program.scope = unplaced(self.graph, self.arrays, Placement())
        program.scope.declared_by = {op.output: program for op in self.graph.of_kind("table")}
        return program


def paths_of(chain: Chain) -> list[Path]:
    """Lists a chain's folders. One that models are promoted to stands for its live model."""
    single = isinstance(chain, str) or not isinstance(chain, Iterable)
    paths = list(map(as_path, [chain] if single else chain))  # type: ignore[arg-type]
    return (live_paths(paths[0]) if len(paths) == 1 else None) or paths


def _tables(
    graph: Graph, stored: dict[str, np.ndarray], precision: str, base: Artifact | None
) -> dict[str, Rows]:
    """Builds the artifact's tables, and removes their arrays from `stored`."""
    tables: dict[str, Rows] = {}
    earlier = base.tables if base else {}
    for op in graph.of_kind("table"):
        name, type = op.output, op.type
        dtype = stored_dtype(precision, type.shape[1])
        layer = TableLayer.stored(name, stored, type.shape[1], dtype)
        if (layer.ids is not None) != (type.keyed or base is not None):
            raise ValueError(f"{name!r} does not have the ids that {type} needs")
        if base:
            under = StoredTable.under(earlier.get(name), type, dtype)
            table = under.patched(type, layer, stored[name + EVICTED].astype(np.uint64, casting="no"))
        elif not type.keyed and layer.values.shape != type.shape:
            raise ValueError(f"{name!r} has {len(layer.values):,} rows, but it is {type}")
        else:
            table = StoredTable(type, layer)
        tables |= {name: table} | ({name + IDS: IdsOf(table)} if type.keyed else {})
        for ending in ("", SCALES, IDS, EVICTED):
            stored.pop(name + ending, None)
    return tables


def read_artifact(
    folder: Path, manifest: dict[str, Any], files: Files, base: Artifact | None = None
) -> Artifact:
    """Reads a model from its files, or a delta on top of its `base`. Errors name the `folder`."""
    try:
        feeds, fetches = ([entry["name"] for entry in manifest[side]] for side in ("feeds", "fetches"))
        graph = replace(serialization.loads(files.read(PROGRAM).decode()), results=tuple(fetches))
        for name in fetches:
            if name not in graph.types:
                raise ValueError(f"its program has no {name!r}")
        for name in {op.output for op in graph.of_kind("feed")}.symmetric_difference(feeds):
            raise ValueError(f"its program or its manifest lacks the feed {name!r}")
        if base is None:
            files.read(STABLEHLO)
        if (precision := manifest["precision"]) not in (PRECISIONS if base is None else [base.precision]):
            raise ValueError(f"its precision cannot be {precision!r}")
        stored = {name: files.array(file) for name, file in manifest["arrays"].items()}
        tables = _tables(graph, stored, precision, base)
        arrays: dict[str, Rows] = {name: ArrayRows(array) for name, array in stored.items()}
        for op in graph.of_kind("parameter", "state", "clock"):
            if ((found := arrays[op.output]).shape, found.dtype) != (op.type.shape, op.type.dtype):
                raise ValueError(f"{op.output!r} is {found.dtype}{list(found.shape)}, not {op.type}")
        data, identity = dict(manifest["data"]), str(manifest["identity"])
        return Artifact(graph, feeds, arrays | tables, data, precision, identity)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        missing = " is missing" if isinstance(error, KeyError) else ""
        raise StorageError(f"{folder} is damaged: {error}{missing}") from None


def load_inference_model(path: Chain) -> tuple[Program, list[str], list[Variable]]:
    """Returns a saved program, its feeds' names and its fetch variables. Any executor can run it.

    Its weights are in `program.scope`, so loading disturbs no other model. `path` may be a list of a
    model and its deltas.
    """
    artifact = Artifact.open(path)
    program = artifact.program()
    return program, artifact.feeds, [program.var(name) for name in artifact.fetches]
