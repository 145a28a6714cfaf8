"""Trains a program as a pipeline of stages, in micro-batches."""

from collections.abc import Sequence

from slotgraph.graph.builder.optimizers import Optimizer
from slotgraph.graph.ir import Stage
from slotgraph.graph.opdef import Role
from slotgraph.graph.passes.stages import assign_stages
from slotgraph.graph.placement import stage_on
from slotgraph.graph.program import Program, Variable, program_of, variables
from slotgraph.graph.registry import definition
from slotgraph.graph.source import fail

Cut = Variable | Sequence[Variable]


class PipelineOptimizer:
    """Trains with `optimizer`, passing each batch through the program's stages in micro-batches.

    The stages come from `device_guard`, or from `cut_list`: each entry holds the variables that end a
    stage, and what remains is the last. `place_list` then gives each stage's device.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        num_microbatches: int = 1,
        *,
        schedule: str = "1F1B",
        cut_list: Sequence[Cut] | None = None,
        place_list: Sequence[int | str] | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            fail(f"PipelineOptimizer takes an optimizer such as Adam(), not {optimizer!r}")
        if place_list is not None and (cut_list is None or len(place_list) != len(cut_list) + 1):
            fail("place_list has a device for each stage, so it needs a cut_list with one entry fewer")
        self._optimizer, self._attrs = optimizer, {"microbatches": num_microbatches, "schedule": schedule}
        self._cuts = [[cut] if isinstance(cut, Variable) else list(cut) for cut in cut_list or []]
        devices = place_list or range(len(self._cuts) + 1)
        self._stages = [stage_on(device, number) for number, device in enumerate(devices)] if cut_list else []

    def minimize(
        self, loss: Variable, *, parameters: Sequence[Variable | str] | None = None
    ) -> list[Variable]:
        """Calls the wrapped optimizer's `minimize`. Weights are updated once a batch, not per micro-batch."""
        program = program_of(*variables("minimize", loss))
        earlier = program.graph.of_kind("pipeline")
        if earlier and (dict(earlier[0].attrs) != self._attrs or self._stages):
            fail(f"the program already has a pipeline, from {earlier[0].source}")
        if self._stages:
            program.place(self._placement(program))
        assign_stages(program.graph)  # so that an impossible cut is refused at this line
        if not earlier:
            program.append("pipeline", **self._attrs)
        return self._optimizer.minimize(loss, parameters=parameters)

    def _placement(self, program: Program) -> dict[str, Stage]:
        graph = program.graph
        if any(op.stage for op in graph.ops):
            fail("the program has device_guard blocks; use those or cut_list, not both")
        computed = [op for op in graph.ops if op.inputs and definition(op.kind).role is not Role.EFFECT]
        placed: dict[str, Stage] = {}
        for number, (cut, stage) in enumerate(zip(self._cuts, self._stages, strict=False)):
            for variable in variables("cut_list", *cut):
                if not program.holds(variable):
                    fail(f"cut_list: {variable.name!r} belongs to another program")
            before = graph.ancestors(variable.name for variable in cut)
            own = [op.output for op in computed if op.output not in placed and before & set(op.outputs)]
            if not own:
                names = ", ".join(repr(variable.name) for variable in cut)
                fail(f"cut_list: stage {number} would be empty; it has nothing to do for [{names}]")
            placed |= dict.fromkeys(own, stage)
        return {op.output: self._stages[-1] for op in computed} | placed
