"""What a model is given, and what it gives back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

import slotgraph as sg

Kind = Literal["probability", "number", "rank", "classes"]
CALIBRATION = "calibration."  # starts the name of a label's slope and shift, which a job fits


def calibrated(logit: sg.Variable, label: str) -> sg.Variable:
    """Returns the probability for a logit, after a slope and a shift that start as the identity."""
    start = sg.initializer.Assign(np.array([1.0, 0.0], np.float32))
    line = sg.create_parameter(
        [2], attr=sg.ParamAttr(CALIBRATION + label, initializer=start, trainable=False)
    )
    return sg.nn.sigmoid(logit * line[:1] + line[1:])


@dataclass(frozen=True)
class Field:
    """A slot of ids: one for each example, or any number, perhaps with a weight each."""

    ids: sg.Variable
    rows: int | None  # None for a growing table
    table: str  # fields with the same one share their vectors
    weights: sg.Variable | None = None
    growth: Mapping[str, Any] = field(default_factory=dict)  # options of sparse_embedding
    dim: int | None = None  # the width of its table, if that is not the model's
    first_known: int | None = None  # in a vocabulary, the most frequent value's id. Rarer ones follow it

    @property
    def name(self) -> str:
        return self.ids.name

    def rarity(self) -> sg.Variable:
        """The logarithm of each id's rank by frequency, scaled to run from 0 up to 1 for the unknown."""
        ids = self.ids.astype("float32")
        if self.first_known is None or self.rows is None:
            return ids * 0.0 + 1.0
        rank = sg.maximum(ids - self.first_known, 0.0)
        return sg.where(
            ids < self.first_known, 1.0, sg.log1p(rank) / math.log(self.rows - self.first_known + 2)
        )


@dataclass(frozen=True)
class Objective:
    """A label to predict."""

    label: sg.Variable
    moments: tuple[float, float] | None = None  # a number's mean and deviation; None for any other label
    negatives_kept: float = 1.0  # the share of the negative examples that reached the training data
    classes: Sequence[Any] = ()  # of a label with several, which then holds their places
    class_shares: Sequence[float] | None = None  # in the training data, of 0 and 1 or of those classes

    @property
    def name(self) -> str:
        return self.label.name

    @property
    def is_binary(self) -> bool:
        return not (self.moments or self.classes)

    @property
    def usual_kind(self) -> Kind:
        return "number" if self.moments else "classes" if self.classes else "probability"

    @property
    def log_odds(self) -> float:
        """Of a label of 0 or 1, in the training data. A logit should start here."""
        return math.log(self.class_shares[1] / self.class_shares[0]) if self.class_shares else 0.0

    def probability(self, logit: sg.Variable) -> sg.Variable:
        """Returns the calibrated probability in real traffic. Sampling the negatives had raised the odds."""
        logit = logit + math.log(self.negatives_kept) if self.negatives_kept < 1 else logit
        return calibrated(logit, self.name) if self.class_shares else sg.nn.sigmoid(logit)

    @property
    def width(self) -> int:
        """How many outputs `head` needs for it."""
        return len(self.classes) or 1


class Scored(NamedTuple):
    """What a loss makes of a model's output."""

    score: sg.Variable
    kind: Kind
    losses: sg.Variable  # for each example


@dataclass(frozen=True)
class Catalogue:
    """The items that a retrieval model chooses among, and the feeds that name some of them."""

    ids: np.ndarray  # of all that training ranks
    counts: np.ndarray  # of each one's events in training
    history: sg.Variable  # a user's earlier items, oldest first
    history_length: int  # at most
    item: sg.Variable  # the one that is scored
    # Those to predict: the same or, for a model that is trained on sequences, any number for each history.
    targets: sg.Variable
    after: sg.Variable | None  # then, for each target, the place of the last item that it may see
    # The fields and dense values of the items with these ids. Lists are padded, with weights of 0.
    features: Callable[[sg.Variable], tuple[list[Field], list[sg.Variable]]]
    is_ordered: bool = True  # otherwise the log has no times, and a history is a set
    exposures: np.ndarray | None = None  # by id, the share of the log during which an item was on offer


class Number(NamedTuple):
    """One numeric feature."""

    value: sg.Variable  # `[batch, width]`, scaled as among the dense values
    bucket: sg.Variable | None  # 0 if it is missing, and otherwise 1 plus the quantiles that it reaches
    quantiles: np.ndarray  # of the raw training values, which bound its buckets. Empty if it has none


@dataclass(frozen=True)
class Inputs:
    """The declared feeds that a model is built from."""

    fields: Sequence[Field]
    dense: Sequence[sg.Variable]
    tasks: Sequence[Objective]
    weight: sg.Variable | None = None
    group: sg.Variable | None = None
    loss: Callable[[sg.Variable, Objective, "Inputs"], Scored] | None = (
        None  # the job's, which `head` applies
    )
    catalogue: Catalogue | None = None  # for a retrieval model, whose fields and dense values are the user's
    target_means: sg.Variable | None = None  # the one among `dense` that holds them all
    position: Field | None = None  # where each example was shown. `head` adds its effect
    # Each declares its number when it is called, so that a model which takes none has no ops for them.
    number_makers: Mapping[str, Callable[[], Number]] = field(default_factory=dict)

    @property
    def number_names(self) -> list[str]:
        return list(self.number_makers)

    def number(self, name: str) -> Number:
        """Returns the numeric feature of this name."""
        if name not in self.number_makers:
            raise sg.ProgramError(
                f"the job has no number {name!r}; it has {', '.join(self.number_makers) or 'none'}"
            )
        return self.number_makers[name]()

    @property
    def numbers(self) -> list[sg.Variable]:
        """The dense values without the target means, which are too many to get an embedding each."""
        return [each for each in self.dense if each is not self.target_means]

    @property
    def task(self) -> Objective:
        if len(self.tasks) != 1:
            raise sg.ProgramError(
                f"the model predicts one label, and the job has {len(self.tasks)}; "
                "name one with --label, or use mmoe, ple or esmm"
            )
        return self.tasks[0]

    def mean(self, losses: sg.Variable) -> sg.Variable:
        """The loss of a batch, from that of each example and its sample weight."""
        return sg.mean(losses if self.weight is None else losses * self.weight)


@dataclass(frozen=True)
class Outputs:
    """A model's scores and its loss."""

    scores: dict[str, sg.Variable]  # one under each label's name, and then any others
    loss: sg.Variable
    # For a loss on pairs: the feed that takes a worse candidate's value, by the better one's feed.
    negatives: dict[str, str] = field(default_factory=dict)
    towers: dict[str, sg.Variable] = field(default_factory=dict)  # vectors whose dot product is the score
    kinds: dict[str, Kind] = field(default_factory=dict)  # of each score; by default, as its label suggests
    losses: sg.Variable | None = None  # from `head`: each example's, to be added to other labels'
