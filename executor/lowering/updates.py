"""The end of a step, which applies a whole batch's gradients to the state."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from slotgraph.executor.kernels import (
    CatchUp,
    DenseUpdate,
    Kernels,
    PartUpdate,
    RowGradients,
    RowTerms,
    RuleAtStep,
)
from slotgraph.graph.ir import Op
from slotgraph.graph.ops.training import Update
from slotgraph.graph.plans.buffers import GLOBAL_STEP
from slotgraph.graph.plans.step import GroupPlan, StepPlan
from slotgraph.graph.schedules import Schedule
from slotgraph.graph.smoothing import AVERAGE, STAMP, Smoothing

Arrays = dict[str, Array]
Scales = Mapping[Op, Array | float]  # what clipping multiplies each optimizer's gradients by


def _clip_scale(optimizer: Op, squared_norm: Array) -> Array | float:
    clip = optimizer.attrs["clip"]
    return 1.0 if clip is None else clip.clip_norm / jnp.maximum(jnp.sqrt(squared_norm), clip.clip_norm)


def smoothed_steps(smoothing: Smoothing, inputs: Arrays) -> Array:
    """Returns the number of steps since smoothing began, not counting this one."""
    return inputs[GLOBAL_STEP][0].astype(jnp.int32) - smoothing.first_step


class Updater:
    """Clips one step's gradients, and applies them to dense parameters and tables."""

    def __init__(
        self, plan: StepPlan, kernels: Kernels, state: Arrays, inputs: Arrays, counts: Arrays
    ) -> None:
        self._plan, self._kernels, self._state = plan, kernels, state
        self._inputs, self._counts = inputs, counts

    def squared_norms(self, gradients: Arrays, rows: Mapping[str, RowGradients]) -> Array:
        """Returns each optimizer's squared gradient norm.

        It is finite only if all the optimizer's gradients are. It need only be exact if the optimizer clips
        them.
        """
        plan, dense = self._plan, self._plan.dense_updates
        sums = self._kernels.sums_of_squares([gradients[name] for name in dense])
        squares = list(zip(dense.values(), sums, strict=True))
        for group in plan.groups:
            for table, update in group.trained.items():
                part = list(group.gradient_parts).index(plan.layout[table].column)
                squares.append((update, rows[group.name].squares[part]))
        norms = [
            sum((square for update, square in squares if update.optimizer is optimizer), jnp.float32(0))
            for optimizer in plan.graph.of_kind("optimize")
        ]
        # Never empty: JAX 0.11's compiler crashes on an unused constant of size 0 under shard_map.
        return jnp.array(norms or [0], jnp.float32)

    def _rule(self, update: Update, scales: Scales) -> RuleAtStep:
        steps, rate = self._inputs[GLOBAL_STEP][0].astype(jnp.int32), update.optimizer.attrs["learning_rate"]
        if isinstance(rate, Schedule):
            import optax

            rate = rate.build(optax)(steps)
        coefficients = update.rule.coefficients(
            jnp, rate * update.rate_multiplier, (steps + 1).astype(jnp.float32)
        )
        # In geo training, a worker's loss is a mean over its share of the batch. An adaptive rule's epsilon
        # and accumulators are meant for the whole batch, so the gradient is scaled down.
        share = 1 / self._plan.copies if update.rule.is_adaptive else 1
        scale = scales[update.optimizer] if share == 1 else share * scales[update.optimizer]
        return RuleAtStep(update.rule, scale, share * update.l2, coefficients)

    def _dense(self, gradients: Arrays, scales: Scales, all_finite: Array) -> Arrays:
        names, updates = [], []
        for name, update in self._plan.dense_updates.items():
            own = [name, *update.slot_types(name, self._plan.graph.types[name])]
            names += own
            state = [self._state[each] for each in own]
            updates.append(
                DenseUpdate(self._rule(update, scales), gradients[name], state, update.smoothing.momentum)
            )
        return dict(zip(names, self._kernels.update_dense(updates, all_finite), strict=True))

    def _catch_up(self, table: str, update: Update) -> CatchUp | None:
        if not update.is_lazy:
            return None
        layout, smoothing = self._plan.layout, update.smoothing
        average = layout[table + AVERAGE].column if smoothing.momentum else None
        return CatchUp(
            smoothing, smoothed_steps(smoothing, self._inputs) + 1, layout[table + STAMP].column, average
        )

    def _push(
        self,
        group: GroupPlan,
        gradients: Array | RowTerms,
        scales: Scales,
        all_finite: Array,
        reads: Sequence[Array],
    ) -> Array:
        layout, parts = self._plan.layout, []
        for name, update in group.trained.items():
            place = layout[name]
            slots = tuple(layout[slot].column for slot in update.rule_slots(name))
            where = (place.column, place.width, group.gradient_columns[place.column], slots)
            parts.append(PartUpdate(self._rule(update, scales), *where, self._catch_up(name, update)))
        count = jnp.where(all_finite, self._counts[group.unique_rows_axis], 0)
        table = self._state[group.name]
        unique_rows = self._inputs[group.input("touched")]
        kernels = self._kernels
        if not (halving := group.group.halving):
            return kernels.push(table, unique_rows, count, gradients, parts, reads)
        copy = kernels.widen(table, unique_rows, self._counts[group.unique_rows_axis], halving)
        copy = kernels.push(copy, jnp.arange(len(copy)), count, gradients, parts, reads)
        return kernels.narrow(table, unique_rows, count, copy, self._inputs[GLOBAL_STEP][0], halving)

    def apply(
        self,
        gradients: Arrays,
        rows: Mapping[str, RowGradients],
        assigned: Arrays,
        squared_norms: Array,
        all_finite: Array,
        reads: Mapping[str, Sequence[Array]],
    ) -> Arrays:
        """Returns the updated state, which is unchanged unless `all_finite`.

        A group's update waits until its `reads` have been computed.
        """
        optimizers = self._plan.graph.of_kind("optimize")
        scales = {each: _clip_scale(each, squared_norms[at]) for at, each in enumerate(optimizers)}
        new = {name: jnp.where(all_finite, value, self._state[name]) for name, value in assigned.items()}
        for group in (group for group in self._plan.groups if group.trained):
            new[group.name] = self._push(
                group, rows[group.name].rows, scales, all_finite, reads.get(group.name, ())
            )
        return new | self._dense(gradients, scales, all_finite)
