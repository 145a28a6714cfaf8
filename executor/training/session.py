"""A checkpointed run of one program: when to save, what to save, and how to resume."""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slotgraph.executor.checkpoint import compatibility
from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.format import Checkpoint
from slotgraph.executor.checkpoint.series import Series
from slotgraph.executor.checkpoint.snapshot import BackgroundSaver
from slotgraph.executor.checkpoint.state import program_data, restore, state_of
from slotgraph.executor.checkpoint.writing import write_checkpoint
from slotgraph.executor.data.columns import Batch, BatchSource
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.executor.scope import Scope, merge_copies
from slotgraph.executor.system.interrupts import StopRequests
from slotgraph.executor.tables.rows import Rows
from slotgraph.executor.training.passes import PassLog, PassRecord
from slotgraph.graph import serialization
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.program import Program

_numbers = itertools.count()


@dataclass(frozen=True)
class Policy:
    """How often to save, and how many checkpoints to keep."""

    every_steps: int | None = None
    every_seconds: float | None = 300
    keep: int = 2  # with 0, nothing is saved
    on_save: Callable[[], object] | None = None  # called after each save, while the state is still as saved


def _copies(accumulators: Mapping[str, Accumulator]) -> dict[str, Accumulator]:
    return copy.deepcopy(dict(accumulators))


class Session:
    """Follows one program's passes, saves it when that is due, and restores it."""

    def __init__(
        self, folder: Path, program: Program, scope: Scope, policy: Policy, *, guessed: bool
    ) -> None:
        self.series, self._graph, self._scope, self._policy = Series(folder), program.graph, scope, policy
        self._global_step = self._graph.of_kind("clock")[0].output
        self._guessed = guessed
        self.epoch = 0
        self.loop: dict[str, Any] = {}  # what the loop over epochs knows, as of this epoch's start
        self.features: Any = None
        self._features_noted = False
        self._workers = scope.placement.workers
        # A worker cannot act on a signal alone, so it waits for the next boundary.
        self.stops = StopRequests(self._stop_if_at_rest if self._workers.count == 1 else lambda: None)
        self.number = next(_numbers)
        self.counts_epochs = True  # otherwise any pass may be the last, so each ends with a save
        self._passes = PassLog(self.steps)
        self._saver, self._machine = BackgroundSaver(), compatibility.machine(self._graph, scope.placement)
        self._saved, self._saved_time = (0, self.steps), time.monotonic()
        self._evaluation_metrics = _copies(scope.evaluation_metrics)
        self._resumed_metrics: dict[str, Accumulator] | None = None
        self._first_steps, self._warned = self.steps, False

    @property
    def steps(self) -> int:
        return int(self._scope.rows(self._global_step).read(0, 1)[0, 0])

    @property
    def cursors(self) -> list[Any]:
        """How far each of this epoch's passes has come."""
        return [record.cursor for record in self._passes.records]

    @property
    def unused(self) -> bool:
        """Whether the session started automatically, and has neither restored nor followed any training."""
        return not self.counts_epochs and self.steps == self._first_steps

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the checkpoint folder for the block. The first worker holds the lock for all."""
        with contextlib.ExitStack() as lock:
            if self._workers.index == 0:
                lock.enter_context(self.series.locked())
            names = self._workers.gather("opening checkpoints", {"next": self.series.next_name(0)})
            if any(each != names[0] for each in names):
                raise StorageError(
                    f"the workers see different checkpoints in {self.series.folder}; they must share it"
                )
            yield

    def resume(self) -> None:
        self.series.newest(self._restore)

    def _restore(self, checkpoint: Checkpoint) -> bool:
        data, extras = checkpoint.data, checkpoint.extras
        saved = serialization.from_document(data["program"])
        compatibility.check_same_program(saved, self._graph, checkpoint.folder)
        replay = [
            PassRecord(**record, accumulators=extras.metrics(f"pass{number}"))
            for number, record in enumerate(data["passes"])
        ]
        training, evaluation = extras.metrics("training"), extras.metrics("evaluation")
        self.features = extras.features()
        restore(self._graph, checkpoint, self._scope)
        self._scope.training_metrics, self._resumed_metrics = _copies(training), training if replay else None
        self._scope.evaluation_metrics, self._evaluation_metrics = _copies(evaluation), evaluation
        self.epoch, self.loop = data["epoch"], data["loop"]
        self._passes = PassLog(self.steps, replay, data.get("changes", 0))
        self._saved = self.epoch, self.steps
        notice(f"resuming from {checkpoint.folder}")
        if warning := compatibility.machine_warning(data["machine"], self._machine):
            notice(warning)
        return True

    def restart_epoch(self) -> None:
        """Keeps the restored weights, but forgets how far the interrupted epoch had come."""
        if self._passes.replaying:
            notice("the interrupted epoch starts again, as its examples now come in another order")
            self._passes, self._resumed_metrics = PassLog(self.steps), None

    def repeats_change(self, scope: Scope) -> bool:
        return scope is self._scope and self._passes.repeats_change()

    def check_training(self, program: Program, scope: Scope) -> None:
        """Refuses to train a program or scope that the checkpoints seem to cover but don't.

        If the session guessed its program, another one's training would silently go unsaved.
        """
        ours = scope is self._scope and self._global_step in program
        if not ours and (self._guessed or program.graph is self._graph):
            raise ProgramError(
                "the checkpoints hold another program or scope than the one that is training; "
                "tell train_epoch_range which to save, with program= and executor="
            )

    @contextlib.contextmanager
    def passing(self, source: BatchSource, *, lasting: bool = False) -> Iterator[PassRecord]:
        self._note_features(getattr(source, "features", None))
        record, exhausted = self._passes.begin(source.fingerprint(), self.steps, lasting=lasting), False
        if self._resumed_metrics is not None and not self._passes.replaying:
            # Restore the metrics now, since the user's code that was replayed may have reset them.
            self._scope.training_metrics, self._resumed_metrics = self._resumed_metrics, None
        with self.stops.listening():
            try:
                yield record
                exhausted = True
            finally:
                self._passes.finish(record, self.steps, exhausted=exhausted)
                if not self.counts_epochs and not exhausted:
                    self._saver.wait()
            if not self.counts_epochs and record.trained and self._passes.at_rest(self.steps):
                self.save()
                self._saver.wait()
            if self._agreed(False)[0]:
                self._stop_if_at_rest()

    def _agreed(self, due: bool) -> tuple[bool, bool]:
        """Returns whether to stop, and whether to save. If one worker would, all do."""
        if self._workers.count == 1:
            return bool(self.stops.requested), due
        everyones = self._workers.gather("between batches", {"stop": self.stops.requested or 0, "due": due})
        stop = max(each["stop"] for each in everyones)
        self.stops.requested = stop or self.stops.requested
        return bool(stop), any(each["due"] for each in everyones)

    def _note_features(self, features: Any) -> None:
        """Keeps the first fitted features that this process uses, to save.

        They must match any that were restored.
        """
        if features is None or self._features_noted:
            return
        self.features, self._features_noted = self.features or features, True
        if features.digest != self.features.digest:
            raise ProgramError(
                "cannot resume: the dataset's features were fitted differently from the checkpoint's, "
                "so table rows would stand for other values; "
                "inside the loop, init the dataset with the range's `features`"
            )

    def follow(self, source: BatchSource, *, lasting: bool) -> Generator[Batch, None, None]:
        """Yields a pass's batches, and saves between them.

        A batch counts as done when the user asks for the next.
        """
        # Even a skipped pass is begun, so that later passes keep their shuffle numbers.
        with (
            self.passing(source, lasting=lasting) as record,
            contextlib.closing(source.batches(record.cursor)) as batches,
        ):
            for batch in () if record.finished else batches:
                self.between_batches(record, lambda: None)
                record.handed_out = batch.cursor
                yield batch
                self.batch_done(record)

    def batch_done(self, record: PassRecord) -> None:
        self._passes.advance(record, self.steps)

    def between_batches(self, record: PassRecord, settle: Callable[[], None]) -> None:
        """Saves, and perhaps stops, if that is due. `settle` finishes the steps in flight."""
        self._saver.raise_failure()
        if self._scope.rounds:  # a checkpoint holds one copy, so wait until the geo copies are merged
            return
        stopping, due = self._agreed(self._due())
        if not (stopping or due):
            return
        settle()
        if self._passes.can_save_at(record):
            self.save()
            self._stop_if(stopping)
        elif record.trained and not (record.resumable or record.aside or self._warned):
            self._warned = True
            notice(
                "the steps don't follow the batches of a pass that began in this epoch, one after the other, "
                "so saves wait for the end of a train_epoch_range's epoch"
            )

    def save_during(self, record: PassRecord) -> None:
        """Saves the steps of a pass that an error is about to end."""
        if record.trained and self._passes.can_save_at(record):
            self.save()

    def steps_before_save(self, most: int) -> int:
        """Returns how many steps, from 1 to `most`, may run before `every_steps` makes a save due."""
        every = self._policy.every_steps
        return most if every is None else max(min(most, self._saved[1] + every - self.steps), 1)

    def _due(self) -> bool:
        steps, seconds = self._policy.every_steps, self._policy.every_seconds
        if steps is not None and self.steps - self._saved[1] >= steps:
            return True
        return seconds is not None and time.monotonic() - self._saved_time >= seconds and not self._saver.busy

    def end_epoch(self, loop: dict[str, Any], *, best: bool, last: bool) -> None:
        with self.stops.deferred():
            merge_copies(self._scope)
            self._passes.next_epoch(self.steps)
            self.epoch, self.loop = self.epoch + 1, copy.deepcopy(loop)
            self._evaluation_metrics = _copies(self._scope.evaluation_metrics)
            stopping, due = self._agreed(self._due())
            if best or last or stopping or due:
                self.save(best=best)
        if stopping or (self._workers.count == 1 and self.stops.requested):
            self.save()
            self._stop_if(True)

    def close(self) -> None:
        """Saves finished passes, however the loop was left, and waits for the save to end."""
        if self._passes.at_rest(self.steps) and not self._passes.cut_short:
            self.save()
        self._saver.wait()

    def save(self, *, best: bool = False) -> None:
        is_saved = self._saved == (self.epoch, self.steps) or not self._policy.keep
        if is_saved or self._passes.replaying or self._scope.rounds:
            return
        with self.stops.deferred():
            self._saver.wait()
            # A shared disk may show another machine the latest checkpoint late, so the first worker names it.
            own = {"name": self.series.next_name(self.steps)}
            name, extras = self._workers.gather("saving a checkpoint", own)[0]["name"], Extras()
            if best:
                self.loop["best"]["checkpoint"] = name
            extras.add_metrics("training", self._scope.training_metrics)
            extras.add_metrics("evaluation", self._evaluation_metrics)
            for number, record in enumerate(self._passes.records):
                extras.add_metrics(f"pass{number}", {} if record.finished else record.accumulators)
            extras.add_features(self.features)
            passes = [record.to_json() for record in self._passes.records]
            progress = {"epoch": self.epoch, "loop": self.loop, "passes": passes, "machine": self._machine}
            progress = copy.deepcopy(progress | {"changes": self._passes.changes})
            data = program_data(self._graph, self._scope) | progress | extras.data

            def write(state: dict[str, Rows]) -> None:
                write_checkpoint(self.series.folder / name, state | extras.arrays, data, self._workers)
                if self._workers.index == 0:
                    self.series.prune(self._policy.keep)

            self._saver.start(state_of(self._graph, self._scope), write)
            if self._policy.on_save:
                self._saver.wait()
                self._policy.on_save()
            self._saved, self._saved_time = (self.epoch, self.steps), time.monotonic()

    def _stop_if(self, requested: bool) -> None:
        if requested:
            self._saver.wait()
            notice(f"stopped after step {self.steps}; run the same command again to go on")
            self.stops.stop()

    def _stop_if_at_rest(self) -> None:
        """Saves and stops at once if no pass is under way, since no batch boundary will then come."""
        if any(not record.finished for record in self._passes.records):
            return
        if self._passes.at_rest(self.steps) and not self._passes.cut_short:
            self.save()
        self._stop_if(True)
