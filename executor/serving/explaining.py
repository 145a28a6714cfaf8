"""Splits scores among raw columns by sampled Shapley values (Štrumbelj and Kononenko, 2010).

From each background row, the columns take the explained row's values one at a time, in a random order and
then in the reverse one. A column's part is the mean change in the logit at its turn. So the parts add up,
and they are exact wherever no more than two columns interact.
"""

import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.data.columns import Block, Column, concat_columns, take_column, values_of
from slotgraph.executor.data.features.background import ROWS, Unit, draw_background, units_of
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.executor.system.limits import usable_cores
from slotgraph.graph.errors import DataError, suggestion
from slotgraph.graph.types import Declared

_VALUES_AT_ONCE = 1 << 18
_LEAST_CHANCE = 1e-30, 2.0**-25  # and its complement, in float32


class Explanation(NamedTuple):
    """Each row's score, whose logit is `base` plus its `parts`. A number or a rank is its own logit."""

    scores: np.ndarray
    base: np.ndarray
    parts: dict[str, np.ndarray]  # by raw column

    def columns(self) -> list[tuple[str, np.ndarray]]:
        return [("score", self.scores), ("base", self.base), *self.parts.items()]


def importance(parts: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Returns the mean size of each column's part, the largest first."""
    sizes = {name: float(np.abs(each).mean()) for name, each in parts.items()}
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


class Explainer:
    """Explains one output of one version of a model."""

    def __init__(self, model: Scorer, output: str | None = None, background: Block | None = None) -> None:
        """`background` has encoded rows to draw one from, in place of that which the model stores."""
        artifact, names = model.artifact, model.artifact.output_names
        self._model, self._output = model, output or names[0]
        if self._output not in names:
            hint = suggestion(str(output), names)
            raise DataError(f"the model has no output {output!r}, only {', '.join(names)}{hint}")
        type = artifact.graph.types[artifact.fetches[at := names.index(self._output)]]
        is_sigmoid = artifact.graph.producers[artifact.fetches[at]].kind == "sigmoid"
        described = artifact.data.get("outputs") or [
            {"kind": "probability" if is_sigmoid else "number"}
        ] * len(names)
        self._kind = described[at]["kind"]
        if "item" in artifact.data.get("towers", ()):
            raise DataError("a retrieval model has no score of a row to explain; explain its ranker")
        if model.mixes_examples or type.sequence or not (type.item_size == 1 or self._kind == "classes"):
            raise DataError(f"{self._output!r} is not one score for each row, so it cannot be explained")
        units = (
            units_of(model.features) if model.features else [Unit(name, (name,)) for name in artifact.feeds]
        )
        self._units = [each for each in units if each.feed in artifact.feeds]
        self.columns = list(dict.fromkeys(name for each in units for name in each.sources))
        self._places = {name: at for at, name in enumerate(self.columns)}
        if background is not None and not background.size:
            raise DataError("the background has no rows")
        stored = Extras(artifact.data, artifact.arrays).background()
        if not (found := draw_background(units, background) if background else stored):
            raise DataError(
                "the model stores no background to explain against; give some rows like those of training "
                "as `background` (--background)"
            )
        self._background = found

    @staticmethod
    def encoded(model: Scorer, rows: Any) -> Block:
        feeds = [Declared(name, model.artifact.graph.types[name]) for name in model.artifact.feeds]
        return model.encode(rows) if model.features else block_from_feed(model.encode(rows), feeds)

    def cost(self, rows: Block) -> int:
        """Returns about how many values are scored to explain these rows."""
        values = sum(values_of(rows.columns[name]).size for name in self._model.artifact.feeds)
        return 2 * ROWS * len(self.columns) * values

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        scores = scores.astype(float).reshape(len(scores), -1)
        if self._kind not in ("probability", "classes"):
            return scores
        return np.log(np.maximum(scores, _LEAST_CHANCE[0]) / np.maximum(1 - scores, _LEAST_CHANCE[1]))

    def _mixed(self, rows: Block, own: np.ndarray, under: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        """Scores mixtures, each of which is a background row with the present columns of one of the rows."""
        feed: dict[str, Column] = {}
        for name, sources, place in self._units:
            # A feed that is made from several columns is the row's own only once they all are.
            is_own = is_present[[self._places[each] for each in sources]].all(0)
            column, index = rows.columns[name], np.where(is_own, ROWS + own, under)
            if place == slice(None):
                feed[name] = take_column(concat_columns(name, [self._background[name], column]), index)
            else:
                both = np.concatenate(
                    [values_of(each)[:, place] for each in (self._background[name], column)]
                )
                mixed = feed.setdefault(name, np.empty((len(own), *values_of(column).shape[1:]), both.dtype))
                values_of(mixed)[:, place] = both.take(index, 0)
        feed |= {
            name: take_column(rows.columns[name], own)
            for name in self._model.artifact.feeds
            if name not in feed
        }
        return self._logits(self._model.run(Block(feed, len(own)))[self._output])

    def _values(
        self, rows: Block, under: np.ndarray, is_present: np.ndarray, classes: np.ndarray
    ) -> np.ndarray:
        """Returns `[rows, mixtures]`. `is_present` is `[columns, mixtures]`."""
        columns = [rows.columns[name] for name in self._model.artifact.feeds]
        items = sum(values_of(each).size for each in (*columns, *self._background.values()))
        step, total = max(_VALUES_AT_ONCE * (rows.size + ROWS) // items, 1), rows.size * len(under)

        def score(start: int) -> np.ndarray:
            own, mixtures = np.divmod(np.arange(start, min(start + step, total)), len(under))
            some = rows.slice(first := int(own[0]), int(own[-1]) + 1)
            logits = self._mixed(some, own - first, under[mixtures], is_present.take(mixtures, 1))
            return logits[np.arange(len(own)), classes[own]]

        with ThreadPoolExecutor(usable_cores()) as pool:
            return np.concatenate(list(pool.map(score, range(0, total, step)))).reshape(rows.size, -1)

    def _scores(self, rows: Block) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows' scores, and which of several classes each is for: the likeliest."""
        scores = self._model.run(rows)[self._output].reshape(rows.size, -1)
        return scores.max(1), scores.argmax(1)

    def explain(self, rows: Block) -> Explanation:
        """A row's parts depend on nothing but that row."""
        width = len(self.columns)
        if not rows.size:
            return Explanation(np.empty(0), np.empty(0), {name: np.empty(0) for name in self.columns})
        scores, classes = self._scores(rows)
        base, parts = np.zeros(rows.size), np.zeros((rows.size, width))
        turns = np.random.default_rng(0).permuted(np.tile(np.arange(width), (ROWS, 1)), axis=1)
        logits = self._logits(scores)[:, 0]
        # Few background rows at once where there are many columns, so that the mixtures' masks stay small.
        for under in np.array_split(np.arange(ROWS), min(width * width // 20_000 + 1, ROWS)):
            both = np.concatenate([turns[under], width - 1 - turns[under]])
            is_present = (both.T[:, :, None] < np.arange(width)).reshape(width, -1)
            step = max(16 * _VALUES_AT_ONCE // is_present.shape[1], 1)
            for start in range(0, rows.size, step):
                own = slice(start, stop := min(start + step, rows.size))
                values = self._values(
                    rows.slice(start, stop), np.tile(under, 2).repeat(width), is_present, classes[own]
                )
                values = values.reshape(-1, len(both), width)
                ends = np.broadcast_to(logits[own, None, None], (len(values), len(both), 1))
                parts[own] += np.take_along_axis(np.diff(values, append=ends), both[None], 2).sum(1)
                base[own] += values[:, :, 0].sum(1)
        return Explanation(
            scores, base / (2 * ROWS), dict(zip(self.columns, parts.T / (2 * ROWS), strict=True))
        )

    def pairs(self, rows: Block, columns: list[str]) -> dict[tuple[str, str], float]:
        """Returns the mean size of each pair's joint effect beyond their own, the largest first."""
        pairs = list(itertools.combinations(columns, 2))
        absent = [(), *((name,) for name in columns), *pairs]
        is_present = np.array([[name not in each for each in absent] for name in self.columns])
        under, classes = np.tile(np.arange(ROWS), len(absent)), self._scores(rows)[1]
        values = self._values(rows, under, is_present.repeat(ROWS, 1), classes).reshape(rows.size, -1, ROWS)
        means = dict(zip(absent, values.mean(2).T, strict=True))
        sizes = {
            (a, b): float(np.abs(means[()] - means[a,] - means[b,] + means[a, b]).mean()) for a, b in pairs
        }
        return dict(sorted(sizes.items(), key=lambda item: -item[1]))
