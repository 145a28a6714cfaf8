"""The loop over a run's epochs: it trains, validates, stops early and keeps the best."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.files.identity import changes
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.scope import Scope
from slotgraph.executor.training.dataset_pass import Progress
from slotgraph.executor.training.epochs import EpochRange
from slotgraph.executor.training.saving import load
from slotgraph.executor.training.starting import checked_policy
from slotgraph.graph.errors import StorageError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.progress import format_metrics, log, log_problems, progress_bar
from slotgraph.jobs.run import folder
from slotgraph.jobs.run.starting import Start
from slotgraph.jobs.scoring import baseline
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.source import identities
from slotgraph.jobs.tasks.click import Epochs

Watcher = Callable[[int, float], object]  # is told each epoch's number and merit
_STATE_KEYS = {"run", "epochs", "files", "validation", "counted"}


class EpochLoop:
    """Trains on `examples`, and validates on `validation`. A `trial` leaves nothing in the run's folder."""

    def __init__(
        self, start: Start, examples: Epochs, validation: Dataset | None, *, is_trial: bool = False
    ) -> None:
        self._start, self._examples, self._validation, self._is_trial = start, examples, validation, is_trial
        plan, split = start.plan, start.rows.split
        self._plan = plan
        self.files = identities(plan.train)
        self._validated_on: list[Any] = [identities(split.valid_files), list(split.valid_rows)]
        self.timed_examples = self.timed_seconds = 0.0
        # A stream's model is its latest, and each stream that is read to its end counts as an epoch.
        self._keeps_best = validation is not None and not plan.source.is_stream
        last = start.stored.epochs_done + 1 if plan.source.is_stream else plan.epochs or 0
        policy = checked_policy(plan.checkpoint_every, plan.checkpoint_seconds, plan.keep_checkpoints)
        policy = replace(policy, keep=0) if is_trial else policy
        if plan.source.is_stream:  # it may never end
            policy = replace(policy, on_save=lambda: self.latest().save(plan.folder / folder.MODEL))
        patience = plan.patience if self._keeps_best else None
        checkpoints = plan.folder / folder.CHECKPOINTS
        self.epochs = EpochRange(last, checkpoints, start.model.program, start.trainer, policy, patience, 1)
        self.epochs.features = start.model.features
        self.epochs.state.update(run=start.stored.to_json(), counted=start.stored.counted, epochs=[])
        self.epochs.state.update(files=self.files, validation=self._validated_on)

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.epochs.state["epochs"]

    def latest(self) -> Model:
        self._start.model.take_weights(self._start.scope)
        return self._start.model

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
        if self._validation is None:
            return {"valid": {}, "on": self._validated_on}
        metrics = {"valid": model.validation_metrics, "calibration": model.calibration_metrics}
        every = list(dict.fromkeys(name for names in metrics.values() for name in names))
        kept = self._plan.validation_negatives_kept
        values = model.evaluate_with_progress(self._validation, "validating", every, kept)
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
                target_means.count(self._plan, start.rows.features, start.scope, start.rows.blocks())
                state["counted"] = self.files
        if not self.is_comparable(state["validation"]):
            best = self.best() if self._validation else None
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
        if not self._is_trial:
            folder.write_records(self._plan.folder, self._plan, folder.epoch_records(self.history))

    def _epoch(self, number: int) -> None:
        title, state = f"{'trial ' if self._is_trial else ''}epoch {number + 1}", self.epochs.state
        self._notice_other_files()
        self._record()
        with progress_bar(title, self.history[-1]["examples"] if self.history else None) as show:
            dataset, program = self._examples(number), self._start.model.program
            result = self._start.trainer.train_from_dataset(
                program, dataset, callback=Progress.counting(show)
            )
        log_problems(dataset.summary)
        if result["loss"] == 0 and self._plan.loss == {"name": "pairwise"}:
            notice(
                "warning: no batch held a pair to compare; a group's rows must stand together in the files"
            )
        seconds = result.seconds - result.timing.get("compiling", 0.0)
        self.timed_examples += result.examples_per_second * seconds
        self.timed_seconds += seconds
        record: dict[str, Any] = {"examples": result.examples, "steps": result.steps, "train": dict(result)}
        self.history.append(record := record | self.validate(self.latest()))
        valid = f"  valid: {format_metrics(record['valid'])}" if record["valid"] else ""
        log(f"{title}: {format_metrics(result)}  {result.examples_per_second:,.0f} examples/s{valid}")
        self._record()
        if self._plan.tensorboard and not self._is_trial:
            folder.write_tensorboard(self._plan.folder, folder.epoch_records(self.history)[-1])
        state.update(files=self.files, run=replace(self._start.stored, plan=self._plan).to_json())
        self.epochs.state = {key: state[key] for key in state if key in _STATE_KEYS}
        if self._keeps_best:
            self._report(record)

    def run(self, watcher: Watcher | None = None) -> int:
        """Trains until it is time to stop, and returns the number of the epoch to keep, counted from 1."""
        with contextlib.closing(iter(self.epochs)) as numbers:  # at once, should the watcher end the run
            for number in numbers:
                self._epoch(number)
                if watcher and self._keeps_best:
                    watcher(number + 1, self._start.model.merit(self.history[-1]["valid"]))
        return len(self.history) if self.epochs.best_epoch is None else self.epochs.best_epoch + 1
