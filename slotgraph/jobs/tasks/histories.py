"""A job on a log of events: what its features keep of the log, and its examples."""

import numpy as np

from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.dataset import Dataset
from slotgraph.executor.data.features.catalogue import Items, first_item_id
from slotgraph.executor.data.features.event_log import ITEM_NAME, EventDataset, EventExamples, EventLog
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.spec import USER_KEY, Categorical, FeatureSpec, Histories, Sequence
from slotgraph.executor.data.records import TEXT
from slotgraph.executor.data.rows import find_name
from slotgraph.jobs import data
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Job


def _with_history(job: Job, spec: FeatureSpec) -> FeatureSpec:
    singles = (each for each in spec.features if isinstance(each, Categorical))
    if (item := next((each for each in singles if find_name(each.source, [str(job.item)])), None)) is None:
        raise JobError(f"the items, {job.item!r}, must be a categorical feature, with one in each row")
    if job.retrieves and item.encoding != "vocabulary":
        raise JobError(f"{item.name!r} needs a vocabulary, so that the model can name its items")
    histories = Histories(
        user=str(job.user), item=item.name, length=job.history_length, retrieves=bool(job.retrieves)
    )
    table = item.model_dump(include={"encoding", "min_count", "max_size", "unknown_rows", "rows", "dim"})
    added = [
        Sequence(name=histories.name, table=item.table_name, max_length=histories.length, **table),
        Categorical(name=USER_KEY, column=histories.user, encoding="hash"),
    ]
    return FeatureSpec.of(
        spec.model_copy(update={"features": [*spec.features, *added], "histories": histories}).to_json()
    )


def _training_rows(log: EventLog, split: data.Split) -> np.ndarray:
    is_training = (
        ~log.is_last() if split.holds_out_last else log.times < (split.train_period or (0, np.inf))[1]
    )
    return log.order[is_training[log.order]]


def _examples(job: Job, log: EventLog, split: data.Split) -> EventExamples:
    rows = _training_rows(log, split)
    if not job.retrieves:
        return log.examples(rows)
    starts, stops = log.before(rows)
    if not len(rows := rows[(starts < stops) & log.is_event[rows]]):
        held = ", and then a last one to validate on" * split.holds_out_last
        raise JobError(f"there is nothing to learn from: no {job.user!r} has one event before another{held}")
    return log.sequences(rows) if job.retrieves == "sequences" else log.examples(rows)


def _items(
    features: FittedFeatures, log: EventLog, split: data.Split, earlier: FittedFeatures | None
) -> Items:
    first = first_item_id(features)
    size = next(each.rows or 0 for each in features.outputs if each.name == log.histories.item)
    names = np.full(size, "", TEXT)
    if earlier and earlier.spec.histories and earlier.spec.histories.retrieves:
        known = Items.of(earlier).names
        found = features.only([log.histories.item], ids=False).transform(
            {next(iter(features.columns_of(log.histories.item))): known.tolist()}
        )
        names[values_of(found.columns[log.histories.item]).ravel()] = known
    ids, rows = np.unique(log.items, return_index=True)
    names[ids] = values_of(log.rows.take(rows).columns[ITEM_NAME])
    if (names[first:] == "").any():
        raise JobError(
            f"the table of {log.histories.item!r} holds other ids than items; give it one of its own"
        )
    return Items(
        first, names[first:], np.bincount(log.items[_training_rows(log, split)], minlength=size)[first:]
    )


def with_histories(
    job: Job, features: FittedFeatures, split: data.Split, earlier: FittedFeatures | None
) -> tuple[FittedFeatures, int]:
    """The features with the history's, and with what they keep of the log; and the number of examples."""
    features = FittedFeatures(_with_history(job, features.spec), features.states)
    log = EventLog.read(features, job.train, named=ITEM_NAME if job.retrieves else None, **data.reading(job))
    if split.holds_out_last and not log.is_last().any():
        raise JobError(f"no {job.user!r} has events at two times, so there is no last one to validate on")
    states = log.own_events.latest(job.history_length).to_states()
    states |= _items(features, log, split, earlier).to_states() if job.retrieves else {}
    return features.with_states(states), _examples(job, log, split).size


class EventData:
    """As `TrainingData`, for a log of events, which it holds in memory."""

    def __init__(self, job: Job, features: FittedFeatures, split: data.Split) -> None:
        self.files, self._shuffles = data.identified_files(job.train), bool(job.shuffle_buffer)
        examples = _examples(job, EventLog.read(features, job.train, **data.reading(job)), split)
        self.source = EventDataset(examples, job.batch_size, job.seed)

    def epoch(self, number: int) -> Dataset:
        self.source.set_epoch(number)
        if self._shuffles:
            self.source.local_shuffle()
        return self.source
