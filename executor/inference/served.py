"""One version of a model, ready for requests. It never changes, so any number of threads may use it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.feed.columns import Block, Column, Ragged
from slotgraph.executor.host import HostBlock
from slotgraph.executor.inference.artifact import Artifact
from slotgraph.executor.inference.dense import Compiled, DenseFunction, Size, signature
from slotgraph.executor.inference.gathering import Copy, Input, Read, Request
from slotgraph.executor.tables.bags import POOLINGS
from slotgraph.executor.tables.rows import read_all
from slotgraph.graph.errors import DataError, ProgramError
from slotgraph.graph.ir import Graph
from slotgraph.graph.opdef import Role, definition
from slotgraph.graph.ops.lookups import vectors_per_row
from slotgraph.graph.plans.step import Pull, plan_step


def _mixes_examples(graph: Graph) -> bool:
    """Whether an output depends on the rest of the batch, so that a request cannot be cut."""
    return not all(graph.types[name].batched for name in graph.results) or any(
        definition(op.kind).role is Role.OPAQUE or not op.type.batched
        for op in graph.ops
        if any(graph.types[name].batched for name in op.inputs)
    )


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class Served:
    def __init__(self, artifact: Artifact, sizes: Sequence[Size], earlier: "Served | None" = None) -> None:
        self.artifact = artifact
        features = Extras(artifact.data, artifact.arrays).features()
        self.features = features and features.for_prediction()
        plan = self._plan = plan_step(artifact.graph, artifact.fetches)
        if not plan.graph.of_kind("feed"):
            raise ProgramError("this model's outputs depend on no feed, so it has nothing to predict from")
        if earlier and signature(earlier._plan) == signature(plan):
            self._dense: DenseFunction = earlier._dense
        else:
            self._dense = DenseFunction(plan, sizes, jax.local_devices()[0])
        self._weights = self._dense.on_device([read_all(artifact.arrays[name]) for name in plan.dense_state])
        self._host_plan, self._whole = replace(plan, groups=()), _mixes_examples(plan.graph)
        self._outputs = list(zip(artifact.output_names, plan.graph.results, strict=True))
        self._types = [plan.graph.types[name] for name in self._dense.outputs]
        self._inputs: dict[str, int] = {}
        self._readers: list[tuple[Pull, int]] = []  # the slot of each read
        self._gatherer = self._make_gatherer()
        # Otherwise the gatherer, which checks what it reads, needs no help from the host.
        self._needs_host = (
            any(op.kind != "feed" or op.output not in self._inputs for op in plan.host_ops)
            or any(
                name not in self._dense.outputs or plan.graph.types[name].sequence
                for name in plan.graph.results
            )
            or bool(self._dense.others)
        )

    def _make_gatherer(self) -> Any:
        plan, types, tables = self._plan, self._plan.graph.types, self.artifact.tables

        def number(name: str) -> int:
            return self._inputs.setdefault(name, len(self._inputs))

        places = {
            name: (matrix, column)
            for matrix, packed in enumerate(self._dense.matrices)
            for name, column in packed.columns.items()
        }
        reads = []
        for pull in plan.pulls:
            vector = 0
            for at, (bag, names, ids, weights) in enumerate(pull.slots):
                slot = (
                    number(ids),
                    number(weights) if weights else -1,
                    POOLINGS.index(bag.pool),
                    bag.padding_idx,
                )
                for name, output in zip(names, pull.op.outputs, strict=True):
                    rows, width = types[name].shape
                    place = places[output][0], vector * width
                    reads.append(Read(*slot, (rows - 1) % 2**64, *place, tables[name].layers))
                    self._readers.append((pull, at))
                vector += vectors_per_row(bag, types[ids])
        copies = [Copy(number(name), *places[name]) for name in plan.transfers if name in places]
        firsts: dict[str | None, int] = {None: -1}
        for name, at in self._inputs.items():
            firsts.setdefault(types[name].sequence, at)
        inputs = [
            Input(name, types[name].dtype, types[name].item_shape, firsts[types[name].sequence])
            for name in self._inputs
        ]
        # Where none of a slot's values is read, its offsets stand in as an input. So do the examples' numbers.
        self._stand_ins = [slot for slot in plan.sequences if slot not in firsts]
        for slot in self._stand_ins:
            firsts[slot] = len(inputs)
            inputs.append(Input(f"{slot}@owners", "int64", (), firsts[slot]))
        inputs = inputs or [Input("@examples", "int64", (), -1)]
        return self._dense.gathering.gatherer(
            inputs, reads, copies, [firsts[slot] for slot in plan.sequences]
        )

    def _on_host(self, feed: Any) -> tuple[HostBlock, Request]:
        """Converts the feed, or says what is wrong with it, and works out what the feeds alone determine."""
        host, types = HostBlock(self._host_plan, feed), self._plan.graph.types
        columns: dict[str, Column] = {"@examples": np.arange(host.block.size)}
        for name in self._inputs:
            values, slot = host.values[name], types[name].sequence
            values = (
                values.view(np.uint64) if types[name].is_integer else values.astype(np.float32, copy=False)
            )
            columns[name] = values if slot is None else Ragged(values, host.offsets[slot])
        for slot in self._stand_ins:
            columns[f"{slot}@owners"] = Ragged(np.zeros(host.offsets[slot][-1], np.int64), host.offsets[slot])
        request = self._gatherer.bind(columns)
        assert request is not None
        return host, request

    def _pieces(self, request: Request) -> Iterator[tuple[int, int, Compiled]]:
        """Ranges of the examples, each with the smallest size that holds it."""
        start, size, compiled = 0, request.size, self._dense.compiled
        largest = compiled[-1].size
        while True:
            stop = size if self._whole else min(size, start + largest.examples)
            while (
                (items := request.items(start, stop)) > largest.items and stop > start + 1 and not self._whole
            ):
                stop = start + max(1, (stop - start) * largest.items // items)
            for each in compiled:
                if stop - start <= each.size.examples and items <= each.size.items:
                    break
            else:
                each = self._dense.oversized(Size(_power_of_two(stop - start), _power_of_two(items)))
            yield start, stop, each
            if stop == size:
                return
            start = stop

    def _run_piece(
        self, feed: Any, host: HostBlock | None, request: Request, start: int, stop: int, compiled: Compiled
    ) -> list[np.ndarray]:
        try:
            workspace = compiled.idle.pop()
        except IndexError:
            workspace = self._dense.workspace(compiled.size)
        if bad := request.fill(start, stop, workspace.buffers):
            compiled.idle.append(workspace)
            raise (host or self._on_host(feed)[0]).outside_table(*self._readers[bad[0]], bad[1])
        workspace.count[()] = stop - start
        if host:
            for name, room in zip(self._dense.others, workspace.others, strict=True):
                first, last = host.rows(self._plan.graph.types[name], start, stop)
                room[: last - first] = host.transfers[name][first:last]
        outputs = []
        for output, type in zip(compiled.run(*workspace.arguments, *self._weights), self._types, strict=True):
            first, last = host.rows(type, start, stop) if host else (start, stop)
            values = np.asarray(output)
            outputs.append((values[: last - first] if type.batched else values).astype(type.dtype))
        compiled.idle.append(workspace)  # not if the call was interrupted, as XLA may still be reading it
        return outputs

    def run(self, feed: Any) -> dict[str, Any]:
        host, columns = None, feed.columns if type(feed) is Block else feed
        request = None if self._needs_host or type(columns) is not dict else self._gatherer.bind(columns)
        if request is None:
            host, request = self._on_host(feed)
        if self._whole and not request.size:
            raise DataError("the feed has no examples")
        pieces = [self._run_piece(feed, host, request, *piece) for piece in self._pieces(request)]
        joined = pieces[0] if len(pieces) == 1 else map(np.concatenate, zip(*pieces, strict=True))
        computed = dict(zip(self._dense.outputs, joined, strict=True))
        if host is None:
            return {shown: computed[name] for shown, name in self._outputs}
        return {
            shown: host.column(
                computed[name] if name in computed else host.values[name].copy(),
                self._plan.graph.types[name],
                0,
                request.size,
            )
            for shown, name in self._outputs
        }
