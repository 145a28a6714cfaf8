"""Lowers one pipeline stage to XLA programs: forward, backward, gradient reduction, and update."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.executor.distributed.mesh import REPLICATED, SHARDED, Mesh
from slotgraph.executor.kernels import Kernels
from slotgraph.executor.lowering.packing import Packing
from slotgraph.executor.lowering.step import Gradients, StepTrace, state_specs, sum_gradients
from slotgraph.executor.lowering.updates import Arrays, Updater
from slotgraph.executor.lowering.xla_options import compiler_options
from slotgraph.graph.plans.buffers import Capacities
from slotgraph.graph.plans.stages import StagePlan

_OWN = "own"  # the spec of a value that differs between replicas, and passes from one program to another


class StagePrograms:
    """One stage's XLA programs. Each is compiled when it is first called."""

    def __init__(
        self, stage: StagePlan, mesh: Mesh, kernels: Kernels, capacities: Capacities, packing: Packing
    ) -> None:
        self._stage, self._plan, self._mesh, self._kernels = stage, stage.step, mesh, kernels
        self._options = compiler_options(stage.step, capacities, mesh.platform)
        self._packing = packing
        updated = state_specs(stage.step, written=True)
        read = state_specs(stage.step, written=False)
        state = updated | read
        self.fetch_rows = self._program(self._fetch_rows, (state, SHARDED), (_OWN,))
        self.forward = self._program(
            self._forward, (state, SHARDED, _OWN, _OWN), (_OWN, REPLICATED, _OWN, _OWN)
        )
        self.zeros = self._program(self._zeros, (state,), (_OWN,))
        self.backward = self._program(
            self._backward, (state, SHARDED, _OWN, _OWN, _OWN), (_OWN, _OWN, _OWN, REPLICATED), 4
        )
        self.reduce = self._program(self._reduce, (SHARDED, _OWN, _OWN, _OWN), (_OWN, REPLICATED, REPLICATED))
        self.apply = self._program(
            self._apply, (updated, SHARDED, _OWN, REPLICATED, REPLICATED), (updated,), 0
        )

    def _program(
        self, function: Callable[..., Any], arguments: Sequence[Any], results: Sequence[Any], *donated: int
    ) -> Callable[..., Any]:
        def changed(
            values: Sequence[Any], specs: Sequence[Any], change: Callable[[Any], Any]
        ) -> tuple[Any, ...]:
            pairs = zip(values, specs, strict=True)
            return tuple(
                jax.tree.map(change, value) if spec is _OWN and self._mesh.size > 1 else value
                for value, spec in pairs
            )

        def on_one_replica(*values: Any) -> tuple[Any, ...]:
            with jax.default_matmul_precision("highest"):
                return changed(
                    function(*changed(values, arguments, lambda x: x[0])), results, lambda x: x[None]
                )

        specs = (tuple(SHARDED if spec is _OWN else spec for spec in each) for each in (arguments, results))
        on_its_device = self._mesh.sharding(REPLICATED) if self._mesh.size == 1 else None
        mapped, options = self._mesh.mapped(on_one_replica, *specs), self._options
        return jax.jit(mapped, donate_argnums=donated, out_shardings=on_its_device, compiler_options=options)

    def _trace(self, state: Arrays, packed: Array) -> StepTrace:
        inputs = self._packing.unpack(packed, jnp.int32(0), self._kernels)
        return StepTrace(self._plan, self._kernels, state, inputs)

    def _fetch_rows(self, state: Arrays, packed: Array) -> tuple[Arrays]:
        return (self._trace(state, packed).fetch_rows(),)

    def _forward(self, state: Arrays, packed: Array, fetched: Arrays, received: Arrays) -> tuple[Any, ...]:
        """Runs the forward pass of one micro-batch.

        Returns the activations to send, the outputs, the backward pass's residuals, and the values that must
        be finite for the update.
        """
        stage, plan, trace = self._stage, self._plan, self._trace(state, packed)
        trace.values |= received
        trace.pull(fetched)
        loss = [plan.loss] if plan.loss and stage.has_loss else []

        def differentiable(leaves: Arrays) -> tuple[tuple[Arrays, list[Array]], Arrays]:
            values = trace.dense(leaves)
            sent = {name: values[name] for name in stage.sends if name in stage.returned}
            return (sent, [values[name].reshape(()) for name in loss]), values

        kept = []
        if plan.loss is None:
            trace.values = trace.dense({})
        else:
            leaves = trace.leaves(stage.returned & received.keys())
            _, pull_back, trace.values = jax.vjp(differentiable, leaves, has_aux=True)
            residuals, self._pull_back = jax.tree.flatten(pull_back)
            # The backward pass is given the weights again, rather than a copy for each micro-batch.
            names = {id(array): name for name, array in state.items()}
            self._residuals = [names.get(id(each)) for each in residuals]
            kept = [each for each in residuals if id(each) not in names]
        assigned = {name: trace.share * trace.values[value] for name, value in plan.assignments.items()}
        checked = assigned, [trace.values[name] for name in loss if plan.graph.of_kind("optimize")]
        return {name: trace.values[name] for name in stage.sends}, trace.value_outputs(), kept, checked

    def _zeros(self, state: Arrays) -> tuple[Arrays]:
        return ({name: jnp.zeros_like(state[name]) for name in self._plan.dense_updates},)

    def _backward(
        self,
        state: Arrays,
        packed: Array,
        kept: list[Array],
        cotangents: dict[str, list[Array]],
        sums: Arrays,
    ) -> tuple[Arrays, ...]:
        """Runs the backward pass of one micro-batch.

        Returns four sets of gradients: those to send to earlier stages, the parameters' running sums, the
        pulled vectors', and the fetched ones.
        """
        stage, plan, trace, remaining = self._stage, self._plan, self._trace(state, packed), iter(kept)
        residuals = [next(remaining) if name is None else state[name] for name in self._residuals]
        given = {name: sum(each[1:], each[0]) for name, each in cotangents.items()}
        loss = [jnp.asarray(trace.loss_cotangent, jnp.float32)] if stage.has_loss else []
        (gradients,) = jax.tree.unflatten(self._pull_back, residuals)((given, loss))
        return (
            {name: gradients[name] for name in stage.returned & stage.receives.keys()},
            {name: total + gradients[name] for name, total in sums.items()},
            {name: gradients[name] for name in plan.learned_vectors},
            {name: trace.everyones(name, gradients[target]) for name, target in plan.dense_gradients.items()},
        )

    def _reduce(
        self,
        packed: list[Array],
        sums: Arrays,
        vectors: list[Arrays],
        checked: list[tuple[Arrays, list[Array]]],
    ) -> tuple[Any, ...]:
        """Sums the gradients over micro-batches and devices.

        Returns the changes to apply; the squared gradient norms, and whether all else is finite; and the
        fetched row gradients.
        """
        traces = [self._trace({}, each) for each in packed]
        gradients = sum_gradients(sums, list(zip(traces, vectors, strict=True)))
        updater = Updater(self._plan, self._kernels, {}, traces[0].inputs, traces[0].counts)
        norms = updater.squared_norms(*gradients)
        assigned = {name: sum(each[name] for each, _ in checked) for name in self._plan.assignments}
        finite = jnp.array([True, *(jnp.isfinite(each).all() for each in jax.tree.leaves(checked))]).all()
        return (gradients, assigned), (norms, finite), gradients.table_outputs(self._plan)

    def _apply(
        self, state: Arrays, packed: Array, changes: tuple[Gradients, Arrays], norms: Array, all_finite: Array
    ) -> tuple[Arrays]:
        trace, (gradients, assigned) = self._trace({}, packed), changes
        updater = Updater(self._plan, self._kernels, state, trace.inputs, trace.counts)
        return (updater.apply(*gradients, assigned, norms, all_finite, {}),)
