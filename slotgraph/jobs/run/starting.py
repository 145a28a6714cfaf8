"""Gets a run ready for its first epoch, whether it is new or resumed."""

import contextlib
import math
from dataclasses import dataclass, replace

from slotgraph.executor.data.events.replay import at_start
from slotgraph.executor.data.features.fit.fitting import Prepared
from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.identity import Identities, changes
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.limits import usable_cores
from slotgraph.executor.training.executor import Executor
from slotgraph.executor.training.saving import await_restore
from slotgraph.graph.errors import DataError
from slotgraph.graph.program import Program
from slotgraph.jobs.earlier import EarlierRun
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import overlap, rare_counts, target_means
from slotgraph.jobs.features.target_means import TargetSums
from slotgraph.jobs.plan import Plan
from slotgraph.jobs.profile import Profile
from slotgraph.jobs.progress import log, progress_bar
from slotgraph.jobs.run import speedup
from slotgraph.jobs.run.program import training_program
from slotgraph.jobs.run.stored import StoredRun
from slotgraph.jobs.scoring.model import SCORING_BATCH, Model
from slotgraph.jobs.settings.optimizers import Pace
from slotgraph.jobs.settings.schema import PLACEMENT_KEYS, Settings
from slotgraph.jobs.settings.values import parsed_means
from slotgraph.jobs.source import TrainingRows, identities
from slotgraph.jobs.tasks.click import Task
from slotgraph.jobs.tasks.examples import Streamed

_SCORING_CELLS = 1 << 18  # in a batch, so that a wide model's embeddings stay in the cache


@dataclass(frozen=True)
class Start:
    """A run that is ready to train. If it resumes, its state has yet to be restored."""

    task: Task
    plan: Plan  # of this command, which may have changed the stored one's files and epochs
    stored: StoredRun
    rows: TrainingRows
    examples: Streamed
    trainer: Executor
    model: Model  # it has a scope of its own, for the weights that it scores with

    @property
    def scope(self) -> Scope:
        return self.trainer.scope_for(self.model.program)


def new_trainer(settings: Settings) -> Executor:
    """Call this before anything else uses JAX, as it may make virtual devices."""
    trainer = Executor(scope=(scope := Scope()), **settings.model_dump(include=PLACEMENT_KEYS))
    trainer.traces_non_finite = True
    if settings.sync_every and scope.placement.workers.count == 1:
        log("this is the only worker, so `sync_every` has nothing to merge; see slotgraph launch")
    return trainer


def _model(task: Task, stored: StoredRun, program: Program, trainer: Executor) -> Model:
    scope = Scope()
    scope.placement = trainer.scope_for(program).placement
    size = min(max(_SCORING_CELLS // len(stored.features.outputs), 64), SCORING_BATCH)
    # A budget that holds a training batch's rows may not hold a larger batch's.
    size = min(stored.plan.batch_size, size) if scope.placement.table_budget else size
    executor = Executor(scope=scope)
    model = task.model_class(program, stored.signature.scores, stored.features, executor, stored.notes, size)
    model.shown(model.validation_metrics)  # so that a metric which doesn't apply is refused now
    return model


def _start(
    task: Task, plan: Plan, stored: StoredRun, rows: TrainingRows, program: Program, trainer: Executor
) -> Start:
    examples = task.examples(plan, rows, stored.signature, trainer.scope_for(program))
    stored = replace(stored, features=examples.final_features())
    return Start(task, plan, stored, rows, examples, trainer, _model(task, stored, program, trainer))


def resume(task: Task, plan: Plan, stored: StoredRun, trainer: Executor) -> Start:
    """Takes up the stored program. A user's own is built again, so that a change to it is noticed."""
    side_files = stored.side_files
    with contextlib.suppress(DataError):  # the run needs none that are gone
        side_files = side_files and identities(plan.side_files)
    if lines := changes(stored.side_files, side_files):
        raise JobError(
            f"cannot resume the run in {plan.folder}, as a side file changed: {'; '.join(lines)}. "
            "Choose another --out, with --init-from to keep the weights"
        )
    program, features = Program.from_graph(stored.graph), stored.features
    # Earlier releases built target means otherwise, so such a program cannot be built again.
    if not task.is_bundled and (
        stored.signature.sees_means or plan.source.is_stream or not plan.target_means
    ):
        program, _, signature = training_program(plan, task, features, stored.class_shares, stored.pace)
        stored = replace(stored, signature=signature)
    await_restore(program, trainer.scope_for(program))
    with progress_bar("reading the data", unit=""):
        split = task.split(plan, Prepared(features.spec, features.states))
    rows = TrainingRows(plan.source, at_start(features), split, plan.row_order == "time")
    return _start(task, plan, stored, task.rows(plan, rows), program, trainer)


def _repeats_rows(start: Start, earlier: EarlierRun) -> bool:
    probes, blocks = earlier.notes.probes, start.examples.blocks()
    return bool(probes) and overlap.repeats(probes, earlier.features, start.rows.sample, blocks)


def _count_target_means(start: Start, profile: Profile) -> Identities:
    """Fills the tables of target means, and returns the files that are now in them."""
    plan, earlier, features = start.plan, profile.earlier, profile.features
    is_stream = plan.source.is_stream
    if earlier and is_stream:
        known = parsed_means(earlier.notes.chosen.get("target_means", []))
        if new := [mean.written for mean in parsed_means(plan.target_means) if mean not in known]:
            raise JobError(f"a stream is never counted, and the earlier run has no target mean of {new[0]}")
    if earlier and (is_stream or plan.epochs == 0):
        return earlier.notes.counted
    files = identities(plan.train)
    kept = earlier.notes.counted if earlier and earlier.can_add(files, features) else ()
    if earlier and kept and _repeats_rows(start, earlier):
        notice("these files repeat rows of the earlier run's, so the target means are counted afresh")
        kept = ()
    if not kept and (label := target_means.label_of(features)):
        start.scope.set(
            target_means.MOMENTS, target_means.moments_in_traffic(label, profile.class_shares, plan)
        )
    TargetSums(plan, features, start.scope, stored=bool(kept)).add_all(start.examples.blocks()).store()
    return [*kept, *files]


def _warn_if_workers_cannot_gain(plan: Plan, profile: Profile, program: Program) -> None:
    if (workers := current_workers().count) > 1 and not program.graph.pipelined:
        examples = plan.batch_size * (plan.sync_every or 1)
        gain = speedup.speedup(program.graph, profile.rows.sample, examples, workers, usable_cores())
        if warning := speedup.advice(gain, workers, plan.sync_every):
            notice(warning)


def begin(task: Task, plan: Plan, profile: Profile, trainer: Executor) -> Start:
    """Builds a new run's program, and gives it its first weights."""
    features, earlier = profile.features, profile.earlier
    shares = earlier.class_shares(profile.class_shares, plan) if earlier else profile.class_shares
    pace = Pace(math.ceil(profile.examples * (1 - (plan.early_stopping_fraction or 0)) / plan.batch_size))
    program, _, signature = training_program(plan, task, features, shares, pace)
    _warn_if_workers_cannot_gain(plan, profile, program)
    trainer.run(program.startup)
    scope = trainer.scope_for(program)
    if earlier:
        earlier.give_weights(plan, program, scope, features)
        if plan.shrink:
            log(f"shrinking dropped {scope.shrink():,} rows")
        # The count of steps may have come with the weights, and schedules start from it.
        pace = pace._replace(first_step=int(scope.get(program.graph.of_kind("clock")[0].output)[0]))
        program, _, signature = training_program(plan, task, features, shares, pace)
    profile.vectors.write(program, scope, features, earlier.features if earlier else None)
    rare_counts.save(plan.folder, features, profile.rare_counts)
    stored = StoredRun(plan, program.graph, features, signature, pace, shares, identities(plan.side_files))
    if earlier and (plan.source.is_stream or plan.epochs == 0):  # it counts no rows of its own
        stored = replace(stored, probes=earlier.notes.probes, offsets=earlier.notes.offsets)
        if streams.topic_name(plan.train[0]) in stored.offsets:
            log(f"going on from where {plan.init_from} stopped in this topic")
    elif plan.target_means:
        stored = replace(stored, probes=overlap.probes_of(profile.rows.sample, features))
    start = _start(task, plan, stored, profile.rows, program, trainer)
    counted = _count_target_means(start, profile) if plan.target_means else ()
    return replace(start, stored=replace(start.stored, counted=counted))
