"""What a job file and the flags of `slotgraph train` can say."""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from slotgraph.executor.data import standard_input
from slotgraph.executor.system.locations import as_path
from slotgraph.graph.builder.optimizers import Optimizer, smoothed
from slotgraph.graph.smoothing import Smoothing
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring.measures import measure, top_measure
from slotgraph.jobs.settings import optimizing
from slotgraph.jobs.settings.model_sources import find_model
from slotgraph.jobs.settings.optimizing import Pace
from slotgraph.jobs.settings.sections import check_keys, checked_options, choice, completed
from slotgraph.jobs.settings.values import (
    AUTO,
    TARGET_MEANS,
    Joins,
    Labels,
    Named,
    PretrainedEntry,
    Scalars,
    TargetMean,
    Text,
    Texts,
    Time,
    WrittenMeans,
)
from slotgraph.models import Inputs
from slotgraph.models.heads import LOSSES

MOST_EPOCHS_WHEN_VALIDATING = 100
GROWTH_KEYS = ("admit_count", "admit_probability", "max_rows", "shrink")
PLACEMENT_KEYS = (
    "devices",
    "sharding",
    "table_budget",
    "table_dir",
    "sync_every",
    "table_dtype",
    "product_dtype",
)


def _first_problem(error: pydantic.ValidationError) -> JobError:
    first = error.errors()[0]
    key = str(first["loc"][0])
    if first["type"] == "missing":
        return JobError(f"the job has no {key!r}; give it in the job file, or with --{key.replace('_', '-')}")
    return JobError(f"{key}: {first['msg'].removeprefix('Value error, ')}, not {first['input']!r}")


class Job(pydantic.BaseModel):
    """One training job's settings, checked."""

    model_config = pydantic.ConfigDict(frozen=True, coerce_numbers_to_str=True)

    model: Named
    train: Annotated[Texts, Field(min_length=1)]
    valid: Texts = []
    valid_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    valid_after: Time | None = None
    out: Text | None = None

    format: Named | None = None
    pipe_command: str | None = None
    max_bad_lines: NonNegativeInt = 0
    label: Labels | None = None
    id: str | None = None
    weight: str | None = None
    group: str | None = None
    positive: Scalars = []
    user: str | None = None
    item: str | None = None
    history_length: Annotated[int, Field(gt=0, le=10_000)] = 50
    holdout: bool = True
    exclude_seen: bool = True
    time: str | None = None
    time_format: str | None = None
    join: Joins = []
    missing: Scalars = []
    ignore: Texts = []
    categorical: Texts = []
    numeric: Texts = []
    overrides: dict[str, dict[str, Any]] = {}
    tables: dict[str, Texts] = {}
    features: list[dict[str, Any]] | None = None
    numbers: Literal["place", "log"] = "place"
    target_means: WrittenMeans = []
    negatives_kept: Annotated[float, Field(gt=0, le=1)] = 1.0

    pretrained: dict[str, PretrainedEntry] = {}

    loss: Named | None = None
    optimizer: Named = {}
    table_optimizer: Named | None = None
    schedule: Named | None = None
    rate_growth: Annotated[float, Field(ge=1, le=1024)] = 1
    rate_fields: PositiveInt | None = None
    average: Annotated[float, Field(ge=0, lt=1)] = 0.0
    table_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    metrics: Annotated[Texts, Field(min_length=1)] | None = None
    stop_on: str | None = None
    min_delta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    refit: bool = False
    epochs: NonNegativeInt | None = None
    patience: PositiveInt = 3
    batch_size: Annotated[int, Field(gt=0, le=1 << 20)] = 256
    shuffle_buffer: NonNegativeInt = 1 << 17
    seed: NonNegativeInt = 0
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None

    admit_count: PositiveInt | None = None
    admit_probability: Annotated[float, Field(gt=0, le=1)] | None = None
    max_rows: PositiveInt | None = None
    shrink: bool = False

    devices: Annotated[int, Field(gt=0, le=1024)] | None = None
    sharding: dict[str, str] | None = None
    table_budget: str | None = None
    table_dir: Text | None = None
    sync_every: PositiveInt | None = None
    table_dtype: Literal["float32", "bfloat16"] | None = None
    product_dtype: Literal["float32", "bfloat16"] | None = None

    init_from: Text | None = None
    checkpoint_every: PositiveInt | None = None
    checkpoint_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    keep_checkpoints: PositiveInt = 2
    tensorboard: bool = False

    _stated: frozenset[str] = frozenset()
    _model: Callable[..., Any]

    @property
    def stated(self) -> frozenset[str]:
        """The keys that the user gave. A section's own are there too, as in `model.dim`."""
        return self._stated

    @property
    def folder(self) -> Path:
        if self.out is None:
            raise JobError(
                "the job has no 'out'; give the folder for its results in the job file, or with --out"
            )
        return as_path(self.out)

    @property
    def most_epochs(self) -> int:
        if self.epochs is not None:
            return self.epochs
        return MOST_EPOCHS_WHEN_VALIDATING if self.validates and not self.is_stream else 1

    @property
    def validates(self) -> bool:
        return bool(self.valid or self.valid_fraction or self.valid_after or self.holds_out_last)

    @property
    def holds_out_last(self) -> bool:
        """Whether it validates on each user's last event."""
        return bool(self.user and self.holdout and not (self.valid or self.valid_after))

    @property
    def retrieves(self) -> str | None:
        """What a retrieval model says that it is trained on: "events" or "sequences"."""
        return getattr(self._model, "retrieves", None)

    @property
    def counted_means(self) -> list[TargetMean]:
        """None as yet, if they are still to be chosen."""
        return [] if self.target_means == AUTO else TARGET_MEANS.validate_python(self.target_means)

    @property
    def takes_target_means(self) -> bool:
        return not (self.user or self.matches_texts)

    @property
    def is_stream(self) -> bool:
        return standard_input.PATH in self.train

    @property
    def placement(self) -> dict[str, Any]:
        """As an Executor takes it."""
        return {key: getattr(self, key) for key in PLACEMENT_KEYS}

    @property
    def model_name(self) -> str:
        """Without the place of its source, which may move."""
        return str(self.model["name"]).rpartition(":")[2]

    @property
    def matches_texts(self) -> bool:
        """Whether the model says that it ranks each query's titles."""
        return bool(getattr(self._model, "matches_texts", False))

    @property
    def model_function(self) -> Callable[..., Any]:
        return self._model

    def with_chosen(self, chosen: Mapping[str, Any]) -> Self:
        """With these values for the keys, perhaps dotted, that the user left open."""
        changes: dict[str, Any] = {}
        for key, value in chosen.items():
            section, dot, option = key.partition(".")
            if key not in self.stated:
                changes[section] = (
                    changes.get(section, getattr(self, section)) | {option: value} if dot else value
                )
        return self.model_copy(update=changes)

    def stating(self, settings: Mapping[str, Any] | None = None) -> Self:
        """As if the user had given these too; or with none, every key, so that nothing is chosen for it."""
        job = self.with_chosen(settings or {})
        job._stated = self._keys(type(self).model_fields) if settings is None else self.stated.union(settings)
        return job

    def _keys(self, outer: Iterable[str]) -> frozenset[str]:
        sections = ("model", "optimizer", "table_optimizer")
        return frozenset({*outer, *(f"{key}.{own}" for key in sections for own in getattr(self, key) or ())})

    def rounded(self, merit: float) -> float:
        """So that an epoch which gains next to nothing counts as no better."""
        return merit - merit % self.min_delta if self.min_delta else merit

    def build_model(self, inputs: Inputs) -> Any:
        return self._model(inputs, **checked_options("model", self.model, self._model, given=1))

    def make_loss(self) -> Callable[..., Any] | None:
        if self.loss is None:
            return None
        loss = choice("loss", self.loss, LOSSES)
        return functools.partial(loss, **checked_options("loss", self.loss, loss, given=3))

    def make_optimizer(self, pace: Pace, fields: int = 1, section: str = "optimizer") -> Optimizer:
        scale = self.rate_fields / fields if self.rate_fields and fields > self.rate_fields else 1
        made = optimizing.optimizer(
            section, getattr(self, section), scale, self.rate_growth, self.schedule, pace
        )
        smoothing = Smoothing(self.average, self.table_decay, pace.first_step)
        return smoothed(made, smoothing) if self.average or self.table_decay else made

    @classmethod
    def as_written(cls, settings: Mapping[str, Any]) -> Self:
        """Its model is not looked for, so no code of the user's runs, and it cannot train."""
        check_keys(settings, list(cls.model_fields), "a job")
        try:
            return cls.model_validate(settings)
        except pydantic.ValidationError as error:
            raise _first_problem(error) from None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        job = cls.as_written(settings)
        stated = job._keys(settings) - ({"target_means"} if job.target_means == AUTO else set())
        name, function = find_model(job.model.get("name", ""))
        for key in (key for key, value in job.model.items() if key != "name" and callable(value)):
            raise JobError(
                f"model.{key} is stored with the run, so it must be plain data; "
                "bind it with functools.partial"
            )
        job = job.model_copy(
            update=job._defaults(settings)
            | {"model": completed("model", job.model | {"name": name}, function, given=1)}
        )
        job._stated, job._model = stated, function
        for section in job._optimizers:
            job.make_optimizer(Pace(1), section=section)
        job._check_together()
        return job

    @property
    def _optimizers(self) -> dict[str, dict[str, Any]]:
        return {"optimizer": self.optimizer} | (
            {} if self.table_optimizer is None else {"table_optimizer": self.table_optimizer}
        )

    def _defaults(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """Those that depend on other settings."""
        found: dict[str, Any] = {
            key: optimizing.with_defaults(key, own) for key, own in self._optimizers.items()
        }
        if not any("learning_rate" in own for own in self._optimizers.values()):
            all_adagrad = all(own["name"].endswith("adagrad") for own in found.values())
            grows = all_adagrad and not self.is_stream and not self.schedule
            found |= {
                "rate_growth": optimizing.ADAGRAD_GROWTH if grows else 1,
                "rate_fields": optimizing.RATE_FIELDS,
            }
        if self.schedule:
            found["schedule"] = optimizing.schedule_with_defaults(self.schedule)
        if self.loss:
            found["loss"] = completed("loss", self.loss, choice("loss", self.loss, LOSSES), given=3)
        # A buffer would hold a slow stream's examples back, and would part the examples of a group.
        if self.is_stream or (self.group and (self.loss or {}).get("name") == "pairwise"):
            found["shuffle_buffer"] = 0
        sections = ("optimizer", "table_optimizer", "schedule", "loss")
        return {key: value for key, value in found.items() if key in sections or key not in stated}

    def _direction(self, metric: str) -> int:
        return int(top_measure(metric)[0] != "coverage") if self.retrieves else measure(metric).direction

    def _check_events(self) -> None:
        if (self.user or self.item or self.retrieves) and not (self.user and self.item and self.time):
            raise JobError("a log of events needs all of --user, --item and --time, to name its columns")
        if self.retrieves not in (None, "events", "sequences"):
            raise JobError(f'a model\'s `retrieves` is "events" or "sequences", not {self.retrieves!r}')
        if not self.user:
            unused, why = ["history_length", "holdout", "exclude_seen"], "without --user and --item"
        elif self.retrieves:
            unused = [
                "label",
                "positive",
                "id",
                "weight",
                "group",
                "loss",
                "negatives_kept",
                "numbers",
                "pretrained",
            ]
            why = f"on {self.model_name}, for which every row is an event to predict"
        else:
            unused, why = ["exclude_seen"], "on a model that retrieves no items"
        for key in unused:
            if getattr(self, key) not in (Job.model_fields[key].default, []):
                raise JobError(f"`{key}` has no effect {why}")
        if self.user and (self.is_stream or self.matches_texts):
            raise JobError("histories need the whole log, and a model of clicks or for retrieval")
        if self.user and self.valid_fraction:
            raise JobError(
                "a log of events has no order, so split it with --valid-after, or hold out last events"
            )
        if self.user and not self.validates and self.epochs is None:
            raise JobError("without `holdout`, nothing says when to stop; give --epochs")

    def _check_together(self) -> None:
        self._check_events()
        directions = [self._direction(metric) for metric in self.metrics or ()]
        if directions and not directions[0]:
            raise JobError(
                "the first of `metrics` chooses the best epoch, so more or less of it must be better"
            )
        if self.stop_on and not self._direction(self.stop_on):
            raise JobError("`stop_on` chooses the best epoch, so more or less of it must be better")
        if self.table_decay and (self.table_optimizer or self.optimizer)["name"] == "ftrl":
            raise JobError(
                "ftrl works its weights out afresh in each step, so `table_decay` has no effect; set its `l2`"
            )
        if self.refit and not self.validates:
            raise JobError("`refit` trains again with the validation rows, and the job has none")
        if self.refit and self.valid and self.negatives_kept < 1:
            raise JobError(
                "`refit` would mix the sampled training files with validation files, which are not sampled"
            )
        if self.negatives_kept < 1 and self.matches_texts:
            raise JobError("`negatives_kept` corrects a probability, and a matching model's score is not one")
        if self.target_means and not self.takes_target_means:
            raise JobError("`target_means` is for a click model, on rows that are not a log of events")
        if self.target_means and self.is_stream and not self.init_from:
            raise JobError("`target_means` are counted before training, and standard input is read once")
        if self.schedule and self.rate_growth > 1:
            raise JobError("give `schedule` or `rate_growth`, not both")
        if self.schedule and self.is_stream and self.schedule.get("epochs"):
            raise JobError("a stream has no epochs, so give the schedule's length in `steps`")
        if self.admit_count and self.admit_probability:
            raise JobError("give `admit_count` or `admit_probability`, not both")
        if self.shrink and not self.init_from:
            raise JobError("`shrink` ends the day of the run in `init_from`, so it needs one")
        if self.valid and self.valid_fraction:
            raise JobError("give validation files or a validation fraction, not both")
        if self.valid_after and (self.valid or self.valid_fraction):
            raise JobError("`valid_after` chooses the validation rows, so give no other validation beside it")
        if (self.valid_after or self.time_format) and not self.time:
            raise JobError("`valid_after` and `time_format` need the column of times; name it with --time")
        if self.time and self.features is not None and not (self.valid_after or self.user):
            raise JobError("beside `features`, `time` only serves `valid_after`; list a feature of kind time")
        if standard_input.PATH in self.valid:
            raise JobError("validation reads its rows again and again, so it cannot read standard input")
        if self.is_stream and (len(self.train) > 1 or self.matches_texts):
            raise JobError("standard input serves a click model, as its only training data")
        once = {
            "epochs": (self.epochs or 1) != 1,
            "valid_fraction": self.valid_fraction,
            "valid_after": self.valid_after,
            "rate_growth": self.rate_growth > 1,
            "refit": self.refit,
        }
        for key in (key for key, is_set in once.items() if is_set and self.is_stream):
            raise JobError(f"standard input is read once, and its end is not known, so `{key}` cannot apply")
        for key in ("ignore", "tables", "categorical", "numeric"):
            if self.features is not None and getattr(self, key):
                raise JobError(
                    f"`{key}` changes the inferred features, so it has no effect beside `features`"
                )
