"""The training rows of a job whose examples depend on the log's earlier events."""

import collections
import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.events.replay import Log, Selection, folded_states
from slotgraph.executor.data.features.fit.sampling import SAMPLE_ROWS
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.log_spec import COUNTERS, Counter, Counters, seconds_in
from slotgraph.executor.data.features.plan.reference import TIME
from slotgraph.executor.data.features.plan.times import ORDER
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.executor.system.prefetch import read_ahead
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import counter_search, counters, target_means, target_search
from slotgraph.jobs.features.inputs import ClassShares
from slotgraph.jobs.progress import log
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.settings.values import parsed_counters
from slotgraph.jobs.source import TrainingRows

_DELAYS_IN_A_STRETCH, _SCORING_SAMPLE_ROWS = 16, 1 << 16
_PRIOR_FACTOR = 3  # over a target mean's, since a recent mean rests on few events


@dataclass(kw_only=True)
class LogRows(TrainingRows):
    """It reads all the rows of the training files, since those that are held out are events too.

    Its features have the counters and histories from before the log.
    """

    negatives_kept: float = 1.0
    _counted_sample: Block | None = None
    named: ClassVar[str | None] = None  # a column that is also read as text

    @classmethod
    def of(cls, rows: TrainingRows, settings: Settings, features: FittedFeatures) -> Self:
        return cls(rows.source, features, rows.split, timed=True, negatives_kept=settings.negatives_kept)

    @cached_property
    def log(self) -> Log:
        return Log(self.features, self.source.paths, named=self.named, **self.source.reading)

    @property
    def selection(self) -> Selection:
        last = False if self.split.selection.get("last") else None
        return Selection(self.split.train_rows, self.split.train_period, last)

    def _plain_examples(self) -> Iterator[Block]:
        """Yields the examples without their counters."""
        return self.selection.of(self.log.uncounted())

    @cached_property
    def _survey(self) -> tuple[int, Block | None]:
        size, parts, step = 0, [], -(-self.log.size // SAMPLE_ROWS)
        for block in self._plain_examples():
            parts.append(block.take(np.arange(-size % step, block.size, step)))
            size += block.size
        return size, Block.concat(parts) if size else None

    @property
    def size(self) -> int:
        return self._survey[0]

    @cached_property
    def sample(self) -> Block:
        assert self._survey[1]
        return self._survey[1]

    @property
    def layout(self) -> None:
        return None

    def fingerprint(self) -> dict[str, Any]:
        # The search reads more columns than it chooses, which makes no difference to the examples.
        return self.log.fingerprint | {"features": self.features.digest, "selection": str(self.selection)}

    def blocks(self) -> Generator[Block, None, None]:
        self.summary = self.log.summary
        if not self.features.spec.counters:
            yield from self._plain_examples()
            return
        parts, counted = [], self.log.blocks(negatives_kept=self.negatives_kept, trains=True)
        with contextlib.closing(read_ahead(counted, 1)) as blocks:
            for block in self.selection.of(blocks):
                parts.append(block.take(np.arange(0, block.size, -(-self.size // _SCORING_SAMPLE_ROWS))))
                yield block
        self._counted_sample = Block.concat(parts)

    @property
    def scoring_sample(self) -> Block:
        if self.features.spec.counters and not self._counted_sample:  # a finished run trains no epoch
            collections.deque(self.blocks(), 0)
        return self._counted_sample or self.sample

    def final_features(self) -> FittedFeatures:
        return self.log.final_features()

    def latest(self, delay: float) -> Block:
        """Returns a sample's worth of the latest rows, thinned out if they would span too few delays."""
        times = values_of(self.sample.columns[TIME]).ravel()
        wanted = np.mean(times >= times[-1] - _DELAYS_IN_A_STRETCH * delay) * self.size
        step, parts = max(int(wanted // SAMPLE_ROWS), 1), collections.deque[Block]()
        for block in self._plain_examples():
            parts.append(block.take(np.arange(0, block.size, step)) if step > 1 else block)
            while sum(each.size for each in parts) - parts[0].size >= SAMPLE_ROWS:
                parts.popleft()
        return (block := Block.concat(parts)).slice(max(block.size - SAMPLE_ROWS, 0), block.size)

    def with_features(self, features: FittedFeatures) -> Self:
        """Changes to features that read no other columns, so that the log need not be read again."""
        self.features = self.log.features = features
        return self


def _searched(rows: LogRows, spec: Counters, longest: str) -> list[Counter]:
    """Finds the keys whose recent events tell, and then those whose label means last."""
    names = counters.countable(rows.features.spec)
    if not spec.label:
        return [Counter(key=[name]) for name in names[: counter_search.MOST_KEYS]]
    kept = {*names, rows.features.spec.labels[0].name}
    sample = replace(rows.sample, columns={name: rows.sample.columns[name] for name in kept})
    found = target_search.worthwhile_means(
        rows.features, sample, rows.size, target_search.MOST_FEATURES, in_time=True
    )
    latest, lasting = rows.latest(seconds_in(spec.label_delay)), [each.features for each in found.means]
    return counter_search.worthwhile_counters(latest, names, lasting, spec, longest, rows.size)


def _described(settings: Settings, features: FittedFeatures, shares: ClassShares) -> dict[str, Any]:
    """Returns all that the counters' spec holds, apart from their keys and their expiry."""
    if features.spec.time and features.spec.time.format == ORDER:
        raise JobError(
            f"`label_delay` is a duration, but {settings.time!r} holds plain numbers; "
            "give their unit, as with --time-format s"
        )
    label = target_means.label_of(features)
    moments = target_means.moments_in_traffic(label, shares, settings) if label else np.array([0, 1, 1])
    kind = label and ("number" if label.moments else "binary")
    return {
        "label_delay": settings.label_delay,
        "label": kind,
        "moments": (moments * [1, 1, _PRIOR_FACTOR]).tolist(),
    }


def _inherited(
    settings: Settings, features: FittedFeatures, earlier: FittedFeatures | None
) -> Counters | None:
    """Returns the earlier run's counters, unless the job states others, or has lost one of their columns."""
    if not (earlier and (spec := earlier.spec.counters)):
        return None
    stated = [each.model_dump(exclude_unset=True) for each in parsed_counters(settings.counters or [])]
    own = [each.model_dump() for each in spec.keys]
    gone = {each.name for each in earlier.spec.own_features} - {each.name for each in features.spec.features}
    lost = [name for each in spec.keys for name in each.own_values if name in gone]
    differences = {
        "`counters` are not the earlier run's": not all(
            any(each.items() <= old.items() for old in own) for each in stated
        ),
        "the label is not the earlier run's": earlier.spec.labels[:1] != features.spec.labels[:1],
        "`label_delay` is not the earlier run's": seconds_in(spec.label_delay)
        != seconds_in(str(settings.label_delay)),
        f"{', '.join(map(repr, dict.fromkeys(lost)))} is no longer a feature": lost,
    }
    if reasons := [reason for reason, differs in differences.items() if differs]:
        notice(f"the counters start afresh, as {reasons[0]}")
        return None
    if settings.negatives_kept < 1 and not all(each.labels_only for each in spec.keys):
        raise JobError(
            "the earlier run counts every event, which a log with `negatives_kept` lacks; "
            "train on all the rows"
        )
    return spec.model_copy(update={"expiry": settings.counter_expiry or spec.expiry})


def _fresh(rows: TrainingRows, settings: Settings, described: dict[str, Any]) -> LogRows:
    """Returns the rows with the counters that the job states, or else with those that a search finds."""
    features = rows.features
    stated, is_sampled = parsed_counters(settings.counters or []), settings.negatives_kept < 1
    spec = Counters(keys=counters.completed(stated, "1d", is_sampled=is_sampled), expiry="1d", **described)
    candidates = () if settings.counters is not None else counters.countable(features.spec)
    found = LogRows.of(rows, settings, counters.with_counters(features, spec, candidates))
    if (span := float(np.ptp(values_of(found.sample.columns[TIME])))) < seconds_in(spec.label_delay):
        notice(f"warning: the log is shorter than the delay, {spec.label_delay}, so no example sees a label")
    longest, expiry = counters.periods(span)
    if settings.counters is None:  # the first worker searches, as others may round differently
        own = (
            [] if current_workers().index else [each.model_dump() for each in _searched(found, spec, longest)]
        )
        stated = parsed_counters(current_workers().gather("choosing counters", {"keys": own})[0]["keys"])
    elif spec.label:
        counters.warn_of_giveaways(found.sample, features.spec, stated)
    keys = counters.completed(stated, longest, is_sampled=is_sampled)
    spec = Counters(keys=keys, expiry=settings.counter_expiry or expiry, **described)
    return found.with_features(counters.with_counters(features, spec))


def counted(
    rows: TrainingRows, settings: Settings, shares: ClassShares, earlier: FittedFeatures | None
) -> LogRows:
    """Returns the rows with the job's counters among their features."""
    described = _described(settings, features := rows.features, shares)
    if earlier and (spec := _inherited(settings, features, earlier)):
        features = counters.with_counters(features, spec).with_states(folded_states(earlier, COUNTERS))
        found = LogRows.of(rows, settings, features)
    else:
        found = _fresh(rows, settings, described)
    assert found.features.spec.counters
    log("\n  ".join(["counters, with their half-lives:", *map(str, found.features.spec.counters.keys)]))
    return found
