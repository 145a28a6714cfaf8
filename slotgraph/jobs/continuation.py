"""Going on from what is already there: this run's checkpoints, or an earlier run's weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.format import Checkpoint
from slotgraph.executor.checkpoint.series import Series, best_checkpoint_name, read_checkpoint
from slotgraph.executor.checkpoint.warm_start import warm_start
from slotgraph.executor.feed.features.fitted import FittedFeatures
from slotgraph.executor.feed.features.spec import FeatureSpec
from slotgraph.executor.folders import format_of
from slotgraph.executor.inference.artifact import ARTIFACT, Artifact
from slotgraph.executor.scope import Scope
from slotgraph.graph.program import Program
from slotgraph.jobs.config import Job, JobError
from slotgraph.jobs.progress import log

CHECKPOINTS = "checkpoints"
# What a job may change and still resume. The interrupted pass's own files are checked when it goes on.
_CHANGEABLE = {
    "out",
    "train",
    "valid",
    "epochs",
    "patience",
    "threads",
    "max_bad_lines",
    "checkpoint_every",
    "keep_checkpoints",
}


def fixed_settings(job: Job) -> dict[str, Any]:
    return job.model_dump(mode="json", exclude=_CHANGEABLE)


def resumed_features(job: Job, folder: Path) -> FittedFeatures | None:
    """The features of the run in this folder, which are never fitted again, or None if it is new."""

    def read(checkpoint: Checkpoint) -> FittedFeatures | None:
        then, now = checkpoint.data.get("loop", {}).get("state", {}).get("settings"), fixed_settings(job)
        if then is None:
            raise JobError(
                f"{folder} holds checkpoints that `slotgraph train` didn't write; choose another --out"
            )
        # A setting that an earlier release lacked had its default.
        defaults = {key: field.default for key, field in Job.model_fields.items()}
        changes = [
            f"{key} was {old!r}, and is {now[key]!r}"
            for key in now
            if (old := then.get(key, defaults[key])) != now[key]
        ]
        if changes:
            raise JobError(
                f"cannot resume the run in {folder.parent}: {'; '.join(changes)}. "
                "Choose another --out, with --init-from to keep the weights"
            )
        return checkpoint.extras.features()

    return Series(folder).newest(read)


@dataclass(frozen=True)
class EarlierRun:
    path: Path  # of its best checkpoint, or of its model
    features: FittedFeatures

    @classmethod
    def open(cls, folder: Path) -> "EarlierRun":
        path = next((folder / name for name in (CHECKPOINTS, "model") if (folder / name).is_dir()), folder)
        if format_of(path) == ARTIFACT.name:
            artifact = Artifact.open(path)
            features = Extras(artifact.data, artifact.arrays).features()
        else:
            last = read_checkpoint(path, lambda checkpoint: checkpoint)
            best = None if last.folder == path else best_checkpoint_name(last)
            path, features = path / best if best else last.folder, last.extras.features()
        if features is None:
            raise JobError(
                f"{folder} has no fitted features, so its rows can't be matched with values in files"
            )
        return cls(path, features)

    def treating_columns_alike(self, inferred: FeatureSpec) -> FeatureSpec:
        """Today's sample may suggest another kind for a column, which would cost it what it has learned."""
        known = {feature.name: feature for feature in self.features.spec.features}
        return inferred.model_copy(
            update={"features": [known.get(each.name, each) for each in inferred.features]}
        )

    def give_weights(self, program: Program, scope: Scope, features: FittedFeatures) -> None:
        # The models name a table PURPOSE.TABLE. One whose rows now mean other values starts afresh.
        _, kept = features.continuing(self.features)
        tables = (op.output for op in program.graph.of_kind("table"))
        skip = [name for name in tables if name.partition(".")[2] not in kept]
        log(f"starting from {self.path}\n{warm_start(program, self.path, skip=skip, scope=scope)}")
