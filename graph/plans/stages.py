"""A pipeline's plan: the devices that it needs, each stage's share of a step, and the order of work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from slotgraph.graph.analysis import reaching
from slotgraph.graph.ir import Op, Stage
from slotgraph.graph.plans.step import StepPlan


class StagePlan(NamedTuple):
    """One stage's step, with the values that it receives from earlier stages and sends to later ones."""

    step: StepPlan
    receives: dict[str, int]  # each with the position of the stage that it comes from
    sends: tuple[str, ...]
    returned: frozenset[str]  # the received and sent values whose gradients flow back
    has_loss: bool


def _stage_of_result(plan: StepPlan, name: str) -> Stage | None:
    op = plan.graph.producers[name]
    return plan.graph.producers[op.inputs[1]].stage if op.kind == "gradient" else op.stage


def plan_stages(plan: StepPlan) -> list[StagePlan]:
    graph = plan.graph
    stages = sorted({op.stage for op in graph.ops if op.stage}) or [Stage(0, 0)]
    reached, dense = reaching(graph, plan.loss), set(plan.dense_ops)
    results = {name: _stage_of_result(plan, name) or stages[-1] for name in plan.computed}

    def share(stage: Stage) -> tuple[StepPlan, dict[str, int]]:
        def own(op: Op) -> bool:
            return op in dense and op.stage in (stage, None)

        computed = tuple(name for name in results if results[name] == stage)
        roots = [name for op in dense if op.stage == stage for name in op.outputs]
        roots += [op.inputs[1] for op in graph.of_kind("assign") if op.stage == stage]
        needed = graph.ancestors([*roots, *computed], lambda op: op.inputs if own(op) else ())
        step = replace(
            plan,
            stage=stage,
            whole=plan,
            transfers=tuple(name for name in plan.transfers if name in needed),
            groups=tuple(group for group in plan.groups if group.group.stage == stage),
            dense_ops=tuple(op for op in plan.dense_ops if own(op) and not needed.isdisjoint(op.outputs)),
            computed=computed,
        )
        origins = {
            name: graph.producers[name].stage for name in sorted(needed - {*computed, *plan.transfers})
        }
        return step, {name: stages.index(at) for name, at in origins.items() if at and at != stage}

    shares = [share(stage) for stage in stages]
    loss_stage = plan.loss and graph.producers[plan.loss].stage
    plans = []
    for position, (step, receives) in enumerate(shares):
        sends = {name for _, taken in shares for name, origin in taken.items() if origin == position}
        returned = frozenset(reached & {*receives, *sends})
        plans.append(StagePlan(step, receives, tuple(sorted(sends)), returned, step.stage == loss_stage))
    return plans


class StagePass(NamedTuple):
    """One stage's forward or backward pass over one micro-batch."""

    stage: int  # a position among the stages
    microbatch: int
    backward: bool


def _own_order(stage: int, stages: int, microbatches: int, schedule: str | None) -> list[StagePass]:
    forwards = [StagePass(stage, number, False) for number in range(microbatches)]
    if schedule is None:
        return forwards
    lead = min(stages - stage if schedule == "1F1B" else microbatches, microbatches)
    order = forwards[:lead]
    for number in range(microbatches):
        order += [StagePass(stage, number, True), *forwards[lead + number : lead + number + 1]]
    return order


def schedule_rounds(stages: int, microbatches: int, schedule: str | None) -> list[list[StagePass]]:
    """Orders all stage passes into rounds, each in a later round than the pass that it waits for.

    With no schedule there is no backward pass.
    """
    waiting = [_own_order(stage, stages, microbatches, schedule)[::-1] for stage in range(stages)]
    rounds: list[list[StagePass]] = []
    done: set[StagePass | None] = {None}
    while any(waiting):
        ready = [tasks for tasks in waiting if tasks and prerequisite(tasks[-1], stages) in done]
        rounds.append([tasks.pop() for tasks in ready])
        done.update(rounds[-1])
    return rounds


def schedule_tasks(
    devices: Sequence[int | str], microbatches: int, schedule: str | None
) -> dict[int | str, list[StagePass]]:
    """Returns each device's passes, given each stage's device.

    All follow one global order, so they cannot deadlock.
    """
    tasks = [task for own in schedule_rounds(len(devices), microbatches, schedule) for task in own]
    return {device: [task for task in tasks if devices[task.stage] == device] for device in devices}


def prerequisite(task: StagePass, stages: int) -> StagePass | None:
    """Returns the neighbouring stage's pass that `task` waits for, or None.

    That pass has waited for the stages beyond it.
    """
    stage = task.stage + (1 if task.backward else -1)
    return task._replace(stage=stage) if 0 <= stage < stages else None
