"""Holds a model's scorer, ranker and retriever together, so that an update replaces all three at once."""

from functools import cached_property

from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.serving.ranking import Ranker
from slotgraph.executor.serving.retrieval import Retriever
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.executor.serving.sizes import Compiling


class Version:
    """One version of a model. It compiles what the `earlier` one had, so that no request waits."""

    def __init__(self, artifact: Artifact, compiling: Compiling, earlier: "Version | None" = None) -> None:
        self.model: Scorer = Scorer(artifact, compiling, earlier.model if earlier else None)
        self.ranker = Ranker(self.model)
        if earlier and "retriever" in vars(earlier) and self.retrieves:
            self.retriever = Retriever(self.model, earlier.retriever)

    @property
    def retrieves(self) -> bool:
        return "item" in self.model.artifact.data.get("towers", ())

    @cached_property
    def retriever(self) -> Retriever:
        return Retriever(self.model)

    def warm(self) -> None:
        """Does the work that first requests would wait for."""
        if self.retrieves:
            self.retriever.read([])
