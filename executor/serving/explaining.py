"""Splits scores among raw columns by sampled Shapley values (Štrumbelj and Kononenko, 2010).

From each background row, the columns take the explained row's values one at a time, in a random order and
then in the reverse one. A column's part is the mean change in the logit at its turn, less its mean part on
real rows. So the parts add up, from the real rows' mean logit.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.data.columns import Block, Column, concat_columns, take_column, values_of
from slotgraph.executor.data.features.background import Unit, draw_background, units_of
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.graph.errors import DataError, suggestion
from slotgraph.graph.types import Declared

_VALUES_AT_ONCE, _MASK_BYTES = 1 << 21, 1 << 22
_VALUES_TO_CENTRE, _MOST_ROWS_TO_CENTRE = 2e6, 4096
_LEAST_CHANCE = 1e-30, 2.0**-25  # and its complement, in float32


class Explanation(NamedTuple):
    """Each row's score, whose logit is `base` plus its `parts`. A number or a rank is its own logit."""

    scores: np.ndarray
    base: np.ndarray
    parts: dict[str, np.ndarray]  # by raw column
    classes: np.ndarray | None = None  # each row's likeliest, which is the one that is explained

    def columns(self) -> list[tuple[str, np.ndarray]]:
        named = [] if self.classes is None else [("class", self.classes)]
        return [*named, ("score", self.scores), ("base", self.base), *self.parts.items()]


def importance(parts: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Returns the mean size of each column's part, the largest first."""
    sizes = {name: float(np.abs(each).mean()) for name, each in parts.items()}
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def encoded(model: Scorer, rows: Any) -> Block:
    feeds = [Declared(name, model.artifact.graph.types[name]) for name in model.artifact.feeds]
    return model.encode(rows) if model.features else block_from_feed(model.encode(rows), feeds)


@dataclass(frozen=True)
class Explainer:
    """Explains one output of one version of a model."""

    score: Callable[[Block], np.ndarray]
    kind: str
    feeds: Sequence[str]
    units: Sequence[Unit]
    background: Block
    centres: Sequence[Sequence[float]] = ()  # for each class, or the one score: each column's mean part
    classes: Sequence[Any] = ()

    @classmethod
    def of(cls, model: Scorer, output: str | None = None, background: Block | None = None) -> "Explainer":
        """`background` has encoded rows to explain against, in place of those of training."""
        artifact, names = model.artifact, model.artifact.output_names
        if (name := output or names[0]) not in names:
            raise DataError(
                f"the model has no output {name!r}, only {', '.join(names)}{suggestion(name, names)}"
            )
        op = artifact.graph.producers[fetch := artifact.fetches[at := names.index(name)]]
        kind, type = "probability" if op.kind == "sigmoid" else "number", artifact.graph.types[fetch]
        kind = artifact.data["outputs"][at]["kind"] if artifact.data.get("outputs") else kind
        if "item" in artifact.data.get("towers", ()):
            raise DataError("a retrieval model has no score of a row to explain; explain its ranker")
        if model.mixes_examples or type.sequence or not (type.item_size == 1 or kind == "classes"):
            raise DataError(f"{name!r} is not one score for each row, so it cannot be explained")
        units = (
            units_of(model.features) if model.features else [Unit(each, (each,)) for each in artifact.feeds]
        )
        parts = (lambda rows: model.run(rows)[name]), kind, artifact.feeds, units
        outputs = model.features.for_prediction(labels=True).outputs if model.features else []
        classes = next((each.classes for each in outputs if each.name == name), ())
        if background is not None:
            if not background.size:
                raise DataError("the background has no rows")
            return cls(*parts, draw_background(units, background), classes=classes).centred(background)
        if not (stored := Extras(artifact.data, artifact.arrays).background()):
            raise DataError(
                "the model stores no background to explain against; give some rows like those of training "
                "as `background` (--background)"
            )
        return cls(*parts, stored.rows, stored.centres[name], classes)

    @cached_property
    def columns(self) -> dict[str, int]:
        """Each raw column's place."""
        names = dict.fromkeys(name for each in self.units for name in each.sources)
        return {name: at for at, name in enumerate(names)}

    def _values_in_a_row(self, rows: Block) -> float:
        blocks = rows, self.background
        sizes = [
            sum(values_of(each.columns[name]).size for name in self.feeds if name in each.columns)
            / max(each.size, 1)
            for each in blocks
        ]
        return max(sum(sizes) / 2, 1)

    def cost(self, rows: Block) -> int:
        """Returns about how many values are scored to explain these rows."""
        return round(2 * self.background.size * len(self.columns) * rows.size * self._values_in_a_row(rows))

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        scores = scores.astype(float).reshape(len(scores), -1)
        if self.kind not in ("probability", "classes"):
            return scores
        return np.log(np.maximum(scores, _LEAST_CHANCE[0]) / np.maximum(1 - scores, _LEAST_CHANCE[1]))

    def _mixed(self, rows: Block, own: np.ndarray, under: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        """Returns mixtures' logits. Each is a background row with the present columns of one of the rows."""
        feed, own_places = dict[str, Column](), own + self.background.size
        for name, sources, place in (each for each in self.units if each.feed in self.feeds):
            # A feed that is made from several columns is the row's own only once they all are.
            index = np.where(is_present[[self.columns[each] for each in sources]].all(0), own_places, under)
            both = concat_columns(name, [self.background.columns[name], rows.columns[name]])
            if place == slice(None):
                feed[name] = take_column(both, index)
            else:
                whole = values_of(both)
                mixed = feed.setdefault(name, np.empty((len(own), whole.shape[1]), whole.dtype))
                values_of(mixed)[:, place] = whole[index, place]
        feed |= {name: take_column(rows.columns[name], own) for name in self.feeds if name not in feed}
        return self._logits(self.score(Block(feed, len(own))))

    def _values(self, rows: Block, under: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        """Returns `[rows, mixtures, classes]`. `is_present` is `[columns, mixtures]`."""
        step, total, found = (
            int(_VALUES_AT_ONCE / self._values_in_a_row(rows)) + 1,
            rows.size * len(under),
            [],
        )
        for start in range(0, total, step):
            own, mixtures = np.divmod(np.arange(start, min(start + step, total)), len(under))
            some = rows.slice(first := int(own[0]), int(own[-1]) + 1)
            found.append(self._mixed(some, own - first, under[mixtures], is_present.take(mixtures, 1)))
        return np.concatenate(found).reshape(rows.size, len(under), -1)

    def _turns(self, count: int) -> np.ndarray:
        """Returns each column's turn in so many random orders."""
        return np.random.default_rng(0).permuted(np.tile(np.arange(len(self.columns)), (count, 1)), axis=1)

    def centred(self, rows: Block) -> "Explainer":
        """Measures the columns' mean parts on real rows, each of which takes one order. It stays quick."""
        width, size = len(self.columns), self.background.size
        affordable = _VALUES_TO_CENTRE / ((width + 1) * self._values_in_a_row(rows))
        if not (count := int(min(affordable, _MOST_ROWS_TO_CENTRE)) // size * size):
            return self
        chosen = np.resize(np.random.default_rng(0).permutation(rows.size), count)
        turns, own = self._turns(count), np.arange(count).repeat(width + 1)
        is_present = (turns.T[:, :, None] < np.arange(width + 1)).reshape(width, -1)
        logits = self._mixed(rows.take(chosen), own, own % size, is_present).reshape(count, width + 1, -1)
        means = np.take_along_axis(np.diff(logits, axis=1), turns[:, :, None], 1).mean(0)
        return replace(self, centres=np.nan_to_num(means.T, posinf=0, neginf=0).round(5).tolist())

    def _named(self, classes: np.ndarray) -> np.ndarray | None:
        return np.array(self.classes)[classes] if self.classes else None

    def empty(self) -> Explanation:
        """Returns the explanation of no rows."""
        none = np.empty(0)
        return Explanation(none, none, dict.fromkeys(self.columns, none), self._named(np.empty(0, int)))

    def explain(self, rows: Block) -> Explanation:
        """A row's parts depend on nothing but that row. Of several classes, its likeliest is explained."""
        width, size = len(self.columns), self.background.size
        if not rows.size:
            return self.empty()
        scores = self.score(rows).reshape(rows.size, -1)
        classes, logits, turns = scores.argmax(1), self._logits(scores).max(1), self._turns(size)
        base, parts = np.zeros(rows.size), np.zeros((rows.size, width))
        for under in np.array_split(np.arange(size), min(2 * size * width**2 // _MASK_BYTES + 1, size)):
            both = np.concatenate([turns[under], width - 1 - turns[under]])
            is_present = (both.T[:, :, None] < np.arange(width)).reshape(width, -1)
            step = _VALUES_AT_ONCE // (is_present.shape[1] * scores.shape[1]) + 1
            for start in range(0, rows.size, step):
                own = slice(start, stop := min(start + step, rows.size))
                values = self._values(rows.slice(start, stop), np.tile(under, 2).repeat(width), is_present)
                values = values[np.arange(len(values)), :, classes[own]].reshape(-1, len(both), width)
                ends = np.broadcast_to(logits[own, None, None], (len(values), len(both), 1))
                parts[own] += np.take_along_axis(np.diff(values, append=ends), both[None], 2).sum(1)
                base[own] += values[:, :, 0].sum(1)
        centres = np.array(self.centres)[classes] if self.centres else np.zeros_like(parts)
        parts, base = parts / (2 * size) - centres, base / (2 * size) + centres.sum(1)
        by_column = dict(zip(self.columns, parts.T, strict=True))
        return Explanation(scores.max(1), base, by_column, self._named(classes))

    def pairs(self, rows: Block, columns: list[str]) -> dict[tuple[str, str], float]:
        """Returns the mean size of each pair's joint effect beyond their own, the largest first."""
        pairs, size = list(itertools.combinations(columns, 2)), self.background.size
        absent = [(), *((name,) for name in columns), *pairs]
        is_present = np.array([[name not in each for each in absent] for name in self.columns])
        values = self._values(rows, np.tile(np.arange(size), len(absent)), is_present.repeat(size, 1))
        means = dict(
            zip(absent, values.reshape(rows.size, len(absent), size, -1).mean(2).swapaxes(0, 1), strict=True)
        )
        sizes = {
            (a, b): float(np.abs(means[()] - means[a,] - means[b,] + means[a, b]).mean()) for a, b in pairs
        }
        return dict(sorted(sizes.items(), key=lambda item: -item[1]))
