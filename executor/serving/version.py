"""Holds a model's scorer, ranker and retriever together, so that an update replaces all three at once."""

from collections.abc import Iterable
from functools import cached_property

from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.serving.dense import Compiling
from slotgraph.executor.serving.ranking import Ranker
from slotgraph.executor.serving.retrieval import Retriever
from slotgraph.executor.serving.scorer import Scorer


class Version:
    """One version of a model. It compiles what the `earlier` one had, so that no request waits."""

    def __init__(self, artifact: Artifact, compiling: Compiling, earlier: "Version | None" = None) -> None:
        self.model: Scorer = Scorer(artifact, compiling, earlier.model if earlier else None)
        if earlier and "ranker" in vars(earlier):
            self.ranker = Ranker(self.model, earlier.ranker)
        if earlier and "retriever" in vars(earlier) and self.retrieves:
            self.retriever = Retriever(self.model, earlier.retriever)

    @property
    def retrieves(self) -> bool:
        return "item" in self.model.artifact.data.get("towers", ())

    @cached_property
    def retriever(self) -> Retriever:
        return Retriever(self.model)

    @cached_property
    def ranker(self) -> Ranker:
        return Ranker(self.model)

    def warm(self, contexts: Iterable[Iterable[str]]) -> None:
        """Does the work that first requests would wait for, and compiles ranking for these contexts."""
        if self.retrieves:
            self.retriever.read([])
        ranker = self.ranker
        for context in contexts:
            ranker.prepare(context)
