"""Finds a small set of columns that scores within noise of them all."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.data.features.background import units_of
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.jobs.features.columns import unmentioned
from slotgraph.jobs.progress import log, progress_bar, quietly
from slotgraph.jobs.run.folder import MODEL
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.explanations import scorer_of
from slotgraph.jobs.scoring.gaps import Jackknife, Scored, shared_metrics
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.source import evenly
from slotgraph.jobs.tasks.choice import load_model

_SHUFFLED_ROWS, _TIMED_ROWS, _TIMINGS, _STEPS = 200_000, 1000, 21, 6


class Pruned(NamedTuple):
    """The columns that were dropped. Each figure is for the best trial, and then for the pruned model."""

    dropped: list[str]
    megabytes: tuple[float, float]
    microseconds: tuple[float, float]  # to score an encoded row, in a batch

    def __str__(self) -> str:
        (size, less), (took, takes) = self.megabytes, self.microseconds
        return (
            f"dropped {len(self.dropped)} columns: {', '.join(self.dropped) or 'each one is needed'}\n"
            f"the model takes {less:.2f} MB instead of {size:.2f}, "
            f"and {takes:.2f} µs a row instead of {took:.2f}"
        )


def without_columns(settings: Settings, spec: FeatureSpec, dropped: list[str]) -> dict[str, Any]:
    """Returns the keys that leave these columns out. A joined table goes with its last column."""
    ignored, joins = [*settings.ignore, *dropped], []
    for written, join in zip(settings.join, spec.joins or (), strict=True):
        if set(join.columns or ()) - set(dropped):
            joins.append(written)
        else:
            ignored = [name for name in ignored if name not in (join.columns or ())]
    return {"ignore": ignored, "join": joins}


@quietly(logging.ERROR)
def _weakest_first(model: Model, settings: Settings, rows: Mapping[str, Any]) -> list[str]:
    """Orders the columns that may go by how much the validation rows lose when each is shuffled."""
    spec, units = model.features.spec, units_of(model.features)
    free = unmentioned(settings, spec)
    needed = {name for each in spec.own_features if each.name not in free for name in each.sources}
    needed |= {
        *filter(None, [settings.user, settings.item]),
        *(name for each in units if each.place.stop for name in each.sources),
    }
    columns = [
        name for name in dict.fromkeys(name for each in units for name in each.sources) if name not in needed
    ]
    sample, merits = model.in_memory(**rows), {}
    if sample.get_memory_data_size() > _SHUFFLED_ROWS:
        sample.load_into_memory(evenly(sample.to_block(), _SHUFFLED_ROWS))
    with progress_bar("shuffling columns", len(columns), "columns") as show:
        for done, name in enumerate(columns, 1):
            sample.slots_shuffle([each.feed for each in units if name in each.sources])
            merits[name] = model.merit(model.evaluate(sample, metrics=model.validation_metrics))
            show(done)
    order = sorted(columns, key=lambda name: -merits[name])
    return order if needed & {name for each in units for name in each.sources} else order[:-1]


@quietly(logging.ERROR)
def _size_and_time(run: Path, rows: Mapping[str, Any]) -> tuple[float, float]:
    model, seconds = load_model(run), []
    scorer = scorer_of(model)
    block = evenly(model.in_memory(**rows).to_block(), _TIMED_ROWS)
    for _ in range(_TIMINGS):
        start = time.perf_counter()
        scorer.run(block)
        seconds.append(time.perf_counter() - start)
    size = sum(path.stat().st_size for path in (run / MODEL).iterdir())
    return size / 1e6, 1e6 * statistics.median(seconds) / block.size


def prune(
    best: Path, settings: Settings, rows: Mapping[str, Any], train: Callable[[list[str]], Path]
) -> Pruned:
    """Drops the weakest columns a step at a time, and halves a step that loses too much.

    A set passes if no metric is worse than that of the best set so far by more than its paired standard
    error. Dropping noise gains, and that gain must not pay for dropping useful columns. `train` makes a run.
    """
    model = load_model(best)
    order, wanted = _weakest_first(model, settings, rows), shared_metrics([model], ())

    @quietly(logging.ERROR)
    def scored(model: Model) -> tuple[float, Scored]:
        found = Scored.of(model, wanted, rows, None, settings.validation_negatives_kept)
        return model.merit({name: found.metrics[key].value() for key, name in wanted.items()}), found

    (merit, leader), low, step, chosen = scored(model), 0, math.ceil(len(order) / _STEPS), best
    while step and low < len(order):
        run = train(order[: (count := min(low + step, len(order)))])
        own_merit, own = scored(load_model(run))
        jackknife = Jackknife({"the best set": leader, "the pruned one": own})
        gaps = {key: jackknife.gap(key[1], leader.metrics[key], own.metrics[key]) for key in wanted}
        holds = not any(
            measures.direction(key[1]) * gap < (gap - end) / 2 for key, (gap, _, end, _) in gaps.items()
        )
        changes = "  ".join(f"{wanted[key]} {each.gap:+.4f}" for key, each in gaps.items())
        log(f"without {count} of the columns: {changes}{'' if holds else ', which is beyond noise'}")
        low, step, chosen = (count, step, run) if holds else (low, (count - low) // 2, chosen)
        merit, leader = (own_merit, own) if holds and own_merit > merit else (merit, leader)
    return Pruned(order[:low], *zip(*(_size_and_time(each, rows) for each in (best, chosen)), strict=True))
