"""What a pass over a dataset reports, as it goes and at its end. Scoring uses these without JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


class PassResult(dict[str, float]):
    """A pass's metrics by name, with `loss` among them if it trained.

    `steps`, `examples` and `seconds` say how much it did; `timing` divides the seconds by activity;
    `outputs` holds the fetched values if they were collected.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0
        self.examples = 0
        self.seconds = 0.0
        self.timing: dict[str, float] = {}
        self.outputs: list[Any] = []
        self._earlier_examples = 0  # trained before a restart

    @classmethod
    def from_totals(cls, totals: Mapping[str, Any]) -> "PassResult":
        """Rebuilds a result from the totals that a checkpoint recorded."""
        result = cls()
        result.update(totals.get("metrics", {}))
        result.steps = totals.get("steps", 0)
        result.examples = result._earlier_examples = totals.get("examples", 0)
        return result

    @property
    def examples_per_second(self) -> float:
        """The throughput in this process, not counting compilation."""
        examples = self.examples - self._earlier_examples
        return examples / (self.seconds - self.timing.get("compiling", 0.0)) if examples else 0.0


@dataclass(frozen=True)
class Progress:
    """A callback that never looks at the state, so later steps needn't wait for it."""

    report: Callable[[Any], object]  # of a StepInfo, or of a saved model's ScoredBatch
    whole_batches: bool = True  # otherwise, of several workers, each may be shown only its own examples

    @classmethod
    def counting(cls, show: Callable[[int], object]) -> "Progress":
        """Returns a callback that calls `show` with the number of examples so far."""
        return cls(lambda step: show(step.examples), whole_batches=False)

    def __call__(self, step: Any) -> None:
        self.report(step)
