"""A growing table's policy: which ids get a row, how a row is initialised, and when it is dropped."""

from dataclasses import KW_ONLY, dataclass

from slotgraph.graph.initializers import Constant, Initializer, Normal, Uniform
from slotgraph.graph.source import fail
from slotgraph.graph.specs import Spec


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


@dataclass(frozen=True)
class CountFilterEntry(Spec):
    """Admits an id once training has seen it `count_filter` times.

    At most `max_waiting` ids are counted at a time; beyond that, those seen longest ago are forgotten.
    """

    count_filter: int
    _: KW_ONLY
    max_waiting: int = 1 << 20

    def check(self) -> None:
        self.require(_is_count(self.count_filter), "count_filter is a whole number from 1 up")
        self.require(_is_count(self.max_waiting), "max_waiting is a whole number from 1 up")


@dataclass(frozen=True)
class ProbabilityEntry(Spec):
    """Admits an id with this probability each time that training sees it."""

    probability: float

    def check(self) -> None:
        self.require(0 < self.probability <= 1, "probability must be above 0 and at most 1")


Entry = CountFilterEntry | ProbabilityEntry | None


@dataclass(frozen=True, kw_only=True)
class Retention(Spec):
    """Which rows a table keeps. A row's score is `show_weight * (shows - clicks) + click_weight * clicks`.

    Each `shrink` ends a day: it multiplies the counts by `decay`, and drops the rows that score under
    `min_score` or were unseen for more than `max_unseen_days`. At `max_rows`, the lowest scores make room.
    """

    max_rows: int | None = None
    decay: float = 0.98
    min_score: float = 0.8
    max_unseen_days: int = 30
    show_weight: float = 0.1
    click_weight: float = 1.0

    def check(self) -> None:
        self.require(
            self.max_rows is None or _is_count(self.max_rows), "max_rows is a whole number from 1 up"
        )
        self.require(0 < self.decay <= 1, "decay must be above 0 and at most 1")
        self.require(self.max_unseen_days >= 0, "max_unseen_days must not be negative")
        self.require(self.show_weight >= 0 and self.click_weight >= 0, "the weights must not be negative")


@dataclass(frozen=True)
class Growth(Spec):
    """A growing table's policy. It is kept in the main program, since rows are created long after startup."""

    initializer: Initializer
    entry: Entry
    retention: Retention

    def check(self) -> None:
        if not isinstance(self.initializer, Constant | Uniform | Normal):
            fail(
                f"a growing table starts from Constant, Uniform or Normal; {type(self.initializer).__name__} "
                "needs a number of rows. Write pretrained vectors with Scope.table(...).write"
            )
        if not isinstance(self.entry, Entry):
            fail(f"entry is a CountFilterEntry or a ProbabilityEntry, not {self.entry!r}")
        if not isinstance(self.retention, Retention):
            fail(f"retention is a Retention, not {self.retention!r}")
