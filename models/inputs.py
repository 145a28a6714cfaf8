"""What a model is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from slotgraph.graph import builder as sg
from slotgraph.graph.initializers import Initializer


@dataclass(frozen=True)
class Field:
    """A slot of ids: one for each example, or any number, perhaps with a weight each."""

    ids: sg.Variable
    rows: int
    table: str  # fields with the same one share their vectors
    weights: sg.Variable | None = None

    def vectors(self, width: int, purpose: str, initializer: Initializer) -> sg.Variable:
        """A vector for each id, times its weight."""
        shared = sg.ParamAttr(f"{purpose}.{self.table}", initializer=initializer)
        vectors = sg.nn.embedding(self.ids, [self.rows, width], param_attr=shared)
        return vectors if self.weights is None else vectors * self.weights


def summed(x: sg.Variable) -> sg.Variable:
    """One row for each example, whether or not x is variable-length."""
    return sg.nn.sequence_pool(x, "sum") if x.lod_level else x


@dataclass(frozen=True)
class Inputs:
    fields: Sequence[Field]
    dense: Sequence[sg.Variable]
    label: sg.Variable
    weight: sg.Variable | None = None


@dataclass(frozen=True)
class Outputs:
    score: sg.Variable
    loss: sg.Variable
    # For a pairwise loss: the feed that takes a worse candidate's value, by the better one's feed.
    negatives: dict[str, str] = field(default_factory=dict)


def mean_loss(losses: sg.Variable, weight: sg.Variable | None) -> sg.Variable:
    return sg.mean(losses if weight is None else losses * weight)
