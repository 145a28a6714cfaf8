"""The task of predicting each row's labels. The other tasks say only how they differ from it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.data.datasets.pairs import draw_pairs
from slotgraph.executor.data.features.background import Background, draw_background, units_of
from slotgraph.executor.data.features.fit.fitting import Fit, Prepared, one_class_error, sample_rows
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.drafting import Stated, check_labelled, infer_time_format
from slotgraph.executor.data.features.infer.order import row_order
from slotgraph.executor.data.features.plan.times import ORDER, read_time
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.serving.explaining import Explainer
from slotgraph.graph.program import Variable
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import columns, counters, inputs, target_means
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import Model, Signature
from slotgraph.jobs.scoring.segments import Segment, by_segment
from slotgraph.jobs.settings.model_sources import MODELS
from slotgraph.jobs.settings.schema import Settings, refuse
from slotgraph.jobs.settings.sections import checked_options
from slotgraph.jobs.settings.values import AUTO
from slotgraph.jobs.source import Split, TrainingRows, evenly
from slotgraph.jobs.tasks.examples import Examples, Spooled, Streamed
from slotgraph.jobs.tasks.log_rows import LogRows
from slotgraph.models import Inputs, Outputs
from slotgraph.models.defaults import Shape
from slotgraph.models.heads import RANKING_LOSSES

if TYPE_CHECKING:  # it imports JAX, which scoring does without
    from slotgraph.executor.scope import Scope


class Evaluation(NamedTuple):
    """What `eval` prints."""

    examples: int
    metrics: dict[str, float]
    segments: Sequence[Segment] = ()


def in_memory(block: Block, batch_size: int) -> InMemoryDataset:
    dataset = InMemoryDataset()
    dataset.init(batch_size)
    dataset.load_into_memory(block)
    return dataset


@dataclass(frozen=True)
class Task:
    """A kind of job, with the model that does it. It owns the features, examples, evaluation and refusals."""

    name: str  # of the model, without the path of its source
    model: Callable[..., Any]

    model_class: ClassVar[type[Model]] = Model
    takes_target_means: ClassVar[bool] = True
    arranges_rows: ClassVar[bool] = True  # otherwise the task has its own order, and its own hold-out
    most_examples: ClassVar[float] = 1e7  # that are worth training on, over all the epochs of a shorter log
    reads_every_column: ClassVar[bool] = True  # that is not ignored

    @property
    def is_bundled(self) -> bool:
        return MODELS.get(self.name) is self.model

    @property
    def keeps_singletons(self) -> bool:
        """Whether an id that was seen once is worth a row. Through a target mean, its one label tells."""
        defaults = getattr(self.model, "defaults", None)
        return self.takes_target_means and bool(
            defaults and defaults(Shape(10**6, 1)).get("target_means") == AUTO
        )

    def check(self, settings: Settings) -> None:
        """Refuses the settings that cannot work for this task, or would have no effect."""
        checked_options("model", settings.model, self.model, given=1)
        for key, why in self._unused_keys().items():
            if getattr(settings, key) not in (Settings.model_fields[key].default, []):
                raise JobError(f"`{key}` has no effect {why}")
        directions = [self._direction(metric) for metric in settings.metrics or ()]
        must_rank = "chooses the best epoch, so more or less of it must be better"
        problems = {
            f"the first of `metrics` {must_rank}": directions and not directions[0],
            f"`stop_on` {must_rank}": settings.stop_on and not self._direction(settings.stop_on),
            "`refit` trains again with the validation rows, and the job has none": (
                settings.refit
                and settings.epochs is not None
                and not (self.validates(settings) or settings.early_stopping_fraction)
            ),
            "`target_means` is for a click model": (settings.target_means and not self.takes_target_means),
            "`label_delay` is for a click model": (settings.label_delay and not self.takes_target_means),
            "beside `features`, `time` only serves `valid_after`; list a feature of kind time": (
                settings.time and settings.features is not None and not self.needs_time(settings)
            ),
        }
        refuse(problems)

    def _unused_keys(self) -> dict[str, str]:
        return dict.fromkeys(["history_length", "holdout", "exclude_seen"], "without --user and --item")

    def _direction(self, metric: str) -> int:
        return measures.measure(metric).direction

    def needs_time(self, settings: Settings) -> bool:
        """Whether the column of times serves more than its features."""
        has_timed_join = any("time" in each for each in settings.join)
        return (
            bool(settings.valid_after or settings.label_delay or has_timed_join)
            or settings.row_order == "time"
        )

    def _time_format(self, settings: Settings) -> str | None:
        if settings.features is None:  # inferring features finds it too
            return None
        format = infer_time_format(settings.source.raw(), str(settings.time))
        return None if format == ORDER else format

    def _stated(self, settings: Settings) -> Stated:
        time = settings.time and {
            "column": settings.time,
            "format": settings.time_format or self._time_format(settings),
        }
        same = settings.model_dump(
            include={"id", "weight", "group", "ignore", "categorical", "numeric", "missing"}
        )
        same["categorical"] += [settings.position] if settings.position else []
        return Stated(
            label=columns.labels_of(settings, settings.label), time=time, joins=settings.join, **same
        )

    def _adjust(self, settings: Settings, features: columns.Features, spec: FeatureSpec) -> None:
        columns.share_tables(features, settings.tables)

    def feature_spec(self, settings: Settings, *, needs_label: bool = True) -> FeatureSpec:
        spec = columns.feature_spec(settings, stated := self._stated(settings), self._adjust)
        if needs_label and stated.label is None:
            check_labelled(spec)
        return spec

    def check_labels(self, fit: Fit, source: RawSource) -> None:
        if fit.one_class:
            raise one_class_error(*fit.one_class[0], source)

    def with_events(
        self, settings: Settings, features: FittedFeatures, earlier: FittedFeatures | None
    ) -> FittedFeatures:
        """Adds the features that come from a user's earlier events, with those that an earlier run stored."""
        return features

    def rows(self, settings: Settings, rows: TrainingRows) -> TrainingRows:
        """Returns the rows as the task's examples."""
        return LogRows.of(rows, settings, rows.features) if rows.features.spec.reads_events else rows

    def completed(self, rows: TrainingRows, earlier: FittedFeatures | None) -> TrainingRows:
        """Adds to the features what only the examples show, and refuses them if they are of no use."""
        return rows

    def choices(self, settings: Settings, rows: TrainingRows) -> list[tuple[dict[str, Any], str]]:
        """Returns the settings that these examples call for, with the reasons."""
        return []

    @classmethod
    def validates(cls, settings: Settings) -> bool:
        return settings.names_validation

    def without_validation(self, plan: Settings) -> dict[str, Any]:
        """Returns the changes that make a plan train on its validation rows too."""
        train = list(dict.fromkeys([*plan.train, *plan.valid]))
        dropped = dict.fromkeys(["valid_fraction", "valid_after", "early_stopping_fraction"])
        dropped |= dict.fromkeys(
            [] if self.needs_time(plan.model_copy(update=dropped)) else ["time", "time_format"]
        )
        return dropped | {"train": train, "valid": [], "refit": False, "checks_per_epoch": 1}

    @classmethod
    def split(cls, settings: Settings, prepared: Prepared) -> Split:
        if settings.valid_after is not None:
            format = prepared.spec.time.format if prepared.spec.time else settings.time_format
            if (seconds := read_time(settings.valid_after, format)) is None:
                formats = f"ISO 8601, such as 2024-03-07, or in {settings.time_format or 'Unix time'}"
                raise JobError(f"valid_after: {settings.valid_after!r} is not a time in {formats}")
            later = {"period": (seconds, inf)}
            return Split(train_period=(-inf, seconds), valid_files=settings.train, selection=later)
        if settings.valid_fraction is None:
            return Split(valid_files=settings.valid)
        sample, total = sample_rows(
            plan := prepared.plan(), settings.source.raw(prepared.spec), current_workers()
        )
        if total < 2:
            raise JobError("a single example cannot be split into training and validation")
        first = min(max(total - round(total * settings.valid_fraction), 1), total - 1)
        order = row_order(sample.block(plan.fields), plan.extractor.spec)
        return Split((0, first), valid_files=settings.train, valid_rows=(first, total), order=order)

    def compared_within(self, plan: Settings, spec: FeatureSpec) -> str | None:
        """Returns the column of the groups whose rows the loss compares, which a hold-out keeps together."""
        return spec.group_name if (plan.loss or {}).get("name") in RANKING_LOSSES else None

    def _click(self, label: Variable | None) -> Variable | None:
        return label

    def inputs(self, plan: Settings, features: FittedFeatures, shares: inputs.ClassShares) -> Inputs:
        """Declares the model's inputs in the default program."""
        fields, labels = inputs.fields(features), inputs.objectives(plan, features, shares)
        dense = inputs.dense_values(plan, features)
        growth = inputs.growth(plan, features, self._click(labels[0].label if labels[0].is_binary else None))
        weight, group = (inputs.only_feed(features, role) for role in ("sample_weight", "group"))
        weight = weight if weight is None or plan.mean_weight == 1 else weight / plan.mean_weight
        found = Inputs(
            [replace(field, growth=growth) for field in fields],
            dense,
            labels,
            weight,
            group,
            position=inputs.position(features),
            number_makers=inputs.number_makers(features, dense),
        )
        means = (
            counters.declared(features)
            if features.spec.counters
            else target_means.declared(plan, features, found)
        )
        return found if means is None else replace(found, dense=[*dense, means], target_means=means)

    def check_outputs(self, outputs: Outputs, inputs: Inputs) -> None:
        if inputs.position and inputs.position.name not in outputs.loss.program.graph.ancestors(
            [outputs.loss.name]
        ):
            raise JobError(
                f"`position` has no effect, as {self.name} has a loss of its own and doesn't call head()"
            )
        for each in inputs.tasks:
            score = outputs.scores.get(each.name)
            if not isinstance(score, Variable) or score.shape != (-1, each.width) or score.lod_level:
                wanted = f"a score of [batch, {each.width}] under {each.name!r}"
                raise JobError(f"{self.name} must give {wanted}, not {score!r}")

    def examples(self, plan: Settings, rows: TrainingRows, signature: Signature, scope: "Scope") -> Streamed:
        """Returns what arranges the rows for each epoch."""
        group = self.compared_within(plan, rows.features.spec)
        if signature.negatives:
            return _Pairs(plan, rows, scope, signature.negatives)
        return (
            Spooled(plan, rows, scope, group)
            if plan.needs_spool or signature.sees_means or rows.features.spec.reads_events
            else Streamed(plan, rows)
        )

    def background(self, model: Model, rows: TrainingRows) -> Background | None:
        """Returns what the model's scores are explained against."""
        units, sample = units_of(rows.features), rows.scoring_sample
        drawn, centres = draw_background(units, sample), {}
        for name, kind, variable, _ in model.outputs:

            def score(block: Block, variable: str = variable) -> np.ndarray:
                return model.collect(in_memory(block, model.batch_size), [variable])[0]

            centres[name] = (
                Explainer(score, kind, model.feeds_of([variable]), units, drawn).centred(sample).centres
            )
        return Background(drawn, centres)

    def training_sample(self, model: Model, rows: TrainingRows, size: int) -> Dataset:
        """Returns some of the training rows, for a model that has no validation."""
        return in_memory(evenly(rows.scoring_sample, size), model.batch_size)

    @classmethod
    def evaluate(
        cls,
        model: Any,
        files: Sequence[str],
        metrics: Sequence[str],
        by: str | None,
        report: Path | None,
        reading: Mapping[str, Any],
    ) -> Evaluation:
        from slotgraph.jobs.scoring.report import every_metric, write_report

        shown = model.columns(metrics)
        metrics = every_metric(model, shown) if report else metrics
        segments = by_segment(model, files, by, shown, reading) if by else []
        result = model.evaluate_with_progress(model.dataset(files, **reading), "evaluating", metrics)
        if report:
            write_report(report, model, files, result, metrics, reading, by, segments)
        return Evaluation(result.examples, {name: result[name] for name in shown}, segments)


class _Pairs(Spooled):
    """Draws a better and a worse example of a group together, afresh in each epoch, from rows in memory."""

    def __init__(
        self, plan: Settings, rows: TrainingRows, scope: "Scope", negatives: Mapping[str, str]
    ) -> None:
        super().__init__(plan, rows, scope, rows.features.spec.group_name)
        self._negatives = negatives

    @cached_property
    def _block(self) -> Block:
        return Block.concat(
            list(self.blocks() if self._plan.early_stopping_fraction else self._rows.blocks())
        )

    def _pairs(self, block: Block, epoch: int) -> InMemoryDataset:
        label, seed, dataset = self._rows.features.spec.labels[0].name, self._plan.seed, InMemoryDataset()
        dataset.init(self._plan.batch_size, seed=seed)
        dataset.load_into_memory(draw_pairs(block, label, str(self._group), self._negatives, seed, epoch))
        dataset.set_epoch(epoch)
        dataset.local_shuffle()
        dataset.summary = self._rows.summary
        return dataset

    def round(self, number: int) -> Examples:
        return self._pairs(self._block, number)

    @contextlib.contextmanager
    def last_pass(self) -> Iterator[Examples]:
        """Makes it a whole epoch, as the held-out rows alone may have no pairs."""
        yield self._pairs(Block.concat(list(self._rows.blocks())), 0)
