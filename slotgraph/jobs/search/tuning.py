"""Searching models and settings with Optuna. Each trial is an ordinary run, on features fitted once."""

import hashlib
import json
import math
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from slotgraph.executor.data.identity import changes, unchanging_inputs
from slotgraph.executor.export.artifact import ARTIFACT
from slotgraph.executor.export.saving import export_inference_model
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.locations import as_path, is_remote, write_file
from slotgraph.graph.errors import NonFiniteError, ProgramError
from slotgraph.graph.ops.training import updates
from slotgraph.jobs import data
from slotgraph.jobs.defaults import chosen_defaults
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import columns, waiting_counts
from slotgraph.jobs.fitting import learn_features
from slotgraph.jobs.progress import format_metrics, log, quietly
from slotgraph.jobs.run import records, training
from slotgraph.jobs.run.continuation import CHECKPOINTS, EarlierRun, fixed_settings
from slotgraph.jobs.run.programs import training_program
from slotgraph.jobs.search import search_space
from slotgraph.jobs.settings.schema import Job
from slotgraph.jobs.settings.values import AUTO
from slotgraph.models import ctr, retrieval, simnet

JOURNAL, TRIALS, VERSION = "study.log", "trials", 1
_HELD_OUT = 0.2
_FIRST_CLICK_MODEL, _FIRST_MATCHING_MODEL = "deepfm", "knrm"
_ENDED = (TrialState.COMPLETE, TrialState.PRUNED)


class Budget(NamedTuple):
    """For the whole search, restarts and all."""

    trials: float
    seconds: float


class Tuned(NamedTuple):
    """The best trial's settings and validation metrics."""

    settings: dict[str, Any]
    valid: dict[str, float]
    trials: int
    pruned: int


class _AlreadyLocked(JournalFileOpenLock):
    """Replaces Optuna's lock, which a kill would leave behind. The whole folder is claimed instead."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _drop_torn_end(journal: Path) -> None:
    """Drops a last line that a kill or a full disk cut short. Optuna would append the next record to it."""
    lines = journal.read_bytes().splitlines(keepends=True) if journal.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            is_whole = isinstance(json.loads(line), dict) and line.endswith(b"\n")
        except (ValueError, RecursionError):
            is_whole = False
        if is_whole:
            continue
        if number < len(lines):
            raise JobError(
                f"{journal} is damaged at line {number}. To go on with the trials before it, "
                "delete that line and all that follow; or choose another --out"
            )
        write_file(journal, b"".join(lines[:-1]))


def _jobs(settings: Mapping[str, Any]) -> dict[str, Job]:
    """By their models' names: the user's, or else every bundled one for this kind of data."""
    if not any(settings.get(key) for key in ("valid", "valid_fraction", "valid_after", "user")):
        settings = {**settings, "valid_fraction": _HELD_OUT}
    # Files or a date that the user sets aside may be meant for a later test, so they are not trained on.
    settings = {"refit": bool(settings.get("valid_fraction")), **settings}
    if "model" in settings:
        return {(job := Job.of(settings)).model_name: job}
    job = Job.of({**settings, "model": _FIRST_CLICK_MODEL})
    with quietly():
        spec = columns.feature_spec(job, needs_label=not job.user)
    if not spec.labels:
        return {name: Job.of({**settings, "model": name}) for name in reversed(retrieval.MODELS)}
    is_texts = [each.kind for each in spec.features] == ["text", "text"]
    names = [_FIRST_MATCHING_MODEL if is_texts else _FIRST_CLICK_MODEL]
    names += (simnet if is_texts else ctr).MODELS
    return {name: Job.of({**settings, "model": name}) for name in names}


class _Search:
    """One study, and the runs of its trials."""

    def __init__(self, jobs: Mapping[str, Job], budget: Budget, started: float) -> None:
        self._budget, first = budget, next(iter(jobs.values()))
        self._folder, self._seed, self._refits = first.folder, first.seed, first.refit
        _drop_torn_end(journal := self._folder / JOURNAL)
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(journal), _AlreadyLocked(str(journal)))),
            study_name="slotgraph",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4),
            load_if_exists=True,
        )
        self._check_same_search(first, list(jobs))
        if "target_means" not in self._study.user_attrs["search"]["settings"]:  # an earlier release's search
            jobs = {name: job.stating({"target_means": []}) for name, job in jobs.items()}
        self._started = started - self._study.user_attrs.get("seconds", 0)
        earlier = EarlierRun.open(as_path(first.init_from)) if first.init_from else None
        self._learned = learn_features(first, earlier)
        self._jobs = dict(self._suited(jobs, earlier))

    def _check_same_search(self, job: Job, models: list[str]) -> None:
        files = data.identified_files([*job.train, *job.valid])
        now = json.loads(
            json.dumps(
                {
                    "version": VERSION,
                    "models": models[:1] if len(models) == 1 else None,
                    **fixed_settings(job),
                }
            )
        )
        if (then := self._study.user_attrs.get("search")) is None:
            self._study.set_user_attr("search", {"settings": now, "files": files})
            return
        changed = [
            f"{key} was {old!r}, and is {now.get(key)!r}"
            for key, old in then["settings"].items()
            if old != now.get(key)
        ]
        if changed := changed + changes(then["files"], files):
            raise JobError(
                f"cannot resume the search in {self._folder}: {'; '.join(changed)}. Choose another --out"
            )

    def _suited(self, jobs: Mapping[str, Job], earlier: EarlierRun | None) -> Iterator[tuple[str, Job]]:
        """A model refuses features or labels that it can't take, as its program is built."""
        refusals = []
        for name, job in jobs.items():
            try:
                job = job.with_chosen(chosen_defaults(job, self._learned, earlier))
                program = training_program(job, self._learned.fit.features, self._learned.pace(job))
                has_tables = any(each.is_table for each in updates(program.main.graph).values())
                yield name, job if has_tables else job.stating({"table_decay": 0.0})
            except (ProgramError, JobError) as error:
                refusals.append(error)
        if len(refusals) == len(jobs):
            raise refusals[0]

    def _trials(self, *states: TrialState) -> list[optuna.trial.FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states)

    def _is_out_of_time(self) -> bool:
        """The last fit needs about as long as the best trial took. One trial is always finished."""
        if not self._trials(TrialState.COMPLETE):
            return False
        kept_back = self._study.best_trial.user_attrs["seconds"] * (1 + self._refits)
        return time.monotonic() - self._started + kept_back >= self._budget.seconds

    def _job(self, settings: Mapping[str, Any]) -> Job:
        """Its folder is named by its settings, so that a trial that was killed finds its checkpoints."""
        name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
        job = self._jobs[settings["model"]].stating(
            {key: own for key, own in settings.items() if key != "model"}
        )
        return job.model_copy(update={"out": str(self._folder / TRIALS / name), "refit": False}).stating()

    def _try(self, trial: optuna.Trial) -> None:
        name = trial.suggest_categorical("model", list(self._jobs))
        usual, started = self._jobs[name], time.monotonic()
        settings = {"model": name} | search_space.drawn(trial, usual, self._learned)
        trial.set_user_attr("settings", settings)
        merits = [-math.inf]

        def watch(epoch: int, merit: float) -> None:
            merits.append(max(merits[-1], merit))
            trial.report(merits[-1], epoch)
            if trial.should_prune() or self._is_out_of_time():
                raise optuna.TrialPruned(f"pruned after epoch {epoch}")

        try:
            with quietly():
                outcome = training.train(self._job(settings), self._learned, watch)
        except (optuna.TrialPruned, NonFiniteError) as error:
            result = str(error).partition("\n")[0]
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            if math.isnan(outcome.merit):
                raise JobError("no metric is defined on the validation rows, so trials cannot be compared")
            trial.set_user_attr("seconds", time.monotonic() - started)
            trial.set_user_attr("valid", outcome.valid)
            self._study.tell(trial, outcome.merit)
            is_best = self._study.best_trial.number == trial.number
            result = format_metrics(outcome.valid) + "  (the best so far)" * is_best
            if is_best:
                self._publish(self._job(settings).folder)
        self._study.set_user_attr("seconds", time.monotonic() - self._started)
        shown = settings | ({"target_means": AUTO} if settings.get("target_means") else {})
        tried = " ".join(f"{key}={own}" for key, own in shown.items())
        log(f"trial {len(self._trials(*_ENDED))}: {result}  {tried}")

    def _publish(self, run: Path) -> None:
        export_inference_model(run / "model", self._folder / "model", to="fp32")
        for file in (run / name for name in (records.METRICS, records.RESOLVED_JOB, waiting_counts.FILE)):
            if file.exists():
                write_file(self._folder / file.name, file.read_bytes())

    def _drop_losers(self) -> None:
        """Their records stay, and their weights go."""
        best = self._study.best_trial.user_attrs["settings"] if self._trials(TrialState.COMPLETE) else None
        for settings in (trial.user_attrs["settings"] for trial in self._trials(*_ENDED)):
            folder = self._job(settings).folder
            for path in folder.iterdir() if settings != best and folder.is_dir() else ():
                if path.name not in (records.METRICS, records.RESOLVED_JOB):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def run(self) -> Tuned:
        for killed in self._trials(TrialState.RUNNING):
            self._study.enqueue_trial(killed.params)
            self._study.tell(killed.number, state=TrialState.FAIL)
        if not self._study.trials:
            self._study.enqueue_trial({"model": next(iter(self._jobs)), **search_space.UNCHANGED})
        while (ended := len(self._trials(*_ENDED))) < self._budget.trials and not self._is_out_of_time():
            # Seeded for each trial, so that a restart doesn't draw the first ones again.
            self._study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=8, seed=(self._seed * 100_003 + ended) % 2**32
            )
            self._try(self._study.ask())
            self._drop_losers()
        if not self._trials(TrialState.COMPLETE):
            raise JobError("every trial diverged; lower optimizer.learning_rate, or give more --trials")
        best = self._study.best_trial.user_attrs
        job = self._job(best["settings"])
        if self._refits:
            log("training the best again, with the validation rows")
            with quietly():
                training.train(job.model_copy(update={"refit": True}))
        self._publish(job.folder)
        return Tuned(best["settings"], best["valid"], ended, len(self._trials(TrialState.PRUNED)))


def tune(settings: Mapping[str, Any], budget: Budget, started: float) -> Tuned:
    """`started` is when the user's wait began, by the monotonic clock."""
    if Job.as_written({"model": _FIRST_CLICK_MODEL, **settings}).is_stream:
        raise JobError("every trial reads the data, so tune cannot read standard input")
    folder = next(iter((jobs := _jobs(settings)).values())).folder
    if is_remote(folder):
        raise JobError(f"tune keeps its study in a local folder, not in {folder}")
    if (folder / CHECKPOINTS).exists():
        raise JobError(f"{folder} holds a run of `slotgraph train`; choose another --out")
    ARTIFACT.check_replaceable(folder / "model")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with (
        claimed(folder),
        unchanging_inputs(),
        warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning),
    ):
        return _Search(jobs, budget, started).run()
