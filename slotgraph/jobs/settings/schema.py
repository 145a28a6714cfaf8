"""The keys of a job, with their types, and the combinations of them that no job can run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from slotgraph.executor.data.features.log_spec import Delay, Period
from slotgraph.executor.data.files import streams
from slotgraph.executor.system.limits import parsing_threads
from slotgraph.executor.system.locations import as_path
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings import optimizers
from slotgraph.jobs.settings.model_sources import source_name
from slotgraph.jobs.settings.sections import check_keys, checked_options, choice
from slotgraph.jobs.settings.values import (
    Joins,
    Labels,
    Named,
    PretrainedEntry,
    Scalars,
    Text,
    Texts,
    Time,
    WrittenCounters,
    WrittenMeans,
)
from slotgraph.jobs.source import Source
from slotgraph.models.heads import LOSSES

GROWTH_KEYS = ("admit_count", "admit_probability", "max_rows", "shrink")
PLACEMENT_KEYS = {"devices", "sharding", "sync_every"}
PLACEMENT_KEYS |= {"table_budget", "table_dir", "table_dtype", "product_dtype"}
OPTIMIZER_KEYS = ("optimizer", "table_optimizer")
SECTIONS = ("model", "format", "loss", "schedule", *OPTIMIZER_KEYS)  # each is a name with options
_VALIDATION_KEYS = ("valid", "valid_fraction", "valid_after")


class Settings(pydantic.BaseModel):
    """What the user wrote of a job. A key that is not in `written` reads as its plain default."""

    model_config = pydantic.ConfigDict(frozen=True, coerce_numbers_to_str=True)

    model: Named = {}
    train: Annotated[Texts, Field(min_length=1)]
    valid: Texts = []
    valid_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    valid_after: Time | None = None
    early_stopping_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    out: Text | None = None

    format: Named | None = None
    pipe_command: str | None = None
    max_bad_lines: NonNegativeInt = 0
    label: Labels | None = None
    id: str | None = None
    weight: str | None = None
    group: str | None = None
    position: str | None = None
    positive: Scalars = []
    user: str | None = None
    item: str | None = None
    history_length: Annotated[int, Field(gt=0, le=10_000)] = 50
    holdout: bool = True
    exclude_seen: bool = True
    time: str | None = None
    time_format: str | None = None
    label_delay: Delay | None = None
    counters: WrittenCounters = None
    counter_expiry: Period | None = None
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
    target_counts: bool = False
    target_half_life: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    mean_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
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
    checks_per_epoch: Annotated[int, Field(gt=0, le=64)] = 1
    calibrate: bool = True
    shuffle_buffer: NonNegativeInt | Literal["all"] = 1 << 17
    row_order: Literal["none", "rising", "falling", "time"] = "none"
    recency: Annotated[float, Field(ge=0, le=1)] = 0.0
    group_copies: Texts = []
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
    mlflow: bool = False

    _has_default_model: bool = False

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Checks the values. It does not look for the model, so none of the user's code runs."""
        check_keys(values, list(cls.model_fields), "a job")
        try:
            settings = cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key, problem = first["loc"][0], first["msg"].removeprefix("Value error, ")
            if first["type"] == "missing":
                raise JobError(f"the job has no {key!r}; give it in the job file, or with --{key}") from None
            raise JobError(f"{key}: {problem}, not {first['input']!r}") from None
        settings._check_sections()
        settings._check_together()
        return settings

    def with_default_model(self, name: str) -> Self:
        settings = self.of(self.written | {"model": self.model | {"name": name}})
        settings._has_default_model = True
        return settings

    @property
    def reasons(self) -> dict[str, str]:
        """Why the values that the user did not write were chosen."""
        return {"model.name": "the default for this kind of data"} if self._has_default_model else {}

    @property
    def written(self) -> dict[str, Any]:
        """The keys that were given, as JSON data."""
        named = self.model | {"name": source_name(self.model["name"])} if "name" in self.model else self.model
        plain = self.model_copy(update={"model": named})
        return plain.model_dump(mode="json", include=self.model_fields_set)

    @property
    def folder(self) -> Path:
        if self.out is None:
            raise JobError("the job has no 'out'; give its folder in the job file, or with --out")
        return as_path(self.out)

    @property
    def source(self) -> Source:
        reading = self.model_dump(include={"format", "pipe_command", "max_bad_lines"})
        return Source(self.train, reading | {"thread_num": self.threads or parsing_threads()})

    @property
    def side_files(self) -> list[str]:
        """The joined tables and pretrained vectors, which a run reads only when it is new."""
        joined = (str(each["file"]) for each in self.join if "file" in each)
        return [*joined, *(each.file for each in self.pretrained.values())]

    @property
    def names_validation(self) -> bool:
        return any(getattr(self, key) for key in _VALIDATION_KEYS)

    @property
    def needs_spool(self) -> bool:
        """Whether the rows must be arranged as no buffer can, target means aside."""
        is_arranged = self.early_stopping_fraction or self.recency or self.group_copies
        return bool(is_arranged or self.shuffle_buffer == "all" or self.checks_per_epoch > 1)

    @property
    def validation_negatives_kept(self) -> float:
        """Rows that are held out of the training files were sampled as those were."""
        return 1.0 if self.valid else self.negatives_kept

    def _check_sections(self) -> None:
        for key, value in self.model.items():
            if key != "name" and callable(value):
                advice = "bind it with functools.partial"
                raise JobError(f"model.{key} is stored with the run, so it must be plain data; {advice}")
        if self.loss:
            checked_options("loss", self.loss, choice("loss", self.loss, LOSSES), given=3)
        for key in OPTIMIZER_KEYS:
            if (section := getattr(self, key)) is not None:
                options, pace = optimizers.with_defaults(key, section), optimizers.Pace(1)
                optimizers.optimizer(key, options, 1, self.rate_growth, self.schedule, pace)

    def _check_together(self) -> None:
        problems = {
            "ftrl works its weights out afresh in each step, so `table_decay` has no effect; set its `l2`": (
                self.table_decay and (self.table_optimizer or self.optimizer).get("name") == "ftrl"
            ),
            "`refit` would mix the sampled training files with validation files, which are not sampled": (
                self.refit and self.valid and self.negatives_kept < 1
            ),
            "give `schedule` or `rate_growth`, not both": self.schedule and self.rate_growth > 1,
            "give `admit_count` or `admit_probability`, not both": self.admit_count
            and self.admit_probability,
            "`shrink` ends the day of the run in `init_from`, so it needs one": (
                self.shrink and not self.init_from
            ),
            "give validation files or a validation fraction, not both": self.valid and self.valid_fraction,
            "`early_stopping_fraction` is for a job with no validation rows": (
                self.early_stopping_fraction and self.names_validation
            ),
            "`recency` and `target_half_life` need a `row_order`, which says what is recent": (
                (self.recency or self.target_half_life)
                and "row_order" in self.model_fields_set
                and self.row_order == "none"
            ),
            "a `row_order` of time needs the column of times; name it with --time": (
                self.row_order == "time" and not self.time
            ),
            "`valid_after` chooses the validation rows, so give no other validation beside it": (
                self.valid_after and (self.valid or self.valid_fraction)
            ),
            "`valid_after` and `time_format` need the column of times; name it with --time": (
                (self.valid_after or self.time_format) and not self.time
            ),
            "`label_delay` needs the column of times; name it with --time": (
                self.label_delay and not self.time
            ),
            "counters need to know how old a label must be before it is known; give --label-delay": (
                (self.counters is not None or self.counter_expiry) and not self.label_delay
            ),
            "`target_means` would see labels sooner than `label_delay` allows; list them under `counters`": (
                self.label_delay and self.target_means
            ),
            "validation reads its rows again and again, so it cannot read standard input or a topic": (
                streams.stream_among(self.valid)
            ),
        }
        for key in ("ignore", "tables", "categorical", "numeric"):
            message = f"`{key}` changes the inferred features, so it has no effect beside `features`"
            problems[message] = self.features is not None and getattr(self, key)
        refuse(problems | (self._problems_of_a_stream() if self.source.is_stream else {}))

    def _problems_of_a_stream(self) -> dict[str, Any]:
        keys = (
            "valid_fraction",
            "valid_after",
            "early_stopping_fraction",
            "refit",
            "recency",
            "group_copies",
            "label_delay",
        )
        need_an_end = {key: getattr(self, key) for key in keys}
        need_an_end |= {
            "checks_per_epoch": self.checks_per_epoch > 1,
            "shuffle_buffer: all": self.shuffle_buffer == "all",
        }
        need_an_end |= {"epochs": (self.epochs or 1) > 1, "rate_growth": self.rate_growth > 1}
        name = self.source.name
        return {
            f"{name} is read once, and its end is not known, so `{key}` cannot apply": is_set
            for key, is_set in need_an_end.items()
        } | {
            f"{name} serves a click model, as its only training data": len(self.train) > 1,
            f"`target_means` are counted before training, and {name} is read once": (
                self.target_means and not self.init_from
            ),
            "to take each record once, a topic is read with no `shuffle_buffer` or `pipe_command`": (
                streams.is_topic(self.train[0])
                and (self.pipe_command or (self.shuffle_buffer and "shuffle_buffer" in self.model_fields_set))
            ),
            "a stream has no epochs, so give the schedule's length in `steps`": (
                self.schedule and self.schedule.get("epochs")
            ),
        }


def refuse(problems: Mapping[str, Any]) -> None:
    """Raises the first message whose condition holds."""
    for message, holds in problems.items():
        if holds:
            raise JobError(message)
