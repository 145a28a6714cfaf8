"""The tests that a new model must pass to go live."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.events.replay import blocks_of, folded_states, read_rows
from slotgraph.executor.data.features.joins import state_name
from slotgraph.executor.data.features.log_spec import COUNTERS
from slotgraph.executor.data.features.plan.reference import TIME
from slotgraph.executor.data.rows import absent_names
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.calibration import Scores, logit
from slotgraph.jobs.scoring.gaps import Gap, Jackknife, Scored, shared_metrics
from slotgraph.jobs.scoring.model import Itemised, Model

_LARGE_SEGMENT = 0.05  # of the rows
_CALIBRATION_LIMITS = (  # as factors either way, beyond noise
    (1.1, "has {:.2f} times the positives that it predicts"),
    (1.5, "needs its logits multiplied by {:.2f}"),
)
_MOST_EARLY = 0.1  # of the rows


def _shown(gap: Gap) -> str:
    return f"{gap.gap:+.4f} [{gap.low:+.4f}, {gap.high:+.4f}]"


def _with_data_of(live: Model, new: Model, *, tables: bool) -> Model:
    """Gives the live model the new one's counters and perhaps its side tables, where they are declared alike.

    A server keeps the live model's counters fresh, so its stored ones would understate it.
    """
    ours, theirs = live.features.spec, new.features.spec
    names = [state_name(join) for join in ours.joins or () if tables and join in (theirs.joins or ())]
    states = {name: new.features.states[name] for name in names}
    if all(np.array_equal(state, live.features.states[name]) for name, state in states.items()) and tables:
        return live
    if ours.counters and ours.counters == theirs.counters:
        states |= folded_states(new.features, COUNTERS)
    return replace(live, features=live.features.with_states(states))


@dataclass
class Gate:
    """Scores a new model beside the live one, if there is one, and collects the reasons to refuse it."""

    new: Model
    live: Model | None
    rows: Mapping[str, Any]  # the arguments of a model's `dataset`
    metrics: Sequence[str] = ()
    by: Sequence[str] = ()
    reasons: list[str] = field(default_factory=list)
    measured: dict[str, dict[str, Any]] = field(default_factory=dict)  # each metric's values and gap
    examples: int = 0

    def run(self) -> None:
        if self.live and (new := absent_names(self.new.needed_columns, self.live.needed_columns)):
            self.reasons.append(f"it needs the columns {', '.join(new)}, which the live model doesn't")
        if self.live and (
            lost := {each.name for each in self.live.outputs}.difference(
                each.name for each in self.new.outputs
            )
        ):
            self.reasons.append(f"it lacks the outputs {', '.join(sorted(lost))}, which the live model has")
        self.reasons += self._too_early()
        if not self.live:
            self.reasons += self._against_the_mean()
            return
        # With its own side tables too, or else a spoilt table would harm both models alike, and pass.
        own = _with_data_of(self.live, self.new, tables=False)
        same = _with_data_of(own, self.new, tables=True)
        for by in self.by or [""]:
            self.reasons += self._against(same, "the live model", by, overall=not self.measured)
        if same is not own and not self.reasons:
            self.reasons += self._against(own, "the live model with its own side tables", None, overall=True)

    def _too_early(self) -> Iterator[str]:
        if not (state := self.new.features.counter_state):
            return
        features = self.new.features.for_prediction().observing().within((-np.inf, np.inf))
        times = [
            values_of(block.columns[TIME]).ravel() for block in blocks_of(read_rows(features, **self.rows))
        ]
        if (share := np.mean(np.concatenate(times) < state.watermark)) > _MOST_EARLY:
            yield (
                f"{share:.0%} of the rows are older than its counters, "
                "so they can't show how it would serve; "
                "give --on rows that are later than all of its training files"
            )

    def _scored(self, model: Model, shared: Mapping[tuple[str, str], str], by: str | None = None) -> Scored:
        calibration = [(each.label, "copc") for each in model.targets if each.kind == "probability"]
        scored = Scored.of(model, [*shared, *calibration], self.rows, by)
        self.examples = scored.size
        return scored

    def _against_the_mean(self) -> Iterator[str]:
        deciding = {(each.label, self.new.baseline_metric(each)): each for each in self.new.targets}
        shared = shared_metrics([self.new], self.metrics)
        scored = Scored.of(self.new, [*shared, *deciding], self.rows)
        jackknife, self.examples = Jackknife({"it": scored}), scored.size
        self.measured = {name: {"new": scored.metrics[key].value()} for key, name in shared.items()}
        for (label, metric), target in deciding.items():
            own = scored.metrics[label, metric]
            gap = jackknife.gap(metric, self.new.baseline(target, own, scored.labels[label]), own)
            if gap.verdict != "better":
                yield (
                    f"for {label!r}, it does not beat {self.new.baseline_name}: its {metric} is {_shown(gap)}"
                )

    def _against(self, live: Model, name: str, by: str | None, *, overall: bool) -> Iterator[str]:
        shared = shared_metrics([self.new, live], self.metrics)
        new, old = self._scored(self.new, shared, by), self._scored(live, shared)
        jackknife = Jackknife({"the new model": new, name: old})
        deciding = [key for key in shared if measures.direction(key[1])]
        gaps = {
            key: jackknife.gap(key[1], old.metrics[key], new.metrics[key], tests=max(len(deciding), 1))
            for key in (shared if overall else ())
        }
        if overall and all(gaps[key].verdict == "undefined" for key in deciding):
            yield (
                "no metric can tell the models apart on these rows; give --on more of them, with both labels"
            )
        for key, gap in gaps.items():
            if gap.verdict == "worse":
                yield f"its {shared[key]} is worse than that of {name}: {_shown(gap)}"
        if not self.measured:
            for key, gap in gaps.items():
                values = {"live": old.metrics[key].value(), "new": new.metrics[key].value()}
                self.measured[shared[key]] = values | gap._asdict()
            yield from _miscalibrated(new, old, jackknife)
        large = {
            value: rows for value, rows in new.by_segment().items() if len(rows) >= _LARGE_SEGMENT * new.size
        }
        for value, rows in large.items():
            for key in deciding:
                gap = jackknife.gap(
                    key[1], old.metrics[key], new.metrics[key], rows, len(large) * len(deciding)
                )
                if gap.verdict == "worse":
                    yield f"where {by}={value}, its {shared[key]} is worse than that of {name}: {_shown(gap)}"


def _distance_from_1(factor: float) -> float:
    return abs(math.log(max(factor, 1e-9)))


def _calibration(copc: Itemised, jackknife: Jackknife) -> list[tuple[float, float]]:
    """Returns the positives over the predicted ones, and the slope of the logits, each with its margin."""
    scores, labels = (copc.operands[role].astype(float) for role in ("score", "label"))
    weights = copc.operands.get("weight", np.ones(len(labels)))
    slope, error = Scores(logit(scores), labels, weights / weights.mean()).slope_with_error()
    return [jackknife.interval(copc.value), (slope, 2 * error)]


def _miscalibrated(new: Scored, live: Scored, jackknife: Jackknife) -> Iterator[str]:
    """A model passes if the live one is further off, since keeping that one would help nobody."""
    for label, metric in (key for key in new.metrics if key[1] == "copc" and key in live.metrics):
        ours, theirs = (_calibration(each.metrics[label, metric], jackknife) for each in (new, live))
        for (value, margin), (other, _), (most, problem) in zip(
            ours, theirs, _CALIBRATION_LIMITS, strict=True
        ):
            is_off = value - margin > most or value + margin < 1 / most
            if is_off and _distance_from_1(value) > _distance_from_1(other):
                advice = "`export --to fp32 --calibrate-on FILE` fits its calibration again"
                yield f"it is badly calibrated: {label!r} {problem.format(value)}; {advice}"
