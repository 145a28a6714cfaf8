"""Going on from what is already there: this run's checkpoints, or an earlier run's weights."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.format import Checkpoint
from slotgraph.executor.checkpoint.series import Series, best_checkpoint_name
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.identity import Identities
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.export.artifact import ARTIFACT, Artifact
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.folders import format_of
from slotgraph.executor.training.warm_start import warm_start
from slotgraph.graph.errors import StorageError
from slotgraph.graph.program import Program
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.features.columns import is_stated
from slotgraph.jobs.progress import log
from slotgraph.jobs.run.programs import feature_tables
from slotgraph.jobs.run.records import RESOLVED_JOB
from slotgraph.jobs.settings.files import read_settings
from slotgraph.jobs.settings.schema import PLACEMENT_KEYS, Job, Pace
from slotgraph.jobs.settings.sections import plain_defaults

CHECKPOINTS, REFIT = "checkpoints", "refit"
# What a job may change and still resume. The interrupted pass's own files are checked when it goes on.
_CHANGEABLE = {
    "out",
    "train",
    "valid",
    "epochs",
    "patience",
    "refit",
    "threads",
    "max_bad_lines",
    "checkpoint_every",
    "checkpoint_seconds",
    "keep_checkpoints",
    "tensorboard",
    *PLACEMENT_KEYS,
}
_NEWER_DEFAULTS = ("rate_fields",)


def fixed_settings(job: Job) -> dict[str, Any]:
    settings = job.model_dump(mode="json", exclude=_CHANGEABLE)
    settings["model"]["name"] = job.model_name  # the program itself is compared, wherever its source lies
    return settings


class Resumed(NamedTuple):
    """What never changes in a run, as its checkpoints have it."""

    job: Job
    features: FittedFeatures
    pace: Pace
    chosen: dict[str, Any]


def resumed_run(given: Job, folder: Path) -> Resumed | None:
    """None if the run is new."""

    def read(checkpoint: Checkpoint) -> Resumed | None:
        state = checkpoint.data.get("loop", {}).get("state", {})
        if (then := state.get("settings")) is None:
            raise JobError(
                f"{folder} holds checkpoints that `slotgraph train` didn't write; choose another --out"
            )
        # Defaults have changed since some runs began, and those go on with what they had.
        unstated = [key for key in _NEWER_DEFAULTS if key not in given.stated and then.get(key) is None]
        chosen = state.get("chosen", {})
        kept = {key: value for key, value in chosen.items() if key != "epochs" or not given.validates}
        now = fixed_settings(job := given.model_copy(update=dict.fromkeys(unstated)).with_chosen(kept))
        # A setting that an earlier release lacked had its default.
        defaults = {key: each.default for key, each in Job.model_fields.items()}
        options = json.loads(json.dumps(plain_defaults(job.model_function, given=1)))  # tuples as stored
        then = then | {"model": options | then["model"]}
        changes = [
            f"{key} was {old!r}, and is {now[key]!r}"
            for key in now
            if (old := then.get(key, defaults[key])) != now[key] != state.get("resolved", then).get(key, old)
        ]
        if changes:
            raise JobError(
                f"cannot resume the run in {folder.parent}: {'; '.join(changes)}. "
                "Choose another --out, with --init-from to keep the weights"
            )
        features = checkpoint.extras.features()
        if job.is_stream:  # each stream that is read to its end counts as an epoch
            job = job.model_copy(update={"epochs": len(state["epochs"]) + 1})
        return Resumed(job, features, Pace(*state["pace"]), chosen) if features else None

    return Series(folder).newest(read)


@dataclass(frozen=True)
class EarlierRun:
    """The finished run that a new job takes its features and first weights from."""

    path: Path  # of its best checkpoint, which has the optimizer's state too, or of its model
    features: FittedFeatures
    model: Path | None = None  # for when that checkpoint turns out to be damaged
    chosen: dict[str, Any] = field(default_factory=dict)  # the defaults that it took from its data
    counted: Identities = ()  # the files in its target means. A model knows no paths

    @classmethod
    def open(cls, folder: Path) -> "EarlierRun":
        model = folder / "model" if (folder / "model").is_dir() else None
        is_refitted = (job := folder / RESOLVED_JOB).is_file() and read_settings(job).get("refit")
        run = folder / REFIT if is_refitted else folder
        series = run / CHECKPOINTS if (run / CHECKPOINTS).is_dir() else folder
        last = Series(series).newest(lambda checkpoint: checkpoint)
        if last is not None:
            path, extras = series / (best_checkpoint_name(last) or last.folder.name), last.extras
        elif format_of(path := model or folder) == ARTIFACT.name:
            artifact = Artifact.open(path)
            extras = Extras(artifact.data, artifact.arrays)
        else:
            extras = Checkpoint(path).extras
        if (features := extras.features()) is None:
            raise JobError(
                f"{folder} has no fitted features, so its rows can't be matched with values in files"
            )
        state = extras.data.get("loop", {}).get("state", extras.data)
        return cls(path, features, model, state.get("chosen", {}), state.get("counted", ()))

    def can_add(self, files: Identities, features: FittedFeatures) -> bool:
        """To its target means. An example that was counted twice would find its own label in them."""
        return self.features.spec.labels[:1] == features.spec.labels[:1] and not any(
            new[0] == old[0] or list(new[1:]) == list(old[1:]) for new in files for old in self.counted
        )

    def lined_up(self, spec: FeatureSpec, job: Job) -> FeatureSpec:
        """Features in their earlier places, as a first layer's weights expect; new ones fill the gaps.

        Today's sample may also suggest other kinds for a column, which would cost it what it has learned. So
        would other rules for keys.
        """
        known, today = (
            {feature.name: feature for feature in self.features.spec.own_features},
            dict[str, Any](),
        )
        for feature in spec.features:
            column = feature.sources[0] if feature.sources and feature.kind != "cross" else None
            before = {
                name: each for name, each in known.items() if each.kind != "cross" and each.source == column
            }
            is_free = column and not is_stated(job, column) and not is_stated(job, feature.name)
            today |= before if before and is_free else {feature.name: feature}
        new = (feature for name, feature in today.items() if name not in known)
        placed = [today.get(name) or next(new, None) for name in known]
        # Each class has its own output, so the classes keep their places too.
        classes = {label.name: label.classes for label in self.features.spec.labels}
        labels = [
            each.model_copy(update={"classes": each.classes or classes.get(each.name)})
            if each.kind == "class"
            else each
            for each in spec.labels
        ]
        features = [*filter(None, placed), *new]
        return spec.model_copy(update={"features": features, "labels": labels}).with_rules_of(
            self.features.spec
        )

    def give_weights(self, job: Job, program: Program, scope: Scope, features: FittedFeatures) -> None:
        # A table whose rows now mean other values starts afresh.
        _, kept = features.continuing(self.features)
        skip = [name for name, table in feature_tables(program, features).items() if table not in kept]
        skip += [name for name, own in target_means.tables(job, features).items() if not own <= kept]
        try:
            log(f"starting from {self.path}\n{warm_start(program, self.path, skip=skip, scope=scope)}")
        except StorageError as error:
            if self.model is None:
                raise
            notice(f"passing over a checkpoint: {error}")
            EarlierRun.open(self.model).give_weights(job, program, scope, features)
