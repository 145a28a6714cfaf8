"""Builds a job's training program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.graph import builder as sg
from slotgraph.graph.builder.optimizers import Optimizer, average_statistics, smoothed, trainable
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.program import Program, program_guard
from slotgraph.graph.smoothing import Smoothing
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.features.inputs import ClassShares, own_width_tables
from slotgraph.jobs.scoring.model import Prediction, Signature
from slotgraph.jobs.settings import optimizers
from slotgraph.jobs.settings.optimizers import Pace
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.settings.sections import checked_options, choice
from slotgraph.jobs.tasks.click import Task
from slotgraph.models.heads import LOSSES
from slotgraph.models.inputs import Inputs, Outputs


class TrainingProgram(NamedTuple):
    """A job's main and startup programs, with the names of the model's outputs."""

    main: Program
    startup: Program
    signature: Signature


def _outputs(plan: Settings, task: Task, inputs: Inputs) -> Outputs:
    applied = []

    def jobs_loss(*arguments: Any) -> Any:
        loss: Callable[..., Any] = choice("loss", section := plan.loss or {}, LOSSES)
        applied.append(loss)
        return loss(*arguments, **checked_options("loss", section, loss, given=3))

    options = checked_options("model", plan.model, task.model, given=1)
    try:
        outputs = task.model(replace(inputs, loss=jobs_loss if plan.loss else None), **options)
    except ProgramError as error:
        if task.is_bundled:
            raise
        # The command line leaves out the source line of an error, unless it is the user's own.
        raise ProgramError(str(error).replace("\n  at ", "\n  in the model, at ")) from error
    if not isinstance(outputs, Outputs):
        raise JobError(f"{task.name} must return sg.models.Outputs, as head() gives, not {outputs!r}")
    task.check_outputs(outputs, inputs)
    if plan.loss and not applied:
        raise JobError(f"`loss` has no effect, as {task.name} has a loss of its own and doesn't call head()")
    return outputs


def _signature(outputs: Outputs, inputs: Inputs) -> Signature:
    kinds = {each.name: each.usual_kind for each in inputs.tasks} | outputs.kinds
    scores = [
        Prediction(name, kinds.get(name, "probability"), each.name) for name, each in outputs.scores.items()
    ]
    towers = {side: vector.name for side, vector in outputs.towers.items()}
    return Signature(scores, towers, outputs.negatives, target_means.FEED in outputs.loss.program)


def signature_of(settings: Settings, task: Task, features: FittedFeatures) -> Signature:
    with program_guard(Program(), Program()):
        return _signature(_outputs(settings, task, inputs := task.inputs(settings, features, {})), inputs)


def make_optimizer(plan: Settings, pace: Pace, fields: int = 1, section: str = "optimizer") -> Optimizer:
    scale = min(1, plan.rate_fields / fields) if plan.rate_fields and fields else 1
    options = optimizers.with_defaults(section, getattr(plan, section))
    made = optimizers.optimizer(section, options, scale, plan.rate_growth, plan.schedule, pace)
    smoothing = Smoothing(plan.average, plan.table_decay, pace.first_step)
    return smoothed(made, smoothing) if plan.average or plan.table_decay else made


def _trained(plan: Settings, task: Task, features: FittedFeatures, loss: sg.Variable) -> dict[str, list[Any]]:
    """Returns the parameters that each of the job's optimizers trains."""
    frozen = []
    for output in (each for each in features.outputs if each.table and each.dim):
        vectors = plan.pretrained.get(table := str(output.table))
        if not (tables := own_width_tables(loss.program, features, table)):
            what = "`pretrained` vectors, which have" if vectors else "a `dim`, which has"
            raise JobError(f"{output.name!r} has {what} no effect: {task.name} gives it no vector")
        frozen += tables if vectors and vectors.frozen else []
    parameters = [each for each in trainable(loss) if each.name not in frozen]
    for key in ("table_optimizer", "table_decay"):
        if getattr(plan, key) and not any(each.op.kind == "table" for each in parameters):
            raise JobError(f"`{key}` has no effect, as {task.name} trains no table")
    sections: dict[str, list[Any]] = {}
    for parameter in parameters:
        is_apart = plan.table_optimizer and parameter.op.kind == "table"
        sections.setdefault("table_optimizer" if is_apart else "optimizer", []).append(parameter)
    return sections or {"optimizer": []}


def training_program(
    plan: Settings, task: Task, features: FittedFeatures, shares: ClassShares, pace: Pace
) -> TrainingProgram:
    main, startup = Program(), Program()
    main.random_seed = plan.seed
    with program_guard(main, startup):
        outputs = _outputs(plan, task, inputs := task.inputs(plan, features, shares))
        fields = len(inputs.fields) + sum(each.shape[-1] for each in inputs.dense)
        for section, parameters in _trained(plan, task, features, outputs.loss).items():
            make_optimizer(plan, pace, fields, section).minimize(outputs.loss, parameters=parameters)
        if plan.average:
            average_statistics(main, plan.average)
    return TrainingProgram(main, startup, _signature(outputs, inputs))
