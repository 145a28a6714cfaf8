"""A job's programs, declared from its fitted features."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slotgraph.executor.data.features.encoders import signed_log
from slotgraph.executor.data.features.fitted import FittedFeatures, Output
from slotgraph.graph import builder as sg
from slotgraph.graph.builder.optimizers import average_statistics, trainable
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.program import Program, default_main_program, program_guard
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.scoring.measures import CLASS_MEASURES, Column, measure
from slotgraph.jobs.settings.model_sources import MODELS
from slotgraph.jobs.settings.schema import GROWTH_KEYS, Job, Pace
from slotgraph.jobs.settings.values import TargetMean
from slotgraph.jobs.tasks.catalogue import catalogue, outputs_by_side
from slotgraph.models.inputs import Field, Inputs, Outputs, Task

_NUMBERS_DEVIATION = 0.4  # larger inputs swamp the ids' vectors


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


def _only(features: FittedFeatures, role: str) -> sg.Variable | None:
    return next(iter(_with_role(features, role)), None)


def _tasks(features: FittedFeatures, negatives_kept: float) -> list[Task]:
    tasks = [
        Task(_variable(output), output.moments, classes=output.classes)
        for output in features.outputs
        if output.role == "label"
    ]
    if not tasks:
        raise JobError("the job has no label; name it with --label")
    if negatives_kept < 1 and not tasks[0].is_binary:
        kind = "is a number" if tasks[0].moments else "has several classes"
        raise JobError(f"`negatives_kept` needs a label of 0 or 1, but {tasks[0].name!r} {kind}")
    return [replace(tasks[0], negatives_kept=negatives_kept), *tasks[1:]]


def _log_middles(boundaries: np.ndarray) -> np.ndarray:
    """For each bucket, its middle on a logarithmic scale, standardised. A missing value's comes first."""
    edges = signed_log(boundaries[np.isfinite(boundaries)].astype(float))
    if len(edges) < max(len(boundaries), 2):
        edges = np.arange(max(len(boundaries), 1), dtype=float)
    usual = np.ptp(edges) / (len(edges) - 1) if np.ptp(edges) else 1
    edges = np.concatenate([edges[:1] - usual, edges, edges[-1:] + 2 * usual])
    middles = (edges[1:] + edges[:-1]) / 2
    return np.append(0, (middles - middles.mean()) / middles.std() * _NUMBERS_DEVIATION)


def _dense(job: Job, features: FittedFeatures) -> list[sg.Variable]:
    """The dense features, and a value for each bucketed number: its place from -0.5 to 0.5, or its logarithm.

    Ids alone don't say that neighbouring buckets are alike. Unlike the number, its bucket has no outliers.
    """
    dense, bucketed = _with_role(features, "dense"), [output for output in features.outputs if output.ordered]
    if not bucketed:
        return dense
    ids = sg.concat([_variable(output) for output in bucketed])
    if job.numbers == "log":
        values = [_log_middles(features.boundaries(output.name)) for output in bucketed]
        starts = np.cumsum([0, *map(len, values[:-1])])
        return [
            *dense,
            sg.gather(sg.constant(np.concatenate(values).astype(np.float32)), ids + starts).reshape(
                ids.shape
            ),
        ]
    ids, buckets = ids.astype("float32"), np.array([output.rows for output in bucketed], float) - 1
    return [*dense, sg.where(ids > 0, (ids - 0.5) / buckets - 0.5, 0.0)]


def _growth(job: Job, features: FittedFeatures, task: Task | None) -> dict[str, Any]:
    if all(output.rows for output in features.outputs if output.role == "ids"):
        for key in (key for key in GROWTH_KEYS if getattr(job, key)):
            raise JobError(f"`{key}` is for growing tables, and every table of this job has a fixed size")
    entry = (
        sg.nn.CountFilterEntry(job.admit_count)
        if job.admit_count
        else job.admit_probability and sg.nn.ProbabilityEntry(job.admit_probability)
    )
    click = task.label if task and task.is_binary and not job.matches_texts else None
    return {"entry": entry, "retention": sg.nn.Retention(max_rows=job.max_rows), "click": click}


def _fields(features: FittedFeatures) -> list[Field]:
    weights = {output.of: output for output in features.outputs if output.role == "id_weights"}
    fields = []
    for output in (output for output in features.outputs if output.role == "ids"):
        ids = _variable(output)
        own_weights = _variable(weights[output.name], ids) if output.name in weights else None
        fields.append(
            Field(
                ids,
                output.rows,
                output.table or output.name,
                own_weights,
                dim=output.dim,
                first_known=output.first_known,
            )
        )
    return fields


def _retrieval_inputs(job: Job, features: FittedFeatures) -> Inputs:
    of_users, of_items = outputs_by_side(job, features)
    user = features.only([each.of or each.name for each in of_users])
    growth = _growth(job, user, None)
    fields = [replace(field, growth=growth) for field in _fields(user)]
    return Inputs(fields, _dense(job, user), [], catalogue=catalogue(job, features, of_items))


def _inputs(job: Job, features: FittedFeatures) -> Inputs:
    if job.retrieves:
        return _retrieval_inputs(job, features)
    fields = _fields(features)
    tasks, dense = _tasks(features, job.negatives_kept), _dense(job, features)
    growth = _growth(job, features, tasks[0])
    fields = [replace(field, growth=growth) for field in fields]
    inputs = Inputs(fields, dense, tasks, _only(features, "sample_weight"), _only(features, "group"))
    return replace(inputs, dense=[*dense, *target_means.declared(job, features, inputs)])


@dataclass(frozen=True)
class TrainingProgram:
    """A job's main and startup programs, with the model's outputs."""

    main: Program
    startup: Program
    outputs: Outputs


def feature_tables(program: Program, features: FittedFeatures) -> dict[str, str]:
    """For each table of vectors that reads the ids of one of the features' tables, that one's name."""
    tables = {output.name: output.table or output.name for output in features.outputs if output.role == "ids"}
    lookups = [
        op.inputs
        for op in program.graph.of_kind("embedding")
        if not op.inputs[0].startswith(TargetMean.PREFIX)
    ]
    found = {table: tables[ids] for table, ids in lookups if ids in tables}
    if features.spec.histories and features.spec.histories.retrieves:  # items' features are no feeds
        named = (
            (table, own) for table, _ in lookups for own in tables.values() if table.partition(".")[2] == own
        )
        found = dict(named) | found
    return found


def own_width_tables(program: Program, features: FittedFeatures, table: str) -> list[str]:
    """The program's tables that hold the vectors of a table whose features state their `dim`."""
    width = next(output.dim for output in features.outputs if output.role == "ids" and output.table == table)
    read = feature_tables(program, features).items()
    return [name for name, own in read if own == table and program.var(name).shape[1] == width]


def _check_widths(job: Job, main: Program, features: FittedFeatures) -> None:
    for table, name in {
        each.table: each.name for each in features.outputs if each.table and each.dim
    }.items():
        if not own_width_tables(main, features, table):
            what = "`pretrained` vectors, which have" if table in job.pretrained else "a `dim`, which has"
            raise JobError(f"{name!r} has {what} no effect: {job.model_name} gives it no vector")


def _check_outputs(job: Job, outputs: Any, inputs: Inputs) -> None:
    if not isinstance(outputs, Outputs):
        raise JobError(f"{job.model_name} must return sg.models.Outputs, as head() gives, not {outputs!r}")
    if job.retrieves and outputs.towers.keys() != {"user", "item"}:
        raise JobError(f"{job.model_name} must give the towers `user` and `item`, as retrieval_head() does")
    for task in inputs.tasks:
        score = outputs.scores.get(task.name)
        if not isinstance(score, sg.Variable) or score.shape != (-1, task.width) or score.lod_level:
            raise JobError(
                f"{job.model_name} must give a score of [batch, {task.width}] under {task.name!r}, "
                f"not {score!r}"
            )


def _built(job: Job, inputs: Inputs) -> Outputs:
    loss, applied = job.make_loss(), []

    def noting(loss: Callable[..., Any]) -> Callable[..., Any]:
        def apply(*arguments: Any) -> Any:
            applied.append(scored := loss(*arguments))
            return scored

        return apply

    try:
        outputs = job.build_model(replace(inputs, loss=loss and noting(loss)))
    except ProgramError as error:
        if job.model["name"] in MODELS:
            raise
        # The command line leaves out the source line of an error, unless it is the user's own.
        raise ProgramError(str(error).replace("\n  at ", "\n  in the model, at ")) from error
    _check_outputs(job, outputs, inputs)
    if loss and not applied:
        raise JobError(
            f"`loss` has no effect, as {job.model_name} has a loss of its own and doesn't call head()"
        )
    return outputs


def _minimize(job: Job, features: FittedFeatures, loss: sg.Variable, pace: Pace, fields: int) -> None:
    frozen = {
        name
        for table, vectors in job.pretrained.items()
        for name in own_width_tables(loss.program, features, table)
        if vectors.frozen
    }
    sections: dict[str, list[sg.Variable]] = {}
    for parameter in (each for each in trainable(loss) if each.name not in frozen):
        is_apart = job.table_optimizer and parameter.op.kind == "table"
        sections.setdefault("table_optimizer" if is_apart else "optimizer", []).append(parameter)
    if job.table_optimizer and "table_optimizer" not in sections:
        raise JobError(f"`table_optimizer` has no effect, as {job.model_name} trains no table")
    if job.table_decay and not any(each.op.kind == "table" for own in sections.values() for each in own):
        raise JobError(f"`table_decay` has no effect, as {job.model_name} trains no table")
    for section, parameters in (sections or {"optimizer": []}).items():
        job.make_optimizer(pace, fields, section).minimize(loss, parameters=parameters)
    if job.average:
        average_statistics(loss.program, job.average)


def training_program(job: Job, features: FittedFeatures, pace: Pace) -> TrainingProgram:
    if job.matches_texts and not features.spec.group:
        raise JobError(
            "a matching model ranks the titles of each query; name their group column with --group"
        )
    main, startup = Program(), Program()
    main.random_seed = job.seed
    with program_guard(main, startup):
        outputs = _built(job, inputs := _inputs(job, features))
        _check_widths(job, main, features)
        fields = len(inputs.fields) + sum(each.shape[-1] for each in inputs.dense)
        _minimize(job, features, outputs.loss, pace, fields)
    return TrainingProgram(main, startup, outputs)


def evaluation_program(
    program: Program,
    scores: Mapping[str, str],
    features: FittedFeatures,
    columns: Mapping[str, Column],
    negatives_kept: float,
) -> tuple[Program, dict[str, str]]:
    """A test clone with these metrics, and the names of their variables."""
    clone, metrics = program.clone(for_test=True), {}
    with program_guard(clone, program.startup or Program()):
        labels = {label.name: label for label in _with_role(features, "label")}
        weight, group = (_only(features, role) for role in ("sample_weight", "group"))
        if negatives_kept < 1:
            stands_for = sg.where(next(iter(labels.values())) > 0, 1.0, 1 / negatives_kept)
            weight = stands_for if weight is None else weight * stands_for
        for name, (target, metric) in columns.items():
            rule = measure(metric)
            operands = [clone.var(scores[target.label]), labels[target.label], *[group] * rule.grouped]
            build = CLASS_MEASURES[metric] if target.kind == "classes" else rule.build
            metrics[name] = build(*operands, weight=weight).name
    return clone, metrics
