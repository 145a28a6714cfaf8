"""The task of predicting each row's labels. The other tasks say only how they differ from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.data.datasets.pairs import draw_pairs
from slotgraph.executor.data.features.fit.fitting import Fit, Prepared, one_class_error, split_prepared
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.drafting import Stated, check_labelled, infer_time_format
from slotgraph.executor.data.features.plan.times import ORDER, read_time
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.graph.program import Variable
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import columns, inputs, target_means
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import Model, Signature
from slotgraph.jobs.scoring.segments import Segment, by_segment
from slotgraph.jobs.settings.model_sources import MODELS
from slotgraph.jobs.settings.schema import Settings, refuse
from slotgraph.jobs.settings.sections import checked_options
from slotgraph.jobs.source import Split, TrainingRows
from slotgraph.models import Inputs, Outputs

Epochs = Callable[[int], Dataset]  # gives the dataset of an epoch, by its number


class Evaluation(NamedTuple):
    """What `eval` prints."""

    examples: int
    metrics: dict[str, float]
    segments: Sequence[Segment] = ()


def in_memory(block: Block, batch_size: int, seed: int = 0, shuffle: int | None = None) -> InMemoryDataset:
    """Returns a dataset of these examples. `shuffle` numbers their order, if they are to be shuffled."""
    dataset = InMemoryDataset()
    dataset.init(batch_size, seed=seed)
    dataset.load_into_memory(block)
    if shuffle is not None:
        dataset.set_epoch(shuffle)
        dataset.local_shuffle()
    return dataset


@dataclass(frozen=True)
class Task:
    """A kind of job, with the model that does it. It owns the features, examples, evaluation and refusals."""

    name: str  # of the model, without the path of its source
    model: Callable[..., Any]

    model_class: ClassVar[type[Model]] = Model
    takes_target_means: ClassVar[bool] = True
    regularises_long_logs: ClassVar[bool] = False  # otherwise they get the plain, fast recipe
    reads_every_column: ClassVar[bool] = True  # that is not ignored

    @property
    def is_bundled(self) -> bool:
        return MODELS.get(self.name) is self.model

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
                settings.refit and not self.validates(settings)
            ),
            "`target_means` is for a click model, on rows that are not a log of events": (
                settings.target_means and not self.takes_target_means
            ),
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
        return bool(settings.valid_after)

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

    def completed(
        self, settings: Settings, rows: TrainingRows, earlier: FittedFeatures | None
    ) -> tuple[TrainingRows, int]:
        """Adds any features that need the fitted ones, and returns the rows with their number of examples."""
        return rows, rows.summary.examples

    @classmethod
    def validates(cls, settings: Settings) -> bool:
        return settings.names_validation

    def without_validation(self, plan: Settings) -> dict[str, Any]:
        """Returns the changes that make a plan train on its validation rows too."""
        train = list(dict.fromkeys([*plan.train, *plan.valid]))
        dropped = dict.fromkeys(["valid_fraction", "valid_after", "time", "time_format"])
        return dropped | {"train": train, "valid": [], "refit": False}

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
        source = settings.source.raw(prepared.spec)
        first, last = split_prepared(prepared, source, settings.valid_fraction, current_workers())
        return Split(first, valid_files=settings.train, valid_rows=last)

    def compared_within(self, plan: Settings, spec: FeatureSpec) -> str | None:
        """Returns the column of the groups whose rows the loss compares, which a hold-out keeps together."""
        return spec.group_name if (plan.loss or {}).get("name") == "pairwise" else None

    def _click(self, label: Variable | None) -> Variable | None:
        return label

    def inputs(self, plan: Settings, features: FittedFeatures, shares: inputs.ClassShares) -> Inputs:
        """Declares the model's inputs in the default program."""
        fields, labels = inputs.fields(features), inputs.objectives(plan, features, shares)
        dense = inputs.dense_values(plan, features)
        growth = inputs.growth(plan, features, self._click(labels[0].label if labels[0].is_binary else None))
        weight, group = (inputs.only_feed(features, role) for role in ("sample_weight", "group"))
        found = Inputs([replace(field, growth=growth) for field in fields], dense, labels, weight, group)
        return replace(found, dense=[*dense, *target_means.declared(plan, features, found)])

    def check_outputs(self, outputs: Outputs, inputs: Inputs) -> None:
        for each in inputs.tasks:
            score = outputs.scores.get(each.name)
            if not isinstance(score, Variable) or score.shape != (-1, each.width) or score.lod_level:
                wanted = f"a score of [batch, {each.width}] under {each.name!r}"
                raise JobError(f"{self.name} must give {wanted}, not {score!r}")

    def epochs(
        self, plan: Settings, rows: TrainingRows, signature: Signature, held: Block | None = None
    ) -> Epochs:
        """Returns each epoch's examples: all the training rows, or those that are `held` in memory."""
        if signature.negatives:
            return _pairs(plan, rows, signature, held or Block.concat(list(rows.blocks())))
        if held:
            return lambda at: in_memory(held, plan.batch_size, plan.seed, at if plan.shuffle_buffer else None)
        dataset = rows.dataset(plan.batch_size, shuffle_buffer=plan.shuffle_buffer, seed=plan.seed)
        if plan.epochs is None or plan.epochs > 1:
            dataset.expect_more_passes()

        def epoch(number: int) -> Dataset:
            dataset.set_epoch(number)
            return dataset

        return epoch

    def training_sample(self, model: Model, rows: TrainingRows, size: int) -> Dataset:
        """Returns the first training rows, for a model that has no validation."""
        return in_memory(rows.head(size), model.batch_size)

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


def _pairs(plan: Settings, rows: TrainingRows, signature: Signature, examples: Block) -> Epochs:
    """Draws a better and a worse example of a group together, afresh in each epoch."""
    label, group = rows.features.spec.labels[0].name, str(rows.features.spec.group_name)

    def epoch(number: int) -> Dataset:
        pairs = draw_pairs(examples, label, group, signature.negatives, plan.seed, number)
        dataset = in_memory(pairs, plan.batch_size, plan.seed, number)
        dataset.summary = rows.summary
        return dataset

    return epoch
