"""Decides every setting that the user left open, once, and notes why."""

import math
from collections.abc import Mapping
from typing import Any

from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features.target_means import countable, label_of
from slotgraph.jobs.plan import CHANGEABLE, MOST_EPOCHS, Plan, changed, flattened
from slotgraph.jobs.profile import Profile
from slotgraph.jobs.progress import log
from slotgraph.jobs.run.program import signature_of
from slotgraph.jobs.settings import optimizers
from slotgraph.jobs.settings.model_sources import source_name
from slotgraph.jobs.settings.schema import GROWTH_KEYS, OPTIMIZER_KEYS, Settings
from slotgraph.jobs.settings.sections import choice, completed, plain_defaults
from slotgraph.jobs.settings.values import AUTO, STRONG, parsed_means
from slotgraph.jobs.source import absolute, listed_files
from slotgraph.jobs.tasks.click import Task
from slotgraph.models.defaults import Shape
from slotgraph.models.heads import LOSSES

_STEPS_IN_AN_EPOCH, _LEAST_BATCH, _MOST_BATCH = 64, 16, 4096
_LEAST_HELD_OUT, _ROWS_BETWEEN_CHECKS = 20, 500_000
_RECENCY, _MOST_EXAMPLES_WITH_COUNTERS = 0.5, 2e6
_RATE_GROWTH, _RATE_FIELDS = 16, 64
_RATES = {*OPTIMIZER_KEYS, "rate_growth", "schedule"}


class _Choices:
    """The values that rules have chosen. The user's stand, and then those of the earliest rule."""

    def __init__(self, settings: Settings, profile: Profile) -> None:
        self.values, self.reasons, self._written = dict[str, Any](), settings.reasons, settings.written
        self._settled = settings.model_fields_set | flattened(settings.written).keys()
        self._settled -= {
            key for key in ("epochs", "target_means") if getattr(settings, key) in (None, AUTO, STRONG)
        }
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
    """Gives a batch of about the root of the examples, so that it and an epoch's steps grow alike."""
    size = min(math.sqrt(2 * profile.examples), profile.examples / _STEPS_IN_AN_EPOCH, _MOST_BATCH)
    size = 1 << int(max(size, _LEAST_BATCH)).bit_length() - 1
    is_given = "batch_size" in settings.model_fields_set
    ids = (each for each in profile.features.outputs if each.role == "ids")
    rows = sum({each.table: (each.rows or profile.examples) - each.stand_ins for each in ids}.values())
    return Shape(profile.examples, settings.batch_size if is_given else size, profile.examples / max(rows, 1))


def _asked_by_the_model(settings: Settings, task: Task, profile: Profile) -> dict[str, Any]:
    shape, defaults = _shape(settings, profile), getattr(task.model, "defaults", None)
    if defaults is None:
        return {}
    if "batch_size" not in settings.model_fields_set:  # the other settings are by the step
        shape = shape._replace(batch_size=defaults(shape).get("batch_size", shape.batch_size))
    # Copies that stand side by side, for the target means' sake, train like one example.
    copies = min(profile.copies, shape.batch_size) if task.keeps_singletons and task.arranges_rows else 1
    return dict(
        defaults(
            Shape(round(shape.examples / copies), round(shape.batch_size / copies), shape.repeats / copies)
        )
    )


def _inherited(task: Task, profile: Profile, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the earlier weights and optimizer state need. Decay would forget what they learned."""
    options = [f"model.{option}" for option in plain_defaults(task.model, given=1)]
    kept = {"numbers", *OPTIMIZER_KEYS, *options} if hasattr(task.model, "defaults") else {"numbers"}
    found = {key: value for key, value in earlier.items() if key in kept}
    found["target_counts"] = earlier.get("target_counts", not earlier.get("target_means"))
    if (means := earlier.get("target_means")) and label_of(profile.features) and task.takes_target_means:
        known = countable(profile.features).keys()
        found["target_means"] = [mean.written for mean in parsed_means(means) if known >= set(mean.features)]
    return found


def _choose_the_recipe(choices: _Choices, settings: Settings, task: Task, profile: Profile) -> None:
    """None of these depends on `epochs`, so that a longer run is the same as one that is continued."""
    is_stream, states_rates = settings.source.is_stream, bool(settings.model_fields_set & _RATES)
    offered, reason = dict[str, Any](), f"what {task.name} asks for on {profile.examples:,} examples"
    if profile.earlier:
        offered, reason = (
            _inherited(task, profile, profile.earlier.notes.chosen),
            "as in the run of `init_from`",
        )
        if average := _asked_by_the_model(settings, task, profile).get("average"):
            offered["average"] = round(average**2, 7)  # the last step's weights are too noisy to serve
    elif not is_stream:
        offered = _asked_by_the_model(settings, task, profile)
    if states_rates:  # the offered rates and smoothing were tuned together, so they are no guide then
        offered = {key: offered[key] for key in offered if key not in {*_RATES, "average", "table_decay"}}
    rule = settings.target_means or offered.get("target_means")
    if rule in (AUTO, STRONG) and choices.is_open("target_means"):
        found = profile.target_means(rule) if task.takes_target_means and not is_stream else []
        if found:
            log(f"target means: {', '.join('*'.join(each.features) for each in parsed_means(found))}")
        choices.choose({"target_means": found}, "those that bear on the label in a sample of the rows")
    if counters := profile.features.spec.counters:
        choices.choose({"target_means": []}, "the counters hold them, as of each example's time")
        values = {
            "counters": counters.model_dump(exclude_defaults=True)["keys"],
            "counter_expiry": counters.expiry,
        }
        if offered.get("average"):  # a long log gets one epoch, whose first steps must not weigh on the end
            steps = _MOST_EXAMPLES_WITH_COUNTERS / 10 / _shape(settings, profile).batch_size
            offered["average"] = min(offered["average"], round(math.exp(-1 / steps), 7))
        if offered.get("table_decay"):  # an id's own embedding has less left to learn
            offered["table_decay"] = round(1 - (1 - offered["table_decay"]) ** 4, 7)
        choices.choose(values, reason if profile.earlier else "what the earlier events say of the label")
    choices.choose(offered, reason)
    if choices.so_far.target_means:
        choices.choose({"target_counts": True}, "the layers learn how far to trust each mean")
    if not is_stream and not profile.earlier:
        choices.choose({"batch_size": _shape(settings, profile).batch_size}, "about the root of the examples")
    if profile.mean_weight != 1:
        choices.choose({"mean_weight": profile.mean_weight}, "so that only relative weights matter")


def _choose_the_pace(choices: _Choices, settings: Settings, profile: Profile) -> None:
    if profile.class_shares and not profile.earlier:
        # From 0, its first steps would be whole ones, and where clicks are rare nearly all would be downward.
        batch_size = choices.so_far.batch_size
        plain = {
            "initial_accumulator_value": batch_size**-2,
            "learning_rate": round(0.01 * math.sqrt(max(batch_size / 256, 1)), 4),
        }
        choices.choose(
            {"optimizer": plain}, "an epoch moves as far at any batch size, and rare clicks fairly"
        )
    sections = [section for key in OPTIMIZER_KEYS if (section := getattr(settings, key))]
    if not any("learning_rate" in section for section in sections):
        # Products of embeddings grow faster than their number, so very wide models slow down further.
        ids = sum(each.role == "ids" for each in profile.features.outputs)
        share = min(100 / max(ids, 1), 1) ** (2 / 3) if choices.so_far.table_optimizer else 1
        choices.choose(
            {"rate_fields": math.ceil(_RATE_FIELDS * share)},
            "a step moves the score by the rate times the fields",
        )
        sections += [choices.values[key] for key in OPTIMIZER_KEYS if key in choices.values]
        is_adagrad = all(section.get("name", "adagrad").endswith("adagrad") for section in sections)
        if is_adagrad and not (
            settings.source.is_stream or settings.schedule or "schedule" in choices.values
        ):
            choices.choose({"rate_growth": _RATE_GROWTH}, "Adagrad's steps shrink as examples come round")


def _most_epochs(task: Task, profile: Profile) -> int:
    """Counters hand the model what embeddings would take epochs to learn."""
    most = _MOST_EXAMPLES_WITH_COUNTERS if profile.features.spec.counters else task.most_examples
    return math.ceil(min(MOST_EPOCHS, most / profile.examples))


def _gives_probabilities(settings: Settings, task: Task, profile: Profile) -> bool:
    return all(each.kind == "probability" for each in signature_of(settings, task, profile.features).scores)


def _choose_the_stop(choices: _Choices, settings: Settings, task: Task, profile: Profile) -> None:
    examples, is_daily = (
        profile.examples,
        settings.init_from or any(getattr(settings, key) for key in GROWTH_KEYS),
    )
    share = round(0.2 * (1 + examples / 30_000) ** -0.35, 3)
    if settings.valid_fraction and not profile.rows.split.valid_files:
        reason = "the last rows are neither the latest nor a fair sample"
        log(f"{reason}, so `valid_fraction` takes others, which the model trains on at the end")
        choices.values["valid_fraction"] = None
        choices.choose({"early_stopping_fraction": settings.valid_fraction}, reason)
    if not choices.is_open("epochs"):
        return
    if settings.source.is_stream:
        return choices.choose({"epochs": 1}, "a stream is read once")
    if not (task.validates(settings) or settings.early_stopping_fraction):
        if is_daily or share * examples < _LEAST_HELD_OUT:
            reason = (
                "a daily job takes each row once" if is_daily else "there are too few rows to hold any out"
            )
            return choices.choose({"epochs": 1}, reason)
        choices.choose({"early_stopping_fraction": share}, "nothing else says when to stop, or calibrates")
    choices.choose({"epochs": _most_epochs(task, profile)}, "at most; validation says when to stop")
    if not (settings.metrics or profile.earlier) and _gives_probabilities(choices.so_far, task, profile):
        choices.choose({"stop_on": "log_loss"}, "it is less noisy than AUC")
        choices.choose({"min_delta": round(3e-4 * (1 + examples / 1e6), 5)}, "less is not worth an epoch")
    checks = min(math.ceil(examples / _ROWS_BETWEEN_CHECKS), 4)
    if task.most_examples < math.inf and checks > 1 and _most_epochs(task, profile) > 1:
        choices.choose({"checks_per_epoch": checks}, "a long log is judged within its epochs")


def _choose_the_order(choices: _Choices, settings: Settings, task: Task, profile: Profile) -> None:
    if settings.source.is_stream:
        return choices.choose({"shuffle_buffer": 0}, "a buffer would hold a slow stream's examples back")
    is_grouped = task.compared_within(settings, profile.features.spec)
    if (task.arranges_rows or settings.label_delay) and not is_grouped:
        if profile.row_order != "none":
            choices.choose({"row_order": profile.row_order}, "found in a sample of the rows")
            # The end of one day is no more like the next day than its start is.
            if choices.is_open("shuffle_buffer") and not profile.earlier:
                choices.choose({"recency": _RECENCY}, "later rows are more like those to come")
            if choices.so_far.target_means and not profile.earlier:
                half_life = round(400 / math.sqrt(profile.examples), 3)
                choices.choose({"target_half_life": half_life}, "a longer log can spare more of its past")
        if profile.order.copied and (
            (so_far := choices.so_far).target_means or so_far.early_stopping_fraction
        ):
            choices.choose({"group_copies": profile.order.copied}, "more rows are equal than chance explains")
    if (
        (so_far := choices.so_far).needs_spool
        or so_far.target_means
        or is_grouped
        or not profile.order.is_mixed
    ):
        choices.choose({"shuffle_buffer": "all"}, "a buffer cannot arrange these rows")
    elif (size := max((1 << 36) // profile.examples, 1 << 14)) < 1 << 17:
        choices.choose({"shuffle_buffer": size}, "the rows are mixed already, and a smaller buffer is faster")


def _spelled_out(values: Settings, task: Task, profile: Profile) -> dict[str, Any]:
    """Returns the same job with nothing left to infer, and with paths that hold in any folder."""
    spec = profile.features.spec
    described = spec.model_copy(update={"features": spec.own_features}).to_json()
    found = values.model_dump(mode="json", exclude={"model"})
    found |= {key: described.get(key) for key in ("features", "format", "id", "weight", "group")}
    found["holdout"] = values.holdout and (
        values.names_validation or task.validates(values) or not values.user
    )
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
    for chosen, reason in task.choices(settings, profile.rows):
        choices.choose(chosen, reason)
    _choose_the_recipe(choices, settings, task, profile)
    _choose_the_pace(choices, settings, profile)
    _choose_the_stop(choices, settings, task, profile)
    if settings.refit and not (task.validates(settings) or choices.so_far.early_stopping_fraction):
        raise JobError("`refit` trains again with the validation rows, and the job has none")
    _choose_the_order(choices, settings, task, profile)
    values = _spelled_out(choices.so_far, task, profile)
    return Plan.from_json({"values": values, "given": settings.written, "reasons": choices.reasons})


def continued(plan: Plan, settings: Settings, task: Task) -> Plan:
    """Returns a stored run's plan with the keys that a later command may change."""
    changes = settings.model_dump(mode="json", include={*CHANGEABLE, "pipe_command"})  # never a stored one
    changes |= {key: listed_files(changes[key]) for key in ("train", "valid")}
    changes |= {key: absolute(changes[key]) for key in ("out", "table_dir") if changes[key]}
    changes["model.name"] = source_name(settings.model["name"])
    if settings.valid:
        changes["early_stopping_fraction"] = None
    if "patience" not in settings.model_fields_set and "patience" in plan.chosen:
        del changes["patience"]
    if settings.epochs is not None:
        return plan.deriving(changes)
    del changes["epochs"]
    stops, stopped = (task.validates(each) or bool(plan.early_stopping_fraction) for each in (settings, plan))
    if "epochs" in plan.chosen and stops == stopped:
        return plan.deriving(changes)
    epochs, reason = (
        (MOST_EPOCHS, "at most; validation says when to stop") if stops else (1, "nothing says when to stop")
    )
    return plan.deriving(changes).deriving({"epochs": epochs}, reason)
