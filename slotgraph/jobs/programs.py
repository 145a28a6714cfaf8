"""A job's programs, declared from its fitted features."""

from dataclasses import dataclass

from slotgraph.executor.feed.features.fitted import FittedFeatures, Output
from slotgraph.graph import builder as sg
from slotgraph.graph.program import Program, default_main_program, program_guard
from slotgraph.jobs.config import MODELS, Job, JobError, chosen
from slotgraph.models.inputs import Field, Inputs, Outputs


def _variable(output: Output, aligned_with: sg.Variable | None = None) -> sg.Variable:
    """The default program's feed for an output of the features, declared if it is new."""
    program, type = default_main_program(), output.type
    assert type is not None
    if output.name in program and program.var(output.name).op.kind == "feed":
        return program.var(output.name)
    return sg.data(
        output.name, type.shape, type.dtype, int(type.sequence is not None), aligned_with=aligned_with
    )


def _with_role(features: FittedFeatures, role: str) -> list[sg.Variable]:
    return [_variable(output) for output in features.outputs if output.role == role]


def _inputs(features: FittedFeatures) -> Inputs:
    weights = {output.of: output for output in features.outputs if output.role == "id_weights"}
    fields = []
    for output in (output for output in features.outputs if output.role == "ids"):
        if output.rows is None:
            raise JobError(f"the feature {output.name!r} needs `rows`, the size of its table")
        ids = _variable(output)
        own_weights = _variable(weights[output.name], ids) if output.name in weights else None
        fields.append(Field(ids, output.rows, output.table or output.name, own_weights))
    labels, weight = _with_role(features, "label"), _with_role(features, "sample_weight")
    if len(labels) != 1:
        raise JobError(f"the model predicts one label, and the job has {len(labels)}; name it with --label")
    _with_role(features, "group")  # declared before the model can take its name
    return Inputs(fields, _with_role(features, "dense"), labels[0], weight[0] if weight else None)


@dataclass(frozen=True)
class TrainingProgram:
    main: Program
    startup: Program
    outputs: Outputs


def training_program(job: Job, features: FittedFeatures) -> TrainingProgram:
    build, options = chosen("model", job.model, MODELS)
    if job.matches_texts and not features.spec.group:
        raise JobError(
            "a matching model ranks the titles of each query; name their group column with --group"
        )
    main, startup = Program(), Program()
    main.random_seed = job.seed
    with program_guard(main, startup):
        outputs = build(_inputs(features), **options)
        job.make_optimizer().minimize(outputs.loss)
    return TrainingProgram(main, startup, outputs)


def evaluation_program(
    program: Program, score: sg.Variable, features: FittedFeatures, *, probability: bool
) -> tuple[Program, dict[str, str]]:
    """A test clone with metrics, and their variables' names by metric. The first decides which is best."""
    clone, metrics = program.clone(for_test=True), {}
    with program_guard(clone, program.startup or Program()):
        (label,) = _with_role(features, "label")
        weight, group = (next(iter(_with_role(features, role)), None) for role in ("sample_weight", "group"))
        if probability:
            metrics["auc"] = sg.metrics.auc(score, label, weight=weight)
            metrics["log_loss"] = sg.metrics.log_loss(score, label, weight=weight)
        if group is not None:
            metrics["map"] = sg.metrics.mean_average_precision(score, label, group)
    return clone, {name: variable.name for name, variable in metrics.items()}
