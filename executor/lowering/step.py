"""One step as a JAX function: pull rows, run and differentiate the dense ops, push the updates."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.executor.distributed.mesh import AXIS, REPLICATED, SHARDED
from slotgraph.executor.kernels import Bags, Kernels, Repeats, RowGradients, RowTerms, Runs
from slotgraph.executor.kernels.segments import deduplicate
from slotgraph.executor.lowering.backend import JaxBackend
from slotgraph.executor.lowering.split_backend import SplitBackend, share_of_batch
from slotgraph.executor.lowering.updates import Arrays, Updater, smoothed_steps
from slotgraph.graph.backend import Segments
from slotgraph.graph.plans.buffers import COUNTS, GLOBAL_STEP, TOTALS
from slotgraph.graph.plans.step import GroupPlan, Pull, StepPlan, axis_of
from slotgraph.graph.smoothing import Smoothing


def _exchanged(rows: Array) -> Array:
    """Sends block n of each device's rows to device n, in an all-to-all."""
    return jax.lax.all_to_all(rows, AXIS, 0, 0, tiled=True)


class StepTrace:
    """One device's work in a step. It runs on traced arrays to compile, or on real ones to find a NaN."""

    def __init__(self, plan: StepPlan, kernels: Kernels, state: Arrays, inputs: Arrays) -> None:
        self.plan, self.kernels, self.state, self.inputs = plan, kernels, state, dict(inputs)
        self.counts = dict(zip(plan.counted_axes, inputs[COUNTS], strict=True))
        self.runs: dict[GroupPlan, Runs] = {}
        for group in plan.groups:
            if group.differentiated and group.deduplicates_on_device:
                self._deduplicate(group)
        segments = {
            name: Segments(inputs[f"{name}@offsets"], inputs[f"{name}@owners"]) for name in plan.sequences
        }
        self.backend = (
            SplitBackend(segments, self.counts, plan, kernels, inputs[TOTALS])
            if plan.split
            else JaxBackend(segments, self.counts, plan.graph.seed, kernels, plan.product_dtype)
        )
        self.values = {name: inputs[name] for name in plan.transfers} | state
        if plan.global_step:
            self.values[plan.global_step] = inputs[GLOBAL_STEP]

    def _deduplicate(self, group: GroupPlan) -> None:
        """Adds the inputs that the host otherwise gives: unique rows, and each id's position among them."""
        lookups = [self.bags(group, pull) for pull in group.differentiated]
        rows = jnp.concatenate([bags.rows for bags in lookups])
        is_real = jnp.concatenate([bags.is_real() for bags in lookups])
        unique, self.counts[group.unique_rows_axis], positions, self.runs[group] = deduplicate(
            rows, is_real, group.group.shard_rows
        )
        self.inputs[group.input("touched")] = unique
        own = jax.lax.split(positions, [len(bags.rows) for bags in lookups])
        self.inputs.update(zip((pull.input("positions") for pull in group.differentiated), own, strict=True))

    @property
    def share(self) -> Array | float:
        """The fraction of the batch's examples that are in this micro-batch."""
        return share_of_batch(self.inputs[TOTALS]) if self.plan.microbatches > 1 else 1.0

    def bags(self, group: GroupPlan, pull: Pull, rows: str = "rows") -> Bags:
        own = (self.inputs[pull.input(rows)], self.inputs[pull.input("offsets")])
        return Bags(
            *own, self.inputs.get(pull.input("weights")), pull.is_one_id_each and not group.group.mapped
        )

    def exchanged_bags(self, group: GroupPlan, way: str) -> Bags:
        return Bags(self.inputs[group.input(f"{way}@rows")], self.inputs[group.input(f"{way}@offsets")], None)

    def _decays(self, table: Array, rows: Array, stamp_column: int, smoothing: Smoothing) -> Array:
        return self.kernels.decays(
            table, rows, stamp_column, smoothing, smoothed_steps(smoothing, self.inputs)
        )

    def _in_float32(self, group: GroupPlan, bags: Bags, pull: Pull | None = None) -> tuple[Array, Bags]:
        """Returns the table and the bags or, for bfloat16, a float32 copy of their rows and bags into it."""
        table, halving = self.state[group.name], group.group.halving
        if not halving:
            return table, bags
        if pull and pull.differentiated:  # the same copy that the update changes
            touched = self.inputs[group.input("touched")], self.counts[group.unique_rows_axis]
            return self.kernels.widen(table, *touched, halving), self.bags(group, pull, "positions")
        copy = self.kernels.widen(table, bags.rows, bags.offsets[-1], halving)
        return copy, bags._replace(rows=jnp.arange(len(copy)))

    def fetch_rows(self) -> Arrays:
        """Fetches the distinct rows that this device reads from their owners, for each sharded group."""
        fetched = {}
        for group in (group for group in self.plan.groups if group.group.sharded):
            table, served = self._in_float32(group, self.exchanged_bags(group, "served"))
            count, (first, span) = len(served.rows), group.pulled_span
            (rows,) = self.kernels.pull(table, served, jnp.int32(count), [first], [(count, 1, span)])
            # A bag is empty where the id has no row.
            rows, places = rows.reshape(count, span), served.rows.at[served.offsets[:-1]].get(mode="clip")
            for column, width in group.gradient_parts.items():
                if decay := group.decaying.get(column):
                    own = slice(column - first, column - first + width)
                    rows = rows.at[:, own].multiply(self._decays(table, places, *decay)[:, None])
            fetched[group.name] = _exchanged(rows)
        return fetched

    def pull(self, fetched: Arrays) -> None:
        for group in self.plan.groups:
            first = group.pulled_span[0] if group.name in fetched else 0
            decaying = {} if group.name in fetched else group.decaying
            for pull in group.pulls:
                count, decays = self.counts[axis_of(pull.op.type)], list(map(decaying.get, pull.columns))
                plain = self.bags(group, pull)
                table, plain = (
                    (fetched[group.name], plain)
                    if group.name in fetched
                    else self._in_float32(group, plain, pull)
                )
                for decay in dict.fromkeys(decays):
                    bags, own = plain, [at for at, each in enumerate(decays) if each == decay]
                    if decay:
                        left = self._decays(table, bags.rows, *decay)
                        bags = bags._replace(weights=left if bags.weights is None else left * bags.weights)
                    rows = (len(bags.offsets) - 1) // pull.op.type.shape[1]
                    shapes = [(rows, *pull.op.types[at].shape[1:]) for at in own]
                    vectors = self.kernels.pull(
                        table, bags, count, [pull.columns[at] - first for at in own], shapes
                    )
                    self.values.update(zip((pull.op.outputs[at] for at in own), vectors, strict=True))
                if pull.differentiated and pull.is_one_id_each and not group.group.sharded:
                    self.backend.repeats |= dict.fromkeys(pull.op.outputs, self._repeats(group, pull))

    def _repeats(self, group: GroupPlan, pull: Pull) -> Repeats:
        positions, offsets, *_ = self.bags(group, pull, "positions")
        if group.group.mapped:  # an id without a row has left its bag empty
            positions = jnp.where(offsets[1:] > offsets[:-1], positions.at[offsets[:-1]].get(mode="clip"), -1)
        fields, distinct = pull.op.type.shape[1], self.counts[group.unique_rows_axis]
        return Repeats(positions[: len(offsets) - 1].reshape(-1, fields), distinct)

    def dense(self, leaves: Arrays) -> Arrays:
        """Runs the dense ops, and returns the values by name.

        A leaf replaces the value of its name, or is a zero that is added to a watched value.
        """
        values = self.values | leaves
        for op in self.kernels.fused(self.plan.dense_ops, self.plan.graph):
            values |= self.backend.evaluate(op, self.plan.graph.types, values)
            if op.kind == "watch" and op.output in leaves:
                values[op.output] += leaves[op.output]
        return values

    def leaves(self, others: Iterable[str] = ()) -> Arrays:
        """Returns the values to differentiate the loss by: parameters, and pulled and watched values."""
        plan = self.plan
        wanted = [*plan.dense_updates, *plan.learned_vectors, *plan.dense_gradients.values(), *others]
        leaves = {name: self.values[name] for name in wanted if name in self.values}
        if watched := set(wanted) - leaves.keys():
            shapes = jax.eval_shape(self.dense, {})
            leaves |= {name: jnp.zeros_like(shapes[name]) for name in watched}
        return leaves

    @property
    def loss_cotangent(self) -> Array | float:
        """This part's weight in the loss. The devices divide it, since their gradients are summed."""
        return self.share / self.plan.devices

    def forward_and_backward(self) -> Arrays:
        """Computes the dense values, and returns the leaves' gradients."""
        loss = self.plan.loss
        if loss is None:
            self.values = self.dense({})
            return {}

        def loss_and_values(leaves: Arrays) -> tuple[Array, Arrays]:
            values = self.dense(leaves)
            return values[loss].reshape(()) * self.loss_cotangent, values

        gradients, self.values = jax.grad(loss_and_values, has_aux=True)(self.leaves())
        return gradients

    def everyones(self, name: str, value: Array) -> Array:
        """Returns an output as the host reads it: gathered or summed, so that every device has the same."""
        plan = self.plan
        if plan.devices == 1:
            return value
        if plan.graph.types[name].batched:
            return jax.lax.all_gather(value, AXIS, tiled=True)
        return jax.lax.psum(value, AXIS) if name in plan.dense_gradients else value

    def value_outputs(self) -> Arrays:
        names = (name for name in self.plan.outputs if self.plan.graph.producers[name].kind != "gradient")
        return {name: self.everyones(name, self.values[name]) for name in names}


def _summed(gradients: RowGradients) -> Array:
    assert not isinstance(gradients.rows, RowTerms)
    return gradients.rows


class Gradients(NamedTuple):
    """A whole batch's gradients: of the dense parameters, and of each group's unique rows."""

    dense: Arrays
    rows: dict[str, RowGradients]

    def table_outputs(self, plan: StepPlan) -> Arrays:
        outputs = {}
        for name in (name for name in plan.outputs if name in plan.table_gradients):
            place, group = plan.layout[plan.table_gradients[name]], plan.touching[plan.table_gradients[name]]
            rows = _summed(self.rows[group.name])[:, group.gradient_columns[place.column] :][:, : place.width]
            outputs[name] = jax.lax.all_gather(rows, AXIS, tiled=True) if group.group.sharded else rows
        return outputs


def _row_gradients(group: GroupPlan, parts: Sequence[tuple[StepTrace, Arrays]]) -> RowGradients:
    """Sums the gradients of a group's rows on this device. In a sharded group, they are the rows it owns."""
    trace, sharded, widths = parts[0][0], group.group.sharded, list(group.gradient_parts.values())
    pulls: list[tuple[Bags, Sequence[Array | None]]] = []
    for part, gradients in parts:
        for pull in group.differentiated:
            outputs = dict(zip(pull.columns, pull.op.outputs, strict=True))
            cotangents = [
                gradients[outputs[column]] if column in outputs else None for column in group.gradient_parts
            ]
            pulls.append((part.bags(group, pull, "rows" if sharded else "positions"), cotangents))
    if sharded:
        returned = trace.exchanged_bags(group, "returned")
        count = len(returned.rows)
        sent, _ = trace.kernels.row_gradients(RowTerms(pulls, jnp.int32(count), count, widths), squared=False)
        # Only clipping and fetches need each table's own columns.
        widths = [sum(widths)] if trace.plan.only_pushes(group) else widths
        pulls = [(returned, jax.lax.split(_exchanged(sent), widths, 1))]
    capacity = len(trace.inputs[group.input("touched")])
    terms = RowTerms(pulls, trace.counts[group.unique_rows_axis], capacity, widths, trace.runs.get(group))
    if trace.plan.only_pushes(group):
        rows, squares = trace.kernels.gradients_to_push(terms)
        return RowGradients(rows, jnp.broadcast_to(squares, len(group.gradient_parts)))
    return RowGradients(*trace.kernels.row_gradients(terms))


def _summed_over_devices(arrays: Mapping[str, Array]) -> Arrays:
    """Sums each array over the devices, in a single all-reduce."""
    if not arrays:
        return {}
    total = jax.lax.psum(jnp.concatenate([array.ravel() for array in arrays.values()]), AXIS)
    pieces = jax.lax.split(total, [array.size for array in arrays.values()])
    return {name: piece.reshape(arrays[name].shape) for name, piece in zip(arrays, pieces, strict=True)}


def sum_gradients(dense: Arrays, parts: Sequence[tuple[StepTrace, Arrays]]) -> Gradients:
    """Sums the gradients over all devices. `parts` has each micro-batch's gradients of its pulled vectors."""
    trace = parts[0][0]
    groups = [group for group in trace.plan.groups if group.differentiated]
    rows = {group.name: _row_gradients(group, parts) for group in groups}
    if trace.plan.devices == 1:
        return Gradients(dense, rows)
    partial = dict(dense)
    for group in groups:
        own, count = rows[group.name], trace.counts[group.unique_rows_axis]
        if group.group.sharded:
            partial[group.name] = own.squares
        else:
            partial[group.name] = jnp.where(jnp.arange(len(_summed(own)))[:, None] < count, _summed(own), 0)
    total = _summed_over_devices(partial)
    for group in groups:
        summed = total.pop(group.name)
        if group.group.sharded:
            rows[group.name] = RowGradients(rows[group.name].rows, summed)
        else:
            tables = jax.lax.split(summed, list(group.gradient_parts.values()), 1)
            rows[group.name] = RowGradients(summed, jnp.stack([jnp.sum(each * each) for each in tables]))
    return Gradients(total, rows)


def lower_step(plan: StepPlan, kernels: Kernels) -> Callable[..., tuple[Arrays, Arrays, Array]]:
    """Returns one step as a JAX function.

    It maps `(state to update, state to read, inputs, all_finite, publish)` to the new state, the outputs and
    the new `all_finite`, which passes through `publish` with the outputs. Once that flag is false it stays
    so, and no step changes anything.
    """

    def step(
        updated: Arrays, read: Arrays, inputs: Arrays, all_finite: Array, publish: Callable[..., Array]
    ) -> tuple[Arrays, Arrays, Array]:
        trace = StepTrace(plan, kernels, updated | read, inputs)
        trace.pull(trace.fetch_rows())
        leaves = trace.forward_and_backward()
        gradients = sum_gradients({name: leaves[name] for name in plan.dense_updates}, [(trace, leaves)])
        updater = Updater(plan, kernels, trace.state, trace.inputs, trace.counts)
        norms = updater.squared_norms(*gradients)
        guarded = [*plan.assignments.values(), *(op.inputs[0] for op in plan.graph.of_kind("optimize"))]
        for value in [norms, *(trace.values[name] for name in guarded)]:
            all_finite &= jnp.isfinite(value).all()
        # The update already waits for the other lookups, since `all_finite` depends on the loss.
        reads = {}
        for group in plan.groups:
            pulls = [pull for pull in group.pulls if not pull.differentiated]
            reads[group.name] = [trace.values[name] for pull in pulls for name in pull.op.outputs]
        assigned = {name: trace.values[value] for name, value in plan.assignments.items()}
        outputs = trace.value_outputs() | gradients.table_outputs(plan)
        for name, target in plan.dense_gradients.items():
            outputs[name] = trace.everyones(name, leaves[target])
        all_finite = publish(inputs, outputs, all_finite)
        return updater.apply(*gradients, assigned, norms, all_finite, reads), outputs, all_finite

    return step


def state_specs(plan: StepPlan, *, written: bool) -> dict[str, Any]:
    specs = dict.fromkeys(plan.dense_state, REPLICATED) | {group.name: SHARDED for group in plan.groups}
    return {name: spec for name, spec in specs.items() if (name in plan.written) == written}
