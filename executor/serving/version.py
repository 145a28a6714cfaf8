"""Holds a model's scorer, ranker and retriever together, so that an update replaces all three at once."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.serving.ranking import Ranker
from slotgraph.executor.serving.retrieval.retriever import Retriever
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.executor.serving.sizes import Compiling


def with_joins(artifacts: Sequence[Artifact], joins: Mapping[str, Any]) -> list[Artifact]:
    """Gives each model the side tables that it joins. One that none of them joins is an error."""
    unused = {key: joins[key] for key in joins if not any(each.joins_by(key) for each in artifacts)}
    return [
        each.with_joined({key: joins[key] for key in joins if each.joins_by(key)} | unused)
        for each in artifacts
    ]


class Version:
    """One version of a model. It compiles what the `earlier` one had, so that no request waits."""

    def __init__(
        self,
        artifacts: Sequence[Artifact],
        compiling: Compiling,
        earlier: "Version | None" = None,
        index: bool | None = None,
    ) -> None:
        """`artifacts` has the model, and then the ranker of its candidates if there is one."""
        self.model: Scorer = Scorer(artifacts[0], compiling, earlier.model if earlier else None)
        self.ranker, self._index = Ranker(self.model), index
        self.models: list[Scorer] = [self.model]
        if artifacts[1:]:
            self.models.append(Scorer(artifacts[1], compiling, earlier.models[-1] if earlier else None))
        known = vars(earlier).get("retriever") if earlier and self.retrieves else None
        if known or index or artifacts[1:]:
            self.retriever = self._retriever(known)

    @property
    def retrieves(self) -> bool:
        return "item" in self.model.artifact.data.get("towers", ())

    def _retriever(self, earlier: Retriever | None) -> Retriever:
        return Retriever(
            self.model, earlier, Ranker(self.models[1]) if self.models[1:] else None, self._index
        )

    @cached_property
    def retriever(self) -> Retriever:
        return self._retriever(None)

    @property
    def event_takers(self) -> list[Scorer]:
        """The models that events go to, the ranker first. If neither takes any, the model says why."""
        takers = [
            each
            for each in self.models[::-1]
            if each.features and each.features.spec.time and each.features.spec.reads_events
        ]
        return takers or [self.model]

    def warm(self) -> None:
        """Does the work that first requests would wait for."""
        if self.retrieves:
            self.retriever.read([])
