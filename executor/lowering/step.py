"""One step as a JAX function: pull rows, run and differentiate the dense ops, push the updates."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp

from slotgraph.executor.lowering.backend import JaxBackend
from slotgraph.executor.lowering.kernels import Bags, DenseUpdate, Kernels, PartUpdate, RuleAtStep
from slotgraph.graph.backend import Segments
from slotgraph.graph.ir import Op
from slotgraph.graph.ops.training import Update
from slotgraph.graph.plans.buffers import CLOCK, COUNTS
from slotgraph.graph.plans.step import GroupPlan, Pull, StepPlan, axis_of
from slotgraph.graph.schedules import Schedule

Arrays = dict[str, jax.Array]
Scales = Mapping[Op, jax.Array | float]  # what clipping multiplies each optimizer's gradients by


class RowGradients(NamedTuple):
    rows: jax.Array
    columns: dict[int, int]  # where a table's gradient starts, by its column in the group
    squares: dict[int, jax.Array]  # likewise


class StepTrace:
    """The work of one step, on traced arrays when it is compiled, or on real ones to find a NaN."""

    def __init__(self, plan: StepPlan, kernels: Kernels, state: Arrays, inputs: Arrays) -> None:
        self.plan, self.kernels, self.state, self.inputs = plan, kernels, state, inputs
        self.counts = dict(zip(plan.counted_axes, inputs[COUNTS], strict=True))
        segments = {
            name: Segments(inputs[f"{name}@offsets"], inputs[f"{name}@owners"]) for name in plan.sequences
        }
        self.backend = JaxBackend(segments, self.counts, plan.graph.seed)
        self.values = {name: inputs[name] for name in plan.transfers} | state
        if plan.clock:
            self.values[plan.clock] = inputs[CLOCK]

    def _bags(self, pull: Pull, rows: str) -> Bags:
        return Bags(
            self.inputs[pull.input(rows)],
            self.inputs[pull.input("offsets")],
            self.inputs.get(pull.input("weights")),
        )

    def pull(self) -> None:
        for group in self.plan.groups:
            for pull in group.pulls:
                bags = self._bags(pull, "rows")
                rows = (len(bags.offsets) - 1) // pull.op.type.shape[1]
                shapes = [(rows, *type.item_shape) for type in pull.op.types]
                count = self.counts[axis_of(pull.op.type)]
                vectors = self.kernels.pull(self.state[group.name], bags, count, pull.columns, shapes)
                self.values.update(zip(pull.op.outputs, vectors, strict=True))

    def _dense(self, leaves: Arrays) -> Arrays:
        """Every dense value. A leaf replaces a value, or is a zero to add to a watched one."""
        values = self.values | leaves
        for op in self.plan.dense_ops:
            values |= self.backend.evaluate(op, self.plan.graph.types, values)
            if op.kind == "watch" and op.output in leaves:
                values[op.output] += leaves[op.output]
        return values

    def forward_and_backward(self) -> Arrays:
        """Compute the dense values. Returns the gradients of parameters, pulled and watched values."""
        plan, loss = self.plan, self.plan.loss
        if loss is None:
            self.values = self._dense({})
            return {}
        targets = [
            op.inputs[1] for op in plan.graph.of_kind("gradient") if op.output not in plan.table_gradients
        ]
        pulled = [name for group in plan.groups for pull in group.differentiated for name in pull.op.outputs]
        leaves = {
            name: self.values[name]
            for name in [*plan.dense_updates, *pulled, *targets]
            if name in self.values
        }
        if watched := set(targets) - leaves.keys():
            shapes = jax.eval_shape(self._dense, {})
            leaves |= {name: jnp.zeros_like(shapes[name]) for name in watched}

        def loss_and_values(leaves: Arrays) -> tuple[jax.Array, Arrays]:
            values = self._dense(leaves)
            return values[loss].reshape(()), values

        gradients, self.values = jax.grad(loss_and_values, has_aux=True)(leaves)
        return gradients

    def row_gradients(self, group: GroupPlan, gradients: Arrays) -> RowGradients:
        parts, pulls = group.gradient_parts, []
        for pull in group.differentiated:
            outputs = dict(zip(pull.columns, pull.op.outputs, strict=True))
            cotangents = [gradients[outputs[column]] if column in outputs else None for column in parts]
            pulls.append((self._bags(pull, "positions"), cotangents))
        capacity = len(self.inputs[f"{group.name}@touched"])
        rows, squares = self.kernels.row_gradients(
            pulls, self.counts[group.touched_axis], capacity, list(parts.values())
        )
        starts = accumulate(parts.values(), initial=0)
        return RowGradients(
            rows, dict(zip(parts, starts, strict=False)), dict(zip(parts, squares, strict=True))
        )

    def squared_norms(self, gradients: Arrays, rows: Mapping[str, RowGradients]) -> dict[Op, jax.Array]:
        """For each optimizer. It is finite only if all its gradients are, so it serves that check too."""
        dense = self.plan.dense_updates
        sums = self.kernels.sums_of_squares([gradients[name] for name in dense])
        squares = list(zip(dense.values(), sums, strict=True))
        for group in self.plan.groups:
            for table, update in group.trained.items():
                squares.append((update, rows[group.name].squares[self.plan.layout[table].column]))
        return {
            optimizer: sum(
                (square for update, square in squares if update.optimizer is optimizer), jnp.float32(0)
            )
            for optimizer in self.plan.graph.of_kind("optimize")
        }

    def _rule(self, update: Update, scales: Scales) -> RuleAtStep:
        steps, rate = self.inputs[CLOCK][0].astype(jnp.int32), update.optimizer.attrs["learning_rate"]
        if isinstance(rate, Schedule):
            import optax

            rate = rate.build(optax)(steps)
        coefficients = update.rule.coefficients(
            jnp, rate * update.rate_multiplier, (steps + 1).astype(jnp.float32)
        )
        return RuleAtStep(update.rule, scales[update.optimizer], update.l2, coefficients)

    def update_dense(self, gradients: Arrays, scales: Scales, healthy: jax.Array) -> Arrays:
        names, updates = [], []
        for name, update in self.plan.dense_updates.items():
            own = [name, *update.slot_types(name, self.plan.graph.types[name])]
            names += own
            updates.append(
                DenseUpdate(self._rule(update, scales), gradients[name], [self.state[each] for each in own])
            )
        assigned = {
            name: jnp.where(healthy, self.values[value], self.state[name])
            for name, value in self.plan.assignments.items()
        }
        return assigned | dict(zip(names, self.kernels.update_dense(updates, healthy), strict=True))

    def push(
        self,
        group: GroupPlan,
        gradients: RowGradients,
        scales: Scales,
        healthy: jax.Array,
    ) -> jax.Array:
        layout, parts = self.plan.layout, []
        for table, update in group.trained.items():
            place = layout[table]
            slots = tuple(
                layout[name].column for name in update.slot_types(table, self.plan.graph.types[table])
            )
            where = (place.column, place.width, gradients.columns[place.column], slots)
            parts.append(PartUpdate(self._rule(update, scales), *where))
        # The update already waits for the other lookups, since `healthy` depends on the loss.
        reads = [
            self.values[name] for pull in group.pulls if not pull.differentiated for name in pull.op.outputs
        ]
        count = jnp.where(healthy, self.counts[group.touched_axis], 0)
        touched = self.inputs[f"{group.name}@touched"]
        return self.kernels.push(self.state[group.name], touched, count, gradients.rows, parts, reads)

    def output(self, name: str, gradients: Arrays, rows: Mapping[str, RowGradients]) -> jax.Array:
        if name in self.plan.table_gradients:
            table = self.plan.table_gradients[name]
            place, found = self.plan.layout[table], rows[self.plan.touching[table].name]
            return found.rows[:, found.columns[place.column] :][:, : place.width]
        op = self.plan.graph.producers[name]
        return gradients[op.inputs[1]] if op.kind == "gradient" else self.values[name]


def _clip_scale(optimizer: Op, squared_norm: jax.Array) -> jax.Array | float:
    clip = optimizer.attrs["clip"]
    return 1.0 if clip is None else clip.clip_norm / jnp.maximum(jnp.sqrt(squared_norm), clip.clip_norm)


def lower(plan: StepPlan, kernels: Kernels) -> Callable[..., tuple[Arrays, Arrays, jax.Array]]:
    """The step: `(state to update, state to read, inputs, healthy) -> (new state, outputs, healthy)`.

    Once `healthy` is false it stays so, and no step changes anything.
    """

    def step(
        updated: Arrays, read: Arrays, inputs: Arrays, healthy: jax.Array
    ) -> tuple[Arrays, Arrays, jax.Array]:
        trace = StepTrace(plan, kernels, updated | read, inputs)
        trace.pull()
        gradients = trace.forward_and_backward()
        rows = {
            group.name: trace.row_gradients(group, gradients) for group in plan.groups if group.differentiated
        }
        norms = trace.squared_norms(gradients, rows)
        guarded = [*plan.assignments.values(), *(optimizer.inputs[0] for optimizer in norms)]
        for value in [*norms.values(), *(trace.values[name] for name in guarded)]:
            healthy &= jnp.isfinite(value).all()
        scales = {optimizer: _clip_scale(optimizer, norm) for optimizer, norm in norms.items()}
        new = trace.update_dense(gradients, scales, healthy)
        new |= {
            group.name: trace.push(group, rows[group.name], scales, healthy)
            for group in plan.groups
            if group.trained
        }
        return new, {name: trace.output(name, gradients, rows) for name in plan.outputs}, healthy

    return step
