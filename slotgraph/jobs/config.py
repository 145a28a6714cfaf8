"""What a job file and the flags of `slotgraph train` can say."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
import yaml
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from slotgraph.graph import optimizers
from slotgraph.graph.errors import SlotgraphError, suggestion
from slotgraph.models import ctr, simnet

MODELS: dict[str, Callable[..., Any]] = {**ctr.MODELS, **simnet.MODELS}
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": optimizers.SGD,
    "momentum": optimizers.Momentum,
    "adagrad": optimizers.Adagrad,
    "row-wise-adagrad": optimizers.RowWiseAdagrad,
    "adam": optimizers.Adam,
    "adamw": optimizers.AdamW,
    "ftrl": optimizers.Ftrl,
}
_LEARNING_RATES = {"sgd": 0.1, "momentum": 0.02, "adam": 0.001, "adamw": 0.001, "ftrl": 0.1}
_DEFAULT_OPTIMIZER, _ADAGRAD_RATE = "adagrad", 0.02
# Sections that may be written as just their name.
_NAMED = ("model", "optimizer", "format")


class JobError(SlotgraphError, ValueError):
    """A job file or a flag says something that cannot be done."""


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


Texts = Annotated[list[str], BeforeValidator(_listed)]
Named = Annotated[dict[str, Any], BeforeValidator(_named)]


def _first_problem(error: pydantic.ValidationError) -> JobError:
    first = error.errors()[0]
    key = str(first["loc"][0])
    if first["type"] == "missing":
        return JobError(f"the job has no {key!r}; give it in the job file, or with --{key.replace('_', '-')}")
    return JobError(f"{key}: {first['msg'].removeprefix('Value error, ')}, not {first['input']!r}")


def _check_keys(given: Mapping[str, Any], known: Sequence[str], where: str) -> None:
    for key in given:
        if key not in known:
            hint = suggestion(str(key), known) or f"; its options are {', '.join(known) or 'none'}"
            raise JobError(f"{where} has no option {key!r}{hint}")


def chosen(
    section: str, settings: Mapping[str, Any], choices: Mapping[str, Callable[..., Any]]
) -> tuple[Any, dict[str, Any]]:
    """The function that a section names, and its checked options."""
    options = dict(settings)
    name = str(options.pop("name", ""))
    if name not in choices:
        raise JobError(
            f"the {section} {name!r} is not one of {', '.join(choices)}{suggestion(name, choices)}"
        )
    parameters = dict(inspect.signature(choices[name]).parameters)
    parameters.pop("inputs", None)
    _check_keys(options, list(parameters), f"the {section} {name!r}")
    for key, value in options.items():
        try:
            options[key] = pydantic.TypeAdapter(parameters[key].annotation).validate_python(value)
        except pydantic.ValidationError as error:
            raise JobError(f"{section}.{key}: {error.errors()[0]['msg']}, not {value!r}") from None
    return choices[name], options


class Job(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, coerce_numbers_to_str=True)

    model: Named
    train: Annotated[Texts, Field(min_length=1)]
    valid: Texts = []
    valid_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    out: str | None = None

    format: Named | None = None
    pipe_command: str | None = None
    max_bad_lines: NonNegativeInt = 0
    label: Annotated[list[str | dict[str, Any]], BeforeValidator(_listed)] | None = None
    id: str | None = None
    weight: str | None = None
    group: str | None = None
    ignore: Texts = []
    features: list[dict[str, Any]] | None = None

    optimizer: Named = {}
    epochs: NonNegativeInt | None = None
    patience: PositiveInt = 2
    batch_size: PositiveInt = 256
    shuffle_buffer: NonNegativeInt = 1 << 17
    seed: NonNegativeInt = 0
    threads: PositiveInt = 2

    init_from: str | None = None
    checkpoint_every: PositiveInt | None = None
    keep_checkpoints: PositiveInt = 2

    @property
    def matches_texts(self) -> bool:
        return self.model["name"] in simnet.MODELS

    def make_optimizer(self) -> optimizers.Optimizer:
        settings = {"name": _DEFAULT_OPTIMIZER} | self.optimizer
        defaults = {"learning_rate": _LEARNING_RATES.get(str(settings["name"]), _ADAGRAD_RATE)}
        optimizer, options = chosen("optimizer", defaults | settings, OPTIMIZERS)
        return optimizer(**options)

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        _check_keys(settings, list(cls.model_fields), "a job")
        try:
            job = cls.model_validate(settings)
        except pydantic.ValidationError as error:
            raise _first_problem(error) from None
        chosen("model", job.model, MODELS)
        job.make_optimizer()
        if job.valid and job.valid_fraction:
            raise JobError("give validation files or a validation fraction, not both")
        if job.features is not None and job.ignore:
            raise JobError("`ignore` has no effect when `features` lists the columns to use")
        return job


def _parsed(text: str | bytes, where: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise JobError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from None


def read_job(file: Path | None, flags: Mapping[str, Any], assignments: Sequence[str] = ()) -> Job:
    """A job file, overridden by flags, overridden by `KEY=VALUE` assignments whose keys may be dotted."""
    settings = _parsed(file.read_bytes(), str(file)) if file else {}
    if not isinstance(settings, dict):
        raise JobError(f"{file} is not a job: it should hold keys such as `model` and `train`")
    changes = [
        (f"{key}.name" if key in _NAMED else key, value)
        for key, value in flags.items()
        if value not in (None, ())
    ]
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise JobError(f"--set takes KEY=VALUE, not {assignment!r}")
        changes.append((key, _parsed(value, f"the value of {key}")))
    for key, value in changes:
        *parents, last = key.split(".")
        section = settings
        for parent in parents:
            section[parent] = _named(section.get(parent) or {})
            section = section[parent]
            if not isinstance(section, dict):
                raise JobError(f"cannot set {key}: {parent!r} has no keys")
        section[last] = value
    return Job.of(settings)
