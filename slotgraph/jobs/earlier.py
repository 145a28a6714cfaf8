"""The run that `init_from` names, from which a new one takes its vocabularies and first weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.format import Checkpoint
from slotgraph.executor.checkpoint.series import Series, best_checkpoint_name
from slotgraph.executor.data.features.fitted import FittedFeatures, crossed_numbers
from slotgraph.executor.data.features.spec import FeatureSpec, Time
from slotgraph.executor.data.files.identity import Identities
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.export.artifact import ARTIFACT, Artifact
from slotgraph.executor.export.promotions import live_paths
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.folders import format_of
from slotgraph.executor.tables.rows import read_all
from slotgraph.executor.training.warm_start import warm_start
from slotgraph.graph.errors import StorageError
from slotgraph.graph.program import Program
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.features.columns import is_stated
from slotgraph.jobs.features.inputs import feature_tables
from slotgraph.jobs.progress import log
from slotgraph.jobs.run.folder import CHECKPOINTS, FINAL, REFIT, RESOLVED_JOB
from slotgraph.jobs.run.stored import StoredRun
from slotgraph.jobs.scoring.model import Notes
from slotgraph.jobs.settings.files import read_settings
from slotgraph.jobs.settings.schema import Settings
from slotgraph.models.inputs import CALIBRATION


@dataclass(frozen=True)
class EarlierRun:
    """A finished run, one of its checkpoints, or its model."""

    path: Path  # of its best checkpoint, which has the optimizer's state too, or of its model
    features: FittedFeatures
    notes: Notes
    model: Path | None  # for when that checkpoint turns out to be damaged

    @classmethod
    def open(cls, folder: Path) -> "EarlierRun":
        if live_paths(folder):
            raise JobError(f"{folder} holds promoted models; give --init-from the run that made the live one")
        model = folder / "model" if (folder / "model").is_dir() else None
        job = read_settings(folder / RESOLVED_JOB) if (folder / RESOLVED_JOB).is_file() else {}
        if (
            model
            and job.get("early_stopping_fraction")
            and not job.get("refit")
            and (folder / FINAL).is_dir()
        ):
            return replace(cls.open(model), path=folder / FINAL, model=model)
        run = folder / REFIT if job.get("refit") else folder
        series = run / CHECKPOINTS if (run / CHECKPOINTS).is_dir() else folder
        last = Series(series).newest(lambda checkpoint: checkpoint)
        if last is None and format_of(path := model or folder) == ARTIFACT.name:
            artifact = Artifact.open(path)
            features, notes = Extras(artifact.data, artifact.arrays).features(), Notes.of(artifact.data)
        else:
            path = series / (best_checkpoint_name(last) or last.folder.name) if last else folder
            stored = StoredRun.of(checkpoint := last or Checkpoint(path))
            features, notes = checkpoint.extras.features(), stored.notes if stored else Notes()
        if features is None:
            raise JobError(f"{folder} has no fitted features, so its rows can't be matched with raw values")
        return cls(path, features, notes, model)

    def crossed_boundaries(self, spec: FeatureSpec) -> dict[str, np.ndarray]:
        """Returns the boundaries of the crossed numbers that keep their buckets, for the crosses to use."""
        names = [each.name for each in crossed_numbers(spec) if each in self.features.spec.features]
        return {name: state for name, state in self.features.states.items() if name in names}

    def class_shares(self, today: dict[str, list[float]], plan: Settings) -> dict[str, list[float]]:
        """Returns the shares that the heads start from.

        Its weights have learned what is left beside its own offsets, so those stay, but for a change in how
        the negatives are sampled.
        """
        labels, own = self.features.spec.labels, self.notes.class_shares
        known = {label.name for label in labels}
        shares = {name: each for name, each in today.items() if name not in known}
        shares |= {name: each for name, each in own.items() if len(each) == len(today.get(name, ()))}
        change = plan.negatives_kept / self.notes.chosen.get("negatives_kept", plan.negatives_kept)
        if change != 1 and labels[0].name in today:
            negative, positive = shares.get(labels[0].name, (0.5, 0.5))
            shares[labels[0].name] = [
                each / (negative * change + positive) for each in (negative * change, positive)
            ]
        return shares

    def can_add(self, files: Identities, features: FittedFeatures) -> bool:
        """Whether its target means may count these files too. A row counted twice would see its own label."""
        return self.features.spec.labels[:1] == features.spec.labels[:1] and not any(
            new[0] == old[0] or list(new[1:]) == list(old[1:]) for new in files for old in self.notes.counted
        )

    def lined_up(self, spec: FeatureSpec, settings: Settings) -> FeatureSpec:
        """Puts features in their earlier places, as the first layer's weights expect. New ones fill gaps.

        A column also keeps its earlier kind and rules for keys, or it would lose what it has learned.
        """
        known = {feature.name: feature for feature in self.features.spec.own_features}
        today: dict[str, Any] = {}
        for feature in spec.features:
            column = feature.sources[0] if feature.sources and feature.kind != "cross" else None
            before = {
                name: each for name, each in known.items() if each.kind != "cross" and each.source == column
            }
            is_free = column and not is_stated(settings, column) and not is_stated(settings, feature.name)
            if column and find_name(column, filter(None, [settings.time])):  # it keeps its parts alone
                is_free = is_free and all(isinstance(each, Time) for each in before.values())
                before = {
                    name: each.model_copy(update={"format": getattr(feature, "format", None)})
                    for name, each in before.items()
                }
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

    def warn_of_lost_columns(self, spec: FeatureSpec, settings: Settings) -> None:
        """Names the columns that it learned from and that the new run lacks, unless that ignores them."""
        read = [*(column for each in spec.features for column in each.sources), *(settings.ignore or ())]
        earlier = dict.fromkeys(column for each in self.features.spec.own_features for column in each.sources)
        if lost := [column for column in earlier if not find_name(column, read)]:
            has_lost_joins = len(self.features.spec.joins or ()) > len(spec.joins or ())
            notice(
                f"warning: the earlier run learned from {', '.join(map(repr, lost))}, and this one will not"
                + "; to keep a side table, give its --join and --join-key again" * has_lost_joins
            )

    def give_weights(self, plan: Settings, program: Program, scope: Scope, features: FittedFeatures) -> None:
        # A table whose rows now mean other values starts afresh.
        _, kept = features.continuing(self.features)
        skip = [name for name, table in feature_tables(program, features).items() if table not in kept]
        skip += [name for name, own in target_means.tables(plan, features).items() if not own <= kept]
        old, new = (each.spec.counters and each.spec.counters.keys for each in (self.features, features))
        if old and old != new:  # the layers would take one counter for another
            skip += [op.output for op in program.graph.of_kind("parameter")]
        try:
            log(f"starting from {self.path}\n{warm_start(program, self.path, skip=skip, scope=scope)}")
        except StorageError as error:
            if self.model is None:
                raise
            notice(f"passing over a checkpoint: {error}")
            EarlierRun.open(self.model).give_weights(plan, program, scope, features)
        # Training outdates a calibration. Without any, the earlier one holds, which only the model has.
        fitted = Artifact.open(self.model).arrays if plan.epochs == 0 and self.model else {}
        for name in (name for name in program.graph.types if name.startswith(CALIBRATION)):
            if name in fitted or plan.epochs != 0:
                scope.set(name, read_all(fitted[name]) if name in fitted else np.array([1, 0], np.float32))
