"""Scores rows with a saved model. `eval`, `predict`, the Predictor and the server all go through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.data.columns import Block, check_scores
from slotgraph.executor.data.python.feeds import block_from_feed, check_dicts
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.tables import StoredTable, TableLayer
from slotgraph.executor.inputs.host import HostBlock, HostProgram
from slotgraph.executor.serving.dense import Compiled, Compiling, DenseFunction, Size, signature
from slotgraph.executor.serving.device import on_device
from slotgraph.executor.serving.gathering import Request
from slotgraph.executor.serving.limits import LimitedFeatures, TooLarge
from slotgraph.executor.serving.lookup_plan import LookupPlan
from slotgraph.executor.tables.rows import ArrayRows, Rows, read_all
from slotgraph.graph.analysis import mixes_examples
from slotgraph.graph.errors import DataError, ProgramError
from slotgraph.graph.ir import Graph
from slotgraph.graph.passes.computed_ids import COMPUTED
from slotgraph.graph.passes.tabulation import read_shared_rows, tabulate
from slotgraph.graph.plans.planner import plan_step
from slotgraph.graph.types import Declared

NO_FEATURES = "This model has no features, so it cannot read raw rows; save it with `features` for that"


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class Scorer:
    """Gathers a request's table rows, and runs the dense function on them. It is thread-safe."""

    def __init__(
        self,
        artifact: Artifact,
        compiling: Compiling,
        earlier: "Scorer | None" = None,
    ) -> None:
        """Reuses the `earlier` version's compiled functions where it can."""
        self.artifact, self.compiling = artifact, compiling
        graph, shared = read_shared_rows(
            artifact.graph, lambda table, ids: artifact.tables[table].by_id(ids).decoded()
        )
        graph, tabulated = tabulate(graph)
        tables = artifact.tables | {
            name: StoredTable(graph.types[name], TableLayer(rows))
            for name, rows in tabulated.items()
            if name in graph.types
        }
        plan = self._plan = plan_step(graph, graph.results)
        if not plan.graph.of_kind("feed"):
            raise ProgramError("this model's outputs depend on no feed, so it has nothing to predict from")
        if earlier and signature(earlier._plan) == signature(plan):
            self._dense: DenseFunction = earlier._dense
        else:
            self._dense = DenseFunction(plan, compiling)
        self._weights = [
            on_device(shared[name] if name in shared else read_all(artifact.arrays[name]))
            for name in plan.dense_state
        ]
        self._weight_places = {name: at for at, name in enumerate(plan.dense_state)}
        self._host_program = HostProgram(replace(plan, groups=()))
        self.mixes_examples = mixes_examples(plan.graph)
        self._outputs = dict(zip(artifact.output_names, plan.graph.results, strict=True))
        self._computed = [
            (shown, self._dense.outputs.index(name), plan.graph.types[name])
            for shown, name in self._outputs.items()
            if name in self._dense.outputs
        ]
        lookups = self._lookups = LookupPlan(plan, self._dense.matrices, tables)
        self._gatherer = self._dense.gathering.gatherer(
            lookups.inputs, lookups.reads, lookups.copies, lookups.segmented
        )
        # In all other cases the gatherer, which checks its own inputs, can skip the host ops.
        self._needs_host = (
            any(op.kind not in ("feed", "cross") for op in plan.host_ops)
            or {op.output for op in plan.host_ops} != {each.name for each in lookups.inputs}
            or set(plan.graph.results) != set(self._dense.outputs)
            or any(type.sequence for _, _, type in self._computed)
            or bool(self._dense.others)
        )
        features = Extras(artifact.data, artifact.arrays).features()
        self.features = features and features.for_prediction()
        self.limited = self.features and LimitedFeatures(self.features, compiling.most_items)
        given = {each.name: each.type for each in self.features.outputs} if self.features else {}
        self._features_give_feeds = all(
            given.get(each.name) == each.type for each in self._host_program.feeds
        )
        self._id_passes: list[Scorer] = []
        for forward, before in zip_longest(
            plan.id_passes, earlier._id_passes[: len(plan.id_passes)] if earlier else ()
        ):
            arrays = artifact.arrays | tables | {name: ArrayRows(rows) for name, rows in shared.items()}
            self._id_passes.append(self.part(forward, before, compiling.sizes, arrays))
        self.mixes_examples |= any(forward.mixes_examples for forward in self._id_passes)
        # This comes last, so that compiling in the background overlaps with the work above.
        self._dense.compiled(self._dense.sizes[0])

    def part(
        self,
        graph: Graph,
        earlier: "Scorer | None",
        sizes: Sequence[Size],
        arrays: dict[str, Rows] | None = None,
    ) -> "Scorer":
        """Returns a scorer for another graph, on the model's weights or on `arrays`.

        It takes feeds, not raw rows.
        """
        feeds = [op.output for op in graph.of_kind("feed")]
        artifact = replace(
            self.artifact, graph=graph, feeds=feeds, arrays=arrays or self.artifact.arrays, data={}
        )
        return Scorer(artifact, self.compiling._replace(sizes=sizes), earlier)

    def _with_computed_ids(self, feed: Any, given: Mapping[str, np.ndarray] | None) -> Block:
        block = block_from_feed(
            feed, [Declared(op.output, op.type) for op in self.artifact.graph.of_kind("feed")]
        )
        for forward in self._id_passes:
            found = {name + COMPUTED: ids for name, ids in forward.run(block, given=given).items()}
            block = replace(block, columns={**block.columns, **found})
        return block

    def _on_host(self, feed: Any, is_exact: bool = False) -> tuple[HostBlock, Request]:
        """Converts and checks the feed, and runs the host ops on it."""
        host, bind = HostBlock(self._host_program, feed, is_exact=is_exact), self._gatherer.bind
        request = bind(self._lookups.columns(host, host.block.columns)) if is_exact else None
        request = request or bind(self._lookups.columns(host, {}))
        assert request is not None
        return host, request

    def _next_piece(self, request: Request, start: int, size: int) -> tuple[int, Compiled]:
        """Returns where the piece that begins at `start` ends, and the smallest size that holds it."""
        examples, room = self._dense.sizes[-1]
        stop = size if size - start <= examples or self.mixes_examples else start + examples
        while (items := request.items(start, stop)) > room and stop > start + 1 and not self.mixes_examples:
            stop = start + max(1, (stop - start) * room // items)
        for each in self._dense.sizes:
            if stop - start <= each.examples and items <= each.items:
                return stop, self._dense.compiled(each)
        if self.compiling.only_ahead:
            raise TooLarge(
                f"the model takes at most {examples:,} rows at once, with {room:,} items in a list, "
                f"and cannot cut {stop - start:,} with {items:,}"
            )
        return stop, self._dense.compiled(Size(_power_of_two(stop - start), _power_of_two(items)))

    def _run_piece(
        self,
        feed: Any,
        host: HostBlock | None,
        request: Request,
        weights: Sequence[Any],
        start: int,
        stop: int,
        compiled: Compiled,
    ) -> dict[str, np.ndarray]:
        try:
            workspace = compiled.idle.pop()
        except IndexError:
            workspace = self._dense.workspace(compiled.size)
        buffers, examples, others, arguments = workspace
        if bad := request.fill(start, stop, buffers):
            compiled.idle.append(workspace)
            raise (host or self._on_host(feed)[0]).outside_table(*self._lookups.readers[bad[0]], bad[1])
        examples[()] = stop - start
        if host:
            for name, room in zip(self._dense.others, others, strict=True):
                first, last = host.rows(self._plan.graph.types[name], start, stop)
                room[: last - first] = host.transfers[name][first:last]
        outputs, padded = {}, compiled.run(*arguments, *weights)
        for shown, at, type in self._computed:
            first, last = host.rows(type, start, stop) if host else (start, stop)
            values = np.asarray(padded[at])
            outputs[shown] = (values[: last - first] if type.batched else values).astype(type.dtype)
        compiled.idle.append(workspace)  # skipped if the call was interrupted, as XLA may still read it
        return outputs

    def run(
        self, feed: Any, *, is_encoded: bool = False, given: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, Any]:
        """Returns the outputs for a feed, by name.

        A feed that `is_encoded` comes from the model's own features, and needs no converting. Arrays in
        `given` replace the weights of the same names, for this call.
        """
        weights = list(self._weights) if given else self._weights
        for name, value in (given or {}).items():
            if name in self._weight_places:
                weights[self._weight_places[name]] = value
        if self._id_passes:
            feed, is_encoded = self._with_computed_ids(feed, given), False
        host, columns = None, feed.columns if type(feed) is Block else feed
        request = None if self._needs_host or type(columns) is not dict else self._gatherer.bind(columns)
        if request is None:
            host, request = self._on_host(feed, is_encoded and self._features_give_feeds)
        size = request.size
        if self.mixes_examples and not size:
            raise DataError("the feed has no examples")
        stop, compiled = self._next_piece(request, 0, size)
        outputs = self._run_piece(feed, host, request, weights, 0, stop, compiled)
        if stop < size:
            pieces = [outputs]
            while (start := stop) < size:
                stop, compiled = self._next_piece(request, start, size)
                pieces.append(self._run_piece(feed, host, request, weights, start, stop, compiled))
            outputs = {shown: np.concatenate([piece[shown] for piece in pieces]) for shown in outputs}
        return self._with_host_values(outputs, host) if host else outputs

    def encode(self, rows: Any) -> Any:
        """Turns raw rows into a feed. Without fitted features, the rows must already hold the feeds."""
        if self.limited:
            return self.limited.transform(rows)
        if not isinstance(rows, list | tuple):
            return rows
        check_dicts(rows)
        names = [name for name in self.artifact.feeds if not rows or any(name in row for row in rows)]
        for number, row in enumerate(rows):
            for name in names:
                if name not in row:
                    raise DataError(f"row {number} has no {name!r}")
        return {name: [row[name] for row in rows] for name in names}

    def predict(self, rows: Any) -> dict[str, Any]:
        if self.features:
            feed = self.encode(rows)
            check_scores(outputs := self.run(feed, is_encoded=True), feed.where)
            return outputs
        try:
            return self.run(self.encode(rows))
        except DataError as error:
            raise type(error)(f"{error}. {NO_FEATURES}") from None

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that are read from a request: raw columns, or the feeds if there are no features."""
        return self.features.plan.extraction.request.columns if self.features else tuple(self.artifact.feeds)

    def _with_host_values(self, computed: dict[str, np.ndarray], host: HostBlock) -> dict[str, Any]:
        outputs = {}
        for shown, name in self._outputs.items():
            values = computed[shown] if shown in computed else host.values[name].copy()
            outputs[shown] = host.column(values, self._plan.graph.types[name], 0, host.block.size)
        return outputs
