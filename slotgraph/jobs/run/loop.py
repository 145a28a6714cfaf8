"""The loop over a run's epochs: it trains, validates, stops early and keeps the best."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.identity import changes
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.scope import Scope
from slotgraph.executor.training.dataset_pass import StepInfo
from slotgraph.executor.training.epochs import EpochRange
from slotgraph.executor.training.reports import Progress
from slotgraph.executor.training.saving import load
from slotgraph.executor.training.starting import checked_policy
from slotgraph.graph.errors import StorageError
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features.target_means import TargetSums
from slotgraph.jobs.progress import format_metrics, log, log_problems, progress_bar
from slotgraph.jobs.run import folder
from slotgraph.jobs.run.publishing import Publisher
from slotgraph.jobs.run.starting import Start
from slotgraph.jobs.scoring import baseline
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.source import identities
from slotgraph.jobs.tasks.examples import Examples, Spooled

Watcher = Callable[[int, float], object]  # is told each epoch's number and merit
_STATE_KEYS = {"run", "epochs", "files", "validation", "counted", "offsets"}


class EpochLoop:
    """Trains in rounds, of an epoch or a part of one, and validates after each."""

    def __init__(self, start: Start) -> None:
        plan, split = start.plan, start.rows.split
        self._start, self._plan = start, plan
        self.validation: Examples | None = None
        if split.valid_files:
            # Rows of the training files go on from the state before those files, and others from that after.
            model = start.model if plan.valid else replace(start.model, features=start.rows.features)
            self.validation = model.validation_dataset(**split.validation, **plan.source.reading)
        elif plan.early_stopping_fraction and isinstance(start.examples, Spooled):
            self.validation = start.examples.held_out(start.model.batch_size)
        self.files = identities(plan.train)
        self._validated_on: list[Any] = [
            self.files if plan.early_stopping_fraction else identities(split.valid_files),
            list(split.valid_rows),
        ]
        self.timed_examples = self.timed_seconds = 0.0
        # A stream's model is its latest, and each stream that is read to its end counts as an epoch.
        self._keeps_best = self.validation is not None and not plan.source.is_stream
        last = (
            start.stored.epochs_done + 1
            if plan.source.is_stream
            else (plan.epochs or 0) * plan.checks_per_epoch
        )
        policy = checked_policy(plan.checkpoint_every, plan.checkpoint_seconds, plan.keep_checkpoints)
        self._publisher, self._topic = Publisher(plan.folder), streams.topic_name(plan.train[0])
        if plan.source.is_stream:  # it may never end
            policy = replace(policy, on_save=lambda: self._publisher.publish(self.latest()))
        patience = plan.patience if self._keeps_best else None
        checkpoints = plan.folder / folder.CHECKPOINTS
        self.epochs = EpochRange(last, checkpoints, start.model.program, start.trainer, policy, patience, 1)
        self.epochs.features, self.epochs.restarts_epoch = start.model.features, start.stored.is_reordered
        self.epochs.state.update(run=start.stored.to_json(), counted=start.stored.counted, epochs=[])
        self.epochs.state.update(
            files=self.files, validation=self._validated_on, offsets=start.stored.offsets
        )

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.epochs.state["epochs"]

    @property
    def records(self) -> list[dict[str, Any]]:
        return folder.epoch_records(self.history, self._plan.checks_per_epoch)

    @property
    def _offsets(self) -> dict[str, streams.Offsets]:
        """How far the run has trained in each topic."""
        reached = [each["offsets"] for each in self.epochs.cursors if each and "offsets" in each]
        return self.epochs.state["offsets"] | ({self._topic: reached[0]} if reached else {})

    def latest(self) -> Model:
        model = self._start.model
        model.take_weights(self._start.scope)
        model.notes = replace(model.notes, offsets=self._offsets)
        return model

    def best(self) -> Model | None:
        """Returns None if no epoch was validated, or the best one's checkpoint is damaged."""
        if self.epochs.best_checkpoint is None:
            return None
        scope = Scope()
        scope.placement = self._start.scope.placement
        try:
            load(self._start.model.program, self.epochs.best_checkpoint, scope=scope)
        except StorageError as error:
            notice(f"passing over the best checkpoint: {error}")
            return None
        self._start.model.take_weights(scope)
        return self._start.model

    def validate(self, model: Model) -> dict[str, Any]:
        """Returns the `valid` metrics, those of `calibration`, and what they were measured `on`."""
        if self.validation is None:
            return {"valid": {}, "on": self._validated_on}
        metrics = {"valid": model.validation_metrics, "calibration": model.calibration_metrics}
        every = list(dict.fromkeys(name for names in metrics.values() for name in names))
        kept = self._plan.validation_negatives_kept
        values = model.evaluate_with_progress(self.validation, "validating", every, kept)
        found = {
            key: {name: values[name] for name in model.shown(own)} for key, own in metrics.items() if own
        }
        return found | {"on": self._validated_on}

    def is_comparable(self, validated_on: list[Any]) -> bool:
        return validated_on[1] == self._validated_on[1] and not changes(
            validated_on[0], self._validated_on[0]
        )

    def _merit(self, record: dict[str, Any]) -> float:
        """Rounds down, so that an epoch which gains next to nothing counts as no better."""
        merit, step = self._start.model.merit(record["valid"]), self._plan.min_delta
        return merit - merit % step if step else merit

    def _notice_other_files(self) -> None:
        state, start = self.epochs.state, self._start
        if changed := changes(state["files"], self.files):
            notice(f"the training data has changed since the last epoch: {'; '.join(changed)}")
            if self._plan.target_means and not self._plan.source.is_stream:
                notice("the target means are counted afresh, from these files alone")
                TargetSums(self._plan, start.rows.features, start.scope).add_all(
                    start.examples.blocks()
                ).store()
                state["counted"] = self.files
        if not self.is_comparable(state["validation"]):
            best = self.best() if self.validation else None
            self.epochs.revise_best(self._merit(self.validate(best)) if best else None)
            state["validation"] = self._validated_on

    def _report(self, record: dict[str, Any]) -> None:
        """An epoch whose probabilities are far off is never the best, however well it ranks."""
        comparable: list[baseline.Values] = [
            each.get("calibration", {}) if self.is_comparable(each["on"]) else {} for each in self.history
        ]
        far_off, best = baseline.far_off(comparable), self.epochs.best_epoch
        if best is not None and far_off[best]:
            self.epochs.revise_best(None)
        self.epochs.report(float("-inf") if far_off[-1] else self._merit(record))

    def _record(self) -> None:
        folder.write_records(self._plan.folder, self.records)

    def _progress(self, show: Callable[[int], None]) -> Progress:
        earlier_steps = sum(each["steps"] for each in self.history)

        def note(step: StepInfo) -> None:
            self._publisher.note(step, earlier_steps)
            show(step.examples)

        return Progress(note) if self._plan.source.is_stream else Progress.counting(show)

    def _round(self, number: int) -> None:
        checks, state = self._plan.checks_per_epoch, self.epochs.state
        title = f"epoch {folder.epochs_in(number + 1, checks)}"
        self._notice_other_files()
        if self._topic in state["offsets"]:
            streams.seek(self._plan.train[0], state["offsets"][self._topic])
        with progress_bar(title, self.history[-1]["examples"] if self.history else None) as show:
            dataset, program = self._start.examples.round(number), self._start.model.program
            result = self._start.trainer.train_from_dataset(program, dataset, callback=self._progress(show))
        state["offsets"] = self._offsets
        log_problems(dataset.summary)
        if result["loss"] == 0 and self._plan.loss == {"name": "pairwise"} and not number:
            raise JobError("no batch held a pair to compare; give each group rows with different labels")
        seconds = result.seconds - result.timing.get("compiling", 0.0)
        self.timed_examples += result.examples_per_second * seconds
        self.timed_seconds += seconds
        record: dict[str, Any] = {"examples": result.examples, "steps": result.steps, "train": dict(result)}
        has_seen_all = number + 1 >= checks
        is_judged = has_seen_all and self.validation is not None
        record |= self.validate(self.latest()) if is_judged else {"valid": {}, "on": self._validated_on}
        self.history.append(record)
        valid = f"  valid: {format_metrics(record['valid'])}" if record["valid"] else ""
        log(f"{title}: {format_metrics(result)}  {result.examples_per_second:,.0f} examples/s{valid}")
        self._record()
        if self._plan.tensorboard:
            folder.write_tensorboard(self._plan.folder, self.records[-1])
        state.update(files=self.files, run=replace(self._start.stored, plan=self._plan).to_json())
        self.epochs.state = {key: state[key] for key in state if key in _STATE_KEYS}
        if self._keeps_best and has_seen_all:
            self._report(record)
        elif self._keeps_best:  # each is better than the last, and worse than any whole epoch
            self.epochs.report(-1e300 / (number + 1))

    def run(self, watcher: Watcher | None = None) -> int:
        """Trains until it is time to stop, and returns the number of the round to keep, counted from 1."""
        with contextlib.closing(iter(self.epochs)) as numbers:  # at once, should the watcher end the run
            for count, number in enumerate(numbers):
                if not count:
                    folder.write_plan(self._plan.folder, self._plan)
                    self._record()
                self._round(number)
                if watcher and self._keeps_best and self.history[-1]["valid"]:
                    watcher(number + 1, self._start.model.merit(self.history[-1]["valid"]))
        return len(self.history) if self.epochs.best_epoch is None else self.epochs.best_epoch + 1
