"""The settings that `tune` tries. Each is drawn as a change to its default, to suit any data."""

import math
from collections.abc import Mapping
from typing import Any

import optuna

from slotgraph.jobs.plan import Plan
from slotgraph.jobs.profile import Profile
from slotgraph.jobs.tasks.click import Task

# The options that are searched in any model that has them, with the factors that their widths may take.
_WIDTHS = {"dim": [0.5, 1, 2], "hidden": [0.5, 1, 2]}
_FACTORS = {
    "optimizer": (1 / 3, 3),
    "table_optimizer": (1 / 3, 3),
    "table_decay": (1 / 4, 4),
    "average": (1 / 4, 4),
}
# The first trials keep the defaults.
UNCHANGED = dict.fromkeys([*_WIDTHS, *_FACTORS, "batch_size"], 1) | {
    "dropout": 0.0,
    "batch_norm": False,
    "smoothed": False,
    "means": 1,
    "other_numbers": False,
    "recency": 0.0,
}


def _widened(width: Any, factor: float) -> Any:
    if isinstance(width, list | tuple):
        return [_widened(each, factor) for each in width]
    return max(round(width * factor), 1) if type(width) is int else width


def _model_options(trial: optuna.Trial, options: Mapping[str, Any]) -> dict[str, Any]:
    found = {
        name: _widened(options[name], trial.suggest_categorical(name, factors))
        for name, factors in _WIDTHS.items()
        if name in options
    }
    if isinstance(options.get("dropout"), int | float):
        found["dropout"] = round(
            min(max(options["dropout"] + trial.suggest_float("dropout", -0.2, 0.3, step=0.1), 0), 0.8), 3
        )
    if isinstance(options.get("batch_norm"), bool):
        found["batch_norm"] = options["batch_norm"] != trial.suggest_categorical("batch_norm", [False, True])
    return {f"model.{name}": value for name, value in found.items()}


def drawn(trial: optuna.Trial, plan: Plan, task: Task, has_tables: bool, profile: Profile) -> dict[str, Any]:
    """Draws changes to a plan. What the user gave is not searched."""
    given = plan.given_keys

    def factor(name: str) -> float:
        return trial.suggest_float(name, *_FACTORS[name], log=True)

    steps = math.ceil(profile.examples / plan.batch_size)
    found = _model_options(
        trial, {name: own for name, own in plan.model.items() if f"model.{name}" not in given}
    )
    is_open = task.takes_target_means and "target_means" not in given
    if is_open and (share := trial.suggest_categorical("means", [1, 0, 0.5, 2])) != 1:
        # The plan's are halved or dropped. With 2, any model gets all that the data gives evidence for.
        own = profile.target_means() if share > 1 else plan.target_means
        found["target_means"] = own[: math.ceil(len(own) * min(share, 1))]
        if found["target_means"] and not plan.target_means:
            found |= {
                "target_counts": True,
                "shuffle_buffer": "all",
                "group_copies": profile.order.copied if task.arranges_rows else [],
            }
    if task.takes_target_means and any(each.ordered for each in profile.features.outputs):
        is_other = trial.suggest_categorical("other_numbers", [False, True])
        found["numbers"] = "place" if (plan.numbers == "log") == is_other else "log"
    if plan.recency and "recency" not in given:
        found["recency"] = round(plan.recency + trial.suggest_float("recency", -0.5, 0.4, step=0.1), 3)
    batch = 1 if "batch_size" in given else trial.suggest_categorical("batch_size", [0.5, 1, 2, 4])
    found["batch_size"] = max(round(plan.batch_size * batch), 1)
    for section in ("optimizer", "table_optimizer"):
        if (own := getattr(plan, section)) and f"{section}.learning_rate" not in given:
            found[f"{section}.learning_rate"] = float(f"{own['learning_rate'] * factor(section):.3g}")
            if own.get("initial_accumulator_value") and section not in given:
                found[f"{section}.initial_accumulator_value"] = own["initial_accumulator_value"] / batch**2
    # Both are by the step, so they follow the batch, to do as much in an epoch.
    if plan.average or trial.suggest_categorical("smoothed", [False, True]):
        pull = (1 - plan.average if plan.average else 2 / steps) / factor("average") * batch
        found["average"] = round(math.exp(-pull), 7)
        if (plan.table_optimizer or plan.optimizer)["name"] != "ftrl":
            decay = (plan.table_decay or 0.2 / steps) * factor("table_decay") * batch
            found["table_decay"] = float(f"{-math.expm1(-decay):.3g}")
    if not has_tables:
        found.pop("table_decay", None)
    return {key: value for key, value in found.items() if key not in given}
