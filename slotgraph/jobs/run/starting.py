"""All that a run does before its first epoch, whether it is new or resumed."""

from typing import Any, NamedTuple

from slotgraph.executor.data.features.fit import Prepared
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.identity import Identities
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.locations import as_path
from slotgraph.executor.training.executor import Executor
from slotgraph.jobs import data, defaults
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means, waiting_counts
from slotgraph.jobs.fitting import Learned, learn_features
from slotgraph.jobs.progress import log, progress_bar
from slotgraph.jobs.run.continuation import CHECKPOINTS, EarlierRun, Resumed, resumed_run
from slotgraph.jobs.run.programs import TrainingProgram, training_program
from slotgraph.jobs.run.rehearsal import best_epochs
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import SCORING_BATCH, Model, Notes, Prediction
from slotgraph.jobs.settings.schema import Job, Pace
from slotgraph.jobs.tasks.histories import EventData
from slotgraph.jobs.tasks.retrieval import of_its_kind


class Start(NamedTuple):
    """A run that is ready to train. If it resumes, its state has yet to be restored."""

    job: Job  # with the defaults that were chosen
    chosen: dict[str, Any]
    pace: Pace
    split: data.Split
    trainer: Executor
    model: Model  # which has a scope of its own, for the weights that it scores with
    examples: data.TrainingData | EventData
    counted: Identities = ()  # the files in a new run's target means


def _model(job: Job, program: TrainingProgram, features: FittedFeatures, scope: Scope) -> Model:
    usual: dict[str, measures.Kind] = {
        output.name: "number" if output.moments else "classes" if output.classes else "probability"
        for output in features.outputs
    }
    kinds = usual | program.outputs.kinds
    outputs = [
        Prediction(name, kinds.get(name, "probability"), score.name)
        for name, score in program.outputs.scores.items()
    ]
    towers = {side: vector.name for side, vector in program.outputs.towers.items()}
    notes = Notes(
        job.model_name,
        job.metrics,
        job.pipe_command,
        towers,
        stop_on=job.stop_on,
        exclude_seen=job.exclude_seen,
    )
    # A budget that holds a training batch's rows may not hold a larger batch's.
    batch_size = min(job.batch_size, SCORING_BATCH) if job.table_budget else SCORING_BATCH
    own = Scope()
    own.placement = scope.placement
    model = Model(program.main, outputs, features, Executor(scope=own), notes, batch_size)
    if not job.retrieves:
        model.columns(model.validation_metrics)  # so that a metric which doesn't apply is refused now
    return of_its_kind(model)


def _examples(
    job: Job, program: TrainingProgram, features: FittedFeatures, split: data.Split
) -> data.TrainingData | EventData:
    return (
        EventData(job, features, split)
        if job.user
        else data.TrainingData(job, features, split, program.outputs.negatives)
    )


def _resumed(resumed: Resumed, trainer: Executor, scope: Scope) -> Start:
    job, features, pace, chosen = resumed
    with progress_bar("reading the data", unit=""):
        split = data.Split.of(job, Prepared(features.spec, features.states))
    trainer.run((program := training_program(job, features, pace)).startup)
    examples = _examples(job, program, features, split)
    return Start(job, chosen, pace, split, trainer, _model(job, program, features, scope), examples)


def _count(
    job: Job, learned: Learned, scope: Scope, files: Identities, earlier: EarlierRun | None
) -> Identities:
    """Fills the tables of target means. Returns the files that are now in them."""
    features = learned.fit.features
    if earlier and job.is_stream:
        known = job.model_copy(update={"target_means": earlier.chosen.get("target_means", [])}).counted_means
        for mean in (mean for mean in job.counted_means if mean not in known):
            raise JobError(
                f"a stream is never counted, and the earlier run has no target mean of {mean.written}"
            )
    if earlier and (job.is_stream or not job.most_epochs):
        return earlier.counted
    kept = earlier.counted if earlier and earlier.can_add(files, features) else ()
    target_means.count(job, features, scope, data.in_order(job, features, learned.split), adding=bool(kept))
    return [*kept, *files]


def _new(job: Job, learned: Learned | None, trainer: Executor, scope: Scope) -> Start:
    earlier = EarlierRun.open(as_path(job.init_from)) if job.init_from else None
    with progress_bar("reading the data", unit=""):
        learned = learned or learn_features(job, earlier)
        waiting_counts.save(job.folder, features := learned.fit.features, learned.fit.waiting)
    job = job.with_chosen(chosen := defaults.chosen_defaults(job, learned, earlier))
    trainer.run((program := training_program(job, features, pace := learned.pace(job))).startup)
    if earlier:
        earlier.give_weights(job, program.main, scope, features)
        if job.shrink:
            log(f"shrinking dropped {scope.shrink():,} rows")
        # The count of steps may have come with the weights.
        (global_step,) = program.main.graph.of_kind("clock")
        pace = pace._replace(first_step=int(scope.get(global_step.output)[0]))
        program = training_program(job, features, pace)
    learned.vectors.write(program.main, scope, features, earlier.features if earlier else None)
    model = _model(job, program, features, scope)
    examples = _examples(job, program, features, learned.split)
    if isinstance(examples, data.TrainingData) and defaults.needs_rehearsal(job, learned):
        chosen["epochs"] = best_epochs(job, model, trainer, examples)
        job = job.model_copy(update={"epochs": chosen["epochs"]})
        trainer.run(program.startup)
        learned.vectors.write(program.main, scope, features, None)
    counted = _count(job, learned, scope, examples.files, earlier) if job.counted_means else []
    return Start(job, chosen, pace, learned.split, trainer, model, examples, counted)


def start(job: Job, learned: Learned | None = None) -> Start:
    trainer = Executor(scope=(scope := Scope()), **job.placement)  # first, as it may make virtual devices
    if job.sync_every and not scope.placement.is_geo:
        log("this is the only worker, so `sync_every` has nothing to merge; see slotgraph launch")
    if resumed := resumed_run(job, job.folder / CHECKPOINTS):
        return _resumed(resumed, trainer, scope)
    return _new(job, learned, trainer, scope)
