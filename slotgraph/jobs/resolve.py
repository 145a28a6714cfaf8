"""Decides every setting that the user left open, once, and notes why."""

import math
from collections.abc import Mapping
from typing import Any

from slotgraph.jobs.features.target_means import countable, label_of
from slotgraph.jobs.plan import CHANGEABLE, MOST_EPOCHS, Plan, changed, flattened
from slotgraph.jobs.profile import SHORT_LOG_ROWS, Profile
from slotgraph.jobs.run.program import signature_of
from slotgraph.jobs.settings import optimizers
from slotgraph.jobs.settings.model_sources import source_name
from slotgraph.jobs.settings.schema import GROWTH_KEYS, OPTIMIZER_KEYS, Settings
from slotgraph.jobs.settings.sections import choice, completed, plain_defaults
from slotgraph.jobs.settings.values import AUTO, parsed_means
from slotgraph.jobs.source import absolute, listed_files
from slotgraph.jobs.tasks.click import Task
from slotgraph.models.defaults import Shape
from slotgraph.models.heads import LOSSES

_FEW_EXAMPLES = 10_000
_MOST_TABLE_ROWS = 1 << 22  # averages add half to the tables' memory, and validation copies them
_STEPS_IN_AN_EPOCH, _LEAST_BATCH = 64, 16
_REPETITIVE_EXAMPLES, _REPETITIVE_FIELDS, _EXAMPLES_FOR_A_ROW = 100_000, 20, 10
_RATE_GROWTH, _RATE_FIELDS = 16, 64
_RATES = {*OPTIMIZER_KEYS, "rate_growth", "schedule"}


class _Choices:
    """The values that rules have chosen. The user's stand, and then those of the earliest rule."""

    def __init__(self, settings: Settings, profile: Profile) -> None:
        self.values, self.reasons, self._written = dict[str, Any](), dict[str, str](), settings.written
        self._settled = settings.model_fields_set | flattened(settings.written).keys()
        self._settled -= {key for key in ("epochs", "target_means") if getattr(settings, key) in (None, AUTO)}
        tables = {output.table for output in profile.features.outputs if output.role == "ids"}
        if tables <= {table for table, vectors in settings.pretrained.items() if vectors.frozen}:
            self._settled |= {"table_optimizer", "table_decay"}  # no table is trained

    @property
    def so_far(self) -> Settings:
        return Settings.of(changed(self._written, self.values))

    def is_open(self, key: str) -> bool:
        return key not in self._settled

    def choose(self, values: Mapping[str, Any], reason: str) -> None:
        for key in filter(self.is_open, values):
            self.values[key], self.reasons[key] = values[key], reason
            self._settled.add(key)


def _shape(settings: Settings, profile: Profile) -> Shape:
    outputs = profile.features.outputs
    ids = [each for each in outputs if each.role == "ids"]
    rows = sum({each.table: each.rows or math.inf for each in ids}.values())
    is_repetitive = (
        profile.examples >= max(_REPETITIVE_EXAMPLES, _EXAMPLES_FOR_A_ROW * rows)
        and 1 < len(ids) <= _REPETITIVE_FIELDS
        and not any(each.role == "dense" or (each.type and each.type.sequence) for each in outputs)
    )
    enough_steps = 1 << max(profile.examples // _STEPS_IN_AN_EPOCH, _LEAST_BATCH).bit_length() - 1
    is_given = "batch_size" in settings.model_fields_set
    batch_size = settings.batch_size if is_given else min(enough_steps, settings.batch_size)
    return Shape(profile.examples, batch_size, is_repetitive)


def _asked_by_the_model(settings: Settings, task: Task, profile: Profile) -> dict[str, Any]:
    shape, defaults = _shape(settings, profile), getattr(task.model, "defaults", None)
    is_large = sum(each.rows or 0 for each in profile.features.outputs) > _MOST_TABLE_ROWS
    if defaults is None or (is_large and not task.regularises_long_logs):
        return {}
    if "batch_size" not in settings.model_fields_set:  # the other settings are by the step
        shape = shape._replace(batch_size=defaults(shape).get("batch_size", shape.batch_size))
    return dict(defaults(shape))


def _inherited(task: Task, profile: Profile, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the earlier weights and optimizer state need. Decay would forget what they learned."""
    options = [f"model.{option}" for option in plain_defaults(task.model, given=1)]
    kept = {"numbers", *OPTIMIZER_KEYS, *options} if hasattr(task.model, "defaults") else {"numbers"}
    found = {key: value for key, value in earlier.items() if key in kept}
    if (means := earlier.get("target_means")) and label_of(profile.features) and task.takes_target_means:
        known = countable(profile.features).keys()
        found["target_means"] = [mean.written for mean in parsed_means(means) if known >= set(mean.features)]
    return found


def _choose_the_recipe(choices: _Choices, settings: Settings, task: Task, profile: Profile) -> None:
    """None of these depends on `epochs`, so that a longer run is the same as one that is continued."""
    is_stream, states_rates = settings.source.is_stream, bool(settings.model_fields_set & _RATES)
    is_long = is_stream or (profile.examples > SHORT_LOG_ROWS and not task.regularises_long_logs)
    offered, reason = dict[str, Any](), f"what {task.name} asks for on {profile.examples:,} examples"
    if profile.earlier:
        offered, reason = (
            _inherited(task, profile, profile.earlier.notes.chosen),
            "as in the run of `init_from`",
        )
    elif not is_long:
        offered = _asked_by_the_model(settings, task, profile)
    if states_rates:  # the offered rates and smoothing were tuned together, so they are no guide then
        offered = {key: offered[key] for key in offered if key not in {*_RATES, "average", "table_decay"}}
    if offered.get("target_means", settings.target_means) == AUTO and choices.is_open("target_means"):
        found = profile.target_means if task.takes_target_means and not is_stream else []
        choices.choose({"target_means": found}, "those that bear on the label in a sample of the rows")
    choices.choose(offered, reason)
    if is_long and settings.sync_every and profile.workers > 1:
        whole_batches = {"batch_size": profile.workers * settings.batch_size}
        choices.choose(whole_batches, "a whole batch for each geo worker, since a slice costs it as much")
    if not (is_long or profile.earlier):
        batch_size = _shape(settings, profile).batch_size
        choices.choose(
            {"batch_size": batch_size}, f"so that an epoch has at least {_STEPS_IN_AN_EPOCH} steps"
        )
    if profile.examples < _FEW_EXAMPLES and not (
        profile.earlier or is_long or settings.metrics or states_rates
    ):
        scores = signature_of(choices.so_far, task, profile.features).scores
        if all(score.kind == "probability" for score in scores):
            choices.choose({"stop_on": "log_loss", "min_delta": 0.0005}, "AUC is noisy on so few examples")


def _choose_the_pace(choices: _Choices, settings: Settings) -> None:
    sections = [section for key in OPTIMIZER_KEYS if (section := getattr(settings, key))]
    if not any("learning_rate" in section for section in sections):
        choices.choose({"rate_fields": _RATE_FIELDS}, "a step moves the score by the rate times the fields")
        sections += [choices.values[key] for key in OPTIMIZER_KEYS if key in choices.values]
        is_adagrad = all(section.get("name", "adagrad").endswith("adagrad") for section in sections)
        if is_adagrad and not (
            settings.source.is_stream or settings.schedule or "schedule" in choices.values
        ):
            choices.choose({"rate_growth": _RATE_GROWTH}, "Adagrad's steps shrink as examples come round")
    if settings.source.is_stream:
        choices.choose({"shuffle_buffer": 0}, "a buffer would hold a slow stream's examples back")
    if settings.group and (settings.loss or {}).get("name") == "pairwise":
        choices.choose({"shuffle_buffer": 0}, "shuffling would part the examples of a group")


def _epochs(settings: Settings, task: Task, examples: float) -> tuple[int | None, str]:
    if settings.source.is_stream:
        return 1, "a stream is read once"
    if task.validates(settings):
        return MOST_EPOCHS, "at most; validation says when to stop"
    if settings.init_from or any(getattr(settings, key) for key in GROWTH_KEYS):
        return 1, "a daily job takes each row once"
    if examples > SHORT_LOG_ROWS:
        return 1, "a long log seldom gains from a second"
    return None, "as many as do best on a hold-out"


def _spelled_out(values: Settings, task: Task, profile: Profile) -> dict[str, Any]:
    """Returns the same job with nothing left to infer, and with paths that hold in any folder."""
    spec = profile.features.spec
    described = spec.model_copy(update={"features": spec.own_features}).to_json()
    found = values.model_dump(mode="json", exclude={"model"})
    found |= {key: described.get(key) for key in ("features", "format", "id", "weight", "group")}
    found |= {"label": described["labels"], "tables": {}, "overrides": {}}
    found |= {key: [] for key in ("ignore", "categorical", "numeric", "positive")}
    found |= {} if task.needs_time(values) else {"time": None, "time_format": None}
    found |= {key: listed_files(found[key]) for key in ("train", "valid")}
    found |= {key: absolute(found[key]) for key in ("out", "init_from", "table_dir") if found[key]}
    for entry in (*found["join"], *found["pretrained"].values()):
        entry["file"] = absolute(str(entry["file"]))
    found["model"] = completed("model", values.model, task.model, given=1)
    found |= {
        key: optimizers.with_defaults(key, found[key]) for key in OPTIMIZER_KEYS if found[key] is not None
    }
    found["schedule"] = values.schedule and optimizers.schedule_with_defaults(values.schedule)
    found["loss"] = values.loss and completed("loss", values.loss, choice("loss", values.loss, LOSSES), 3)
    return found


def resolve(settings: Settings, task: Task, profile: Profile) -> Plan:
    """Returns the plan of a new run. It depends on the arguments alone."""
    choices = _Choices(settings, profile)
    _choose_the_recipe(choices, settings, task, profile)
    _choose_the_pace(choices, settings)
    epochs, reason = _epochs(settings, task, profile.examples)
    choices.choose({"epochs": epochs}, reason)
    values = _spelled_out(choices.so_far, task, profile)
    return Plan.from_json({"values": values, "given": settings.written, "reasons": choices.reasons})


def continued(plan: Plan, settings: Settings, task: Task) -> Plan:
    """Returns a stored run's plan with the keys that a later command may change."""
    changes = settings.model_dump(mode="json", include={*CHANGEABLE, "pipe_command"})  # never a stored one
    changes |= {key: listed_files(changes[key]) for key in ("train", "valid")}
    changes |= {key: absolute(changes[key]) for key in ("out", "table_dir") if changes[key]}
    changes["model.name"] = source_name(settings.model["name"])
    if settings.epochs is not None:
        return plan.deriving(changes)
    del changes["epochs"]
    if not task.validates(settings) and "epochs" in plan.chosen and not task.validates(plan):
        return plan.deriving(changes)
    epochs, reason = _epochs(settings, task, math.inf)
    return plan.deriving(changes).deriving({"epochs": epochs}, reason)
