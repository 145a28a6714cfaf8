"""Searching models and settings with Optuna. Each trial is an ordinary run, on features fitted once."""

import hashlib
import json
import logging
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

from slotgraph.executor.data.files.identity import changes, unchanging_inputs
from slotgraph.executor.export.artifact import ARTIFACT
from slotgraph.executor.export.saving import export_inference_model
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.locations import is_remote, write_file
from slotgraph.graph.errors import NonFiniteError, ProgramError, check_count
from slotgraph.graph.ops.training import updates
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import rare_counts
from slotgraph.jobs.features.target_means import countable
from slotgraph.jobs.plan import CHANGEABLE, Plan, flattened, shown
from slotgraph.jobs.profile import profile_of
from slotgraph.jobs.progress import format_metrics, log, quietly
from slotgraph.jobs.resolve import resolve
from slotgraph.jobs.run import folder, tracking, training
from slotgraph.jobs.run.loop import Watcher
from slotgraph.jobs.run.program import training_program
from slotgraph.jobs.search import space
from slotgraph.jobs.search.ensemble import write_ensemble
from slotgraph.jobs.search.pruning import Pruned, prune, without_columns
from slotgraph.jobs.settings.optimizers import Pace
from slotgraph.jobs.settings.schema import SECTIONS, Settings
from slotgraph.jobs.settings.values import AUTO, parsed_means
from slotgraph.jobs.source import identities
from slotgraph.jobs.tasks.choice import load_model, models_for, task_of, validates
from slotgraph.jobs.tasks.click import Task

JOURNAL, TRIALS, VERSION = folder.STUDY, "trials", 2
_HELD_OUT, _USUAL_TRIALS, _MOST_MEMBERS = 0.2, 20, 16
_ENDED = (TrialState.COMPLETE, TrialState.PRUNED)


class Budget(NamedTuple):
    """The limits of the whole search, restarts and all."""

    trials: float
    seconds: float
    members: int = 1  # of the ensemble that it returns
    prunes: bool = False  # then it drops the columns that the best trial can do without

    @classmethod
    def of(cls, trials: int | None, minutes: float | None, members: int, prunes: bool) -> "Budget":
        check_count("trials", 1 if trials is None else trials, 1, JobError)
        check_count("ensemble", members, 1, JobError, most=_MOST_MEMBERS)
        if minutes is not None and not 0 < minutes < math.inf:
            raise JobError(f"--minutes takes a number above 0, not {minutes}")
        if prunes and members > 1:
            raise JobError("--prune makes one small model, and --ensemble a large one; choose one")
        return cls(
            trials or (math.inf if minutes else _USUAL_TRIALS), 60 * (minutes or math.inf), members, prunes
        )


class Tuned(NamedTuple):
    """The best trial's settings and validation metrics."""

    settings: dict[str, Any]
    valid: dict[str, float]
    trials: int
    pruned: int  # trials that were stopped early
    columns: Pruned | None = None


class _AlreadyLocked(JournalFileOpenLock):
    """Stands in for Optuna's lock, which a kill would leave behind. The whole folder is claimed anyway."""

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


class _Search:
    """One study, and the runs of its trials."""

    def __init__(self, jobs: list[tuple[Settings, Task]], budget: Budget, started: float) -> None:
        first, task = jobs[0]
        self._budget, self._folder, self._seed, self._refits = budget, first.folder, first.seed, first.refit
        _drop_torn_end(journal := self._folder / JOURNAL)
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(journal), _AlreadyLocked(str(journal)))),
            study_name="slotgraph",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4),
            load_if_exists=True,
        )
        self._check_same_search(first, [task.name] if len(jobs) == 1 else None)
        self._started = started - self._study.user_attrs.get("seconds", 0)
        self._profile = profile_of(first, task)
        self._plans = {task.name: (plan, task, has_tables) for plan, task, has_tables in self._suited(jobs)}
        self._jobs = {task.name: settings for settings, task in jobs}
        if budget.prunes and any(plan.early_stopping_fraction for plan, *_ in self._plans.values()):
            raise JobError("--prune needs rows that no trial trains on; give --valid or --valid-after")

    def _check_same_search(self, settings: Settings, models: list[str] | None) -> None:
        files = identities([*settings.train, *settings.valid, *settings.side_files])
        written = {key: value for key, value in settings.written.items() if key not in CHANGEABLE}
        now = {"version": VERSION, "models": models, **written}
        if (then := self._study.user_attrs.get("search")) is None:
            self._study.set_user_attr("search", {"settings": now, "files": files})
            return
        now, before = flattened(now), flattened(then["settings"])
        if before["version"] == 1:  # which stored the defaults too, and no side files
            before = {key: before.get(key, value) for key, value in now.items()} | {"version": VERSION}
            files = files[: len(files) - len(settings.side_files)]
        defaults = Settings.of({"train": settings.train}).model_dump(
            mode="json", exclude={*CHANGEABLE, *SECTIONS}
        )
        now, before = defaults | now, defaults | before
        changed = [
            f"{key} was {shown(key, before.get(key))}, and is {shown(key, now.get(key))}"
            for key in {**before, **now}
            if before.get(key) != now.get(key)
        ]
        if changed := changed + changes(then["files"], files):
            raise JobError(
                f"cannot resume the search in {self._folder}: {'; '.join(changed)}. Choose another --out"
            )

    def _suited(self, jobs: list[tuple[Settings, Task]]) -> Iterator[tuple[Plan, Task, bool]]:
        """Yields each model that takes the features and labels: its plan, and whether it trains tables."""
        refusals = []
        for settings, task in jobs:
            try:
                plan = resolve(settings, task, self._profile)
                program = training_program(plan, task, self._profile.features, {}, Pace(1)).main
                yield plan, task, any(each.is_table for each in updates(program.graph).values())
            except (ProgramError, JobError) as error:
                refusals.append(error)
        if len(refusals) == len(jobs):
            raise refusals[0]

    def _trials(self, *states: TrialState) -> list[optuna.trial.FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states)

    def _is_out_of_time(self) -> bool:
        """Keeps back as long as the best trial took, for the last fit. One trial is always finished."""
        if not self._trials(TrialState.COMPLETE):
            return False
        kept_back = self._study.best_trial.user_attrs["seconds"] * (1 + self._refits * self._budget.members)
        return time.monotonic() - self._started + kept_back >= self._budget.seconds

    def _run_folder(self, drawn: Mapping[str, Any]) -> Path:
        """Names a trial's folder by its settings, so that one that was killed finds its checkpoints."""
        name = hashlib.sha256(json.dumps(drawn, sort_keys=True).encode()).hexdigest()[:12]
        return self._folder.absolute() / TRIALS / name

    def _train(self, drawn: Mapping[str, Any], watcher: Watcher | None, *, refit: bool) -> training.Outcome:
        plan, task, _ = self._plans[drawn["model"]]
        plan = plan.deriving({key: own for key, own in drawn.items() if key != "model"}, "drawn by tune")
        plan = plan.deriving({"out": str(self._run_folder(drawn)), "refit": refit})
        with quietly():
            return training.train(plan, task, self._profile, watcher)

    def _try(self, trial: optuna.Trial) -> None:
        name = trial.suggest_categorical("model", list(self._plans))
        started = time.monotonic()
        settings = {"model": name} | space.drawn(trial, *self._plans[name], self._profile)
        trial.set_user_attr("settings", settings)
        merits = [-math.inf]

        def watch(epoch: int, merit: float) -> None:
            merits.append(max(merits[-1], merit))
            trial.report(merits[-1], epoch)
            if trial.should_prune() or self._is_out_of_time():
                raise optuna.TrialPruned(f"pruned after epoch {epoch}")

        try:
            outcome = self._train(settings, watch, refit=False)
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
            result = format_metrics(outcome.valid) + ("  (the best so far)" if is_best else "")
            if is_best:
                self._publish(self._run_folder(settings))
        self._study.set_user_attr("seconds", time.monotonic() - self._started)
        brief = settings | ({"target_means": AUTO} if settings.get("target_means") else {})
        tried = " ".join(f"{key}={own}" for key, own in brief.items())
        log(f"trial {len(self._trials(*_ENDED))}: {result}  {tried}")

    def _publish(self, run: Path) -> None:
        export_inference_model(run / "model", self._folder / "model", to="fp32")
        for file in (run / name for name in (folder.METRICS, folder.RESOLVED_JOB, rare_counts.FILE)):
            if file.exists():
                write_file(self._folder / file.name, file.read_bytes())

    def _best(self) -> list[dict[str, Any]]:
        """Returns the settings of the best different trials, as many as the ensemble takes, in order."""
        trials = sorted(self._trials(TrialState.COMPLETE), key=lambda trial: -(trial.value or 0))
        different = {
            self._run_folder(each.user_attrs["settings"]): each.user_attrs["settings"] for each in trials
        }
        return list(different.values())[: self._budget.members]

    def _drop_losers(self) -> None:
        """Deletes the weights of all the trials but the best. Their records stay."""
        best = self._best()
        for settings in (trial.user_attrs["settings"] for trial in self._trials(*_ENDED)):
            run = self._run_folder(settings)
            for path in run.iterdir() if settings not in best and run.is_dir() else ():
                if path.name not in (folder.METRICS, folder.RESOLVED_JOB):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _train_without(
        self, drawn: Mapping[str, Any], dropped: list[str], *, refit: bool
    ) -> tuple[Path, training.Outcome]:
        """Trains the best trial's settings on fewer columns, with the target means that are left."""
        (whole, task, _), job = self._plans[drawn["model"]], self._jobs[drawn["model"]]
        run = self._run_folder({**drawn, "dropped": dropped})
        fewer = without_columns(job, self._profile.features.spec, dropped)
        fewer |= {"model": job.model, "out": str(run), "refit": refit}
        changes = {key: own for key, own in drawn.items() if key not in ("model", "group_copies")}
        with quietly(logging.ERROR):  # the trials have given the warnings
            profile = profile_of(job := Settings.of(job.written | fewer), task)
            means, left = (
                parsed_means(drawn.get("target_means", whole.target_means)),
                countable(profile.features),
            )
            changes["target_means"] = [each.written for each in means if left.keys() >= set(each.features)]
            plan = resolve(job, task, profile).deriving(changes, "drawn by tune")
            return run, training.train(plan, task, profile)

    def _prune(self, drawn: dict[str, Any]) -> tuple[Pruned, dict[str, float]]:
        """Publishes the pruned model, and returns what it saves and its validation metrics."""
        plan, tried = self._plans[drawn["model"]][0], set[Path]()
        valid = self._study.best_trial.user_attrs["valid"]
        if (self._run_folder(drawn) / folder.REFIT).exists():  # its model has seen the validation rows
            self._train(drawn, None, refit=False)

        def train(dropped: list[str]) -> Path:
            tried.add(run := self._train_without(drawn, dropped, refit=False)[0])
            return run

        rows = self._profile.rows.split.validation | plan.source.reading
        log(str(found := prune(best := self._run_folder(drawn), self._jobs[drawn["model"]], rows, train)))
        if found.dropped:
            best, outcome = self._train_without(drawn, found.dropped, refit=self._refits)
            valid = outcome.valid
        else:
            self._train(drawn, None, refit=self._refits)
        self._publish(best)
        for run in tried - {best}:
            shutil.rmtree(run)
        return found, valid

    def run(self) -> Tuned:
        for killed in self._trials(TrialState.RUNNING):
            self._study.enqueue_trial(killed.params)
            self._study.tell(killed.number, state=TrialState.FAIL)
        if not self._study.trials:
            self._study.enqueue_trial({"model": next(iter(self._plans)), **space.UNCHANGED})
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
        tuned = Tuned(best["settings"], best["valid"], ended, len(self._trials(TrialState.PRUNED)))
        if self._budget.prunes:
            columns, valid = self._prune(best["settings"])
            return tuned._replace(valid=valid, columns=columns)
        if self._refits:
            log("training the best again, with the validation rows")
        runs = list(map(self._run_folder, self._best()))
        for settings, run in zip(self._best(), runs, strict=True):
            if self._refits or not (run / folder.MODEL).exists():  # a smaller ensemble had dropped it
                self._train(settings, None, refit=self._refits)
        self._publish(runs[0])
        if runs[1:]:
            log(f"averaging the best {len(runs)} trials")
            write_ensemble([run / folder.MODEL for run in runs], self._folder / folder.MODEL)
        return tuned


def tune(written: Mapping[str, Any], budget: Budget, started: float) -> Tuned:
    """Searches what the job leaves open. `started` is when the user's wait began, by the monotonic clock."""
    if (settings := Settings.of(written)).source.is_stream:
        raise JobError(f"every trial reads the data, so tune cannot read {settings.source.name}")
    if is_remote(out := settings.folder):
        raise JobError(f"tune keeps its study in a local folder, not in {out}")
    if (out / folder.CHECKPOINTS).exists():
        raise JobError(f"{out} holds a run of `slotgraph train`; choose another --out")
    ARTIFACT.check_replaceable(out / folder.MODEL)
    if not (out / JOURNAL).exists():
        training.check_holds_no_model(settings, JOURNAL)
    if not validates(settings):
        written = {**written, "valid_fraction": _HELD_OUT}
    # Files or a date that the user sets aside may be meant for a later test, so they are not trained on.
    written = {"refit": bool(written.get("valid_fraction")), **written}
    if written.pop("mlflow", False):  # the result is logged, and not each trial
        tracking.check_mlflow()
    each = [written] if "model" in written else [{**written, "model": name} for name in models_for(written)]
    jobs = [(settings, task_of(settings)) for settings in map(Settings.of, each)]
    if budget.members > 1 and not all(task.takes_target_means for _, task in jobs):
        raise JobError("--ensemble averages the scores of click models, and this is none")
    if budget.prunes and (
        settings.features is not None or not all(task.takes_target_means for _, task in jobs)
    ):
        raise JobError("--prune drops the inferred columns of a click model, and this job has none")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    quiet = warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning)
    with claimed(out), unchanging_inputs(), quiet:
        tuned = _Search(jobs, budget, started).run()
    if settings.mlflow:
        tracking.log_to_mlflow(out / folder.MODEL, load_model(out).notes, tuned.valid)
    return tuned
