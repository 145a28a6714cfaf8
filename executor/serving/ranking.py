"""Scores many candidates for one context. The native scorer does the context's share of the work once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.serving.candidates import Candidates, RequestNames
from slotgraph.executor.serving.limits import check_items, raw_items
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.graph.errors import DataError, check_count, suggestion


class Ranker:
    """Ranks with one version of a model."""

    def __init__(self, model: Scorer) -> None:
        self.model, self._names = model, RequestNames(model)

    def _joined_outputs(self, context: Mapping[str, Any], candidates: Any) -> dict[str, Any] | None:
        """Scores the rows that the request stands for, or returns None if there are none."""
        request, model = Candidates(self._names, context, candidates), self.model
        if not request.size:
            return None
        advice = "the context counts for each candidate, so send fewer candidates, or shorter lists"
        items = request.size * sum(map(raw_items, request.context.values()))
        check_items(items, model.compiling.most_items, advice)
        try:
            return model.predict(request.joined(model.columns), ranks=True)
        except DataError as error:
            problem = str(error).removeprefix("the table, row 0: ")
            if any(problem.startswith(f"column {name!r}") for name in request.only_in_context):
                raise type(error)(f"the context: {problem}") from None
            raise

    def scores(self, context: Mapping[str, Any], candidates: Any, output: str | None) -> np.ndarray:
        """Returns each candidate's score: the named output, or else the first."""
        names = self.model.artifact.output_names
        if output is not None and output not in names:
            raise DataError(
                f"the model has no output {output!r}, only {', '.join(names)}{suggestion(str(output), names)}"
            )
        outputs = self.model.predict_plain(candidates, context) if type(context) is dict else None
        if not (outputs := outputs or self._joined_outputs(context, candidates)):
            return np.zeros(0, np.float32)
        scores = outputs[name := output or names[0]]
        is_batched = self.model.artifact.graph.types[self.model.artifact.fetches[names.index(name)]].batched
        if isinstance(scores, Ragged) or not is_batched or scores.size != len(scores):
            raise DataError(f"{name!r} is not one score for each candidate; choose another `output`")
        return scores.ravel()


def best_first(scores: np.ndarray, k: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the `k` highest scores, and those scores. The earlier one wins a tie."""
    if k is not None:
        check_count("k", k, 1)
    best = np.argsort(-scores.astype(float), kind="stable")[:k]
    return best, scores[best]
