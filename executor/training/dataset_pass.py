"""One pass over a dataset: launching its steps, and reporting what they give."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, Ragged, concat_columns
from slotgraph.executor.data.sharing import SharedSource
from slotgraph.executor.inputs.stacking import can_stack
from slotgraph.executor.lowering.window import MOST_STEPS
from slotgraph.executor.runtime.results import Launched
from slotgraph.executor.runtime.runner import Runner
from slotgraph.executor.system.stopwatch import Stopwatch
from slotgraph.executor.system.timeline import Timeline
from slotgraph.executor.training.passes import PassRecord
from slotgraph.executor.training.session import Session
from slotgraph.executor.training.supply import Launches, Supply
from slotgraph.graph.errors import DataError
from slotgraph.graph.ops.state import STATE_KINDS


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
        """What a checkpoint recorded of a pass."""
        result = cls()
        result.update(totals.get("metrics", {}))
        result.steps = totals.get("steps", 0)
        result.examples = result._earlier_examples = totals.get("examples", 0)
        return result

    @property
    def examples_per_second(self) -> float:
        """In this process, with compilation left out."""
        examples = self.examples - self._earlier_examples
        return examples / (self.seconds - self.timing.get("compiling", 0.0)) if examples else 0.0


class StepInfo:
    """What a callback gets after each step: `steps` and `examples` so far in the pass, and the `batch`."""

    def __init__(self, dataset_pass: "DatasetPass", launched: Launched) -> None:
        self._pass, self._launched = dataset_pass, launched
        self.steps, self.examples = dataset_pass.result.steps, dataset_pass.result.examples
        self.batch: Batch = launched.routed.batch

    @cached_property
    def fetches(self) -> list[Any]:
        """The values of `fetch_list`."""
        return [self._pass.runner.value(self._launched, name) for name in self._pass.fetches]

    @property
    def metrics(self) -> dict[str, float]:
        """The pass's metrics so far."""
        return self._pass.metrics()

    def stop(self) -> None:
        """End the pass after this step."""
        self._pass.stopping = True


@dataclass(frozen=True)
class Progress:
    """A callback that never looks at the state, so later steps needn't wait for it."""

    report: Callable[[StepInfo], object]

    def __call__(self, step: StepInfo) -> None:
        self.report(step)


@dataclass(frozen=True)
class Reporting:
    """What a pass does with its fetched values."""

    labels: Sequence[str]
    print_period: int | None
    callback: Callable[[StepInfo], object] | None
    collect: bool
    debug: bool
    timeline: Timeline | None = None


class Checkpointing(NamedTuple):
    session: Session
    record: PassRecord


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return (
            f"{value.item():.6g}"
            if value.size == 1
            else np.array2string(value.squeeze(), threshold=8, precision=4)
        )
    return str(value.tolist() if isinstance(value, Ragged) else value)


class DatasetPass:
    def __init__(
        self, runner: Runner, fetch_count: int, reporting: Reporting, checkpointing: Checkpointing | None
    ) -> None:
        self.runner, self._reporting, self._checkpointing = runner, reporting, checkpointing
        self._totals = checkpointing.record.totals if checkpointing else {}
        self._plan = runner.step.plan
        self.fetches = self._plan.graph.results[:fetch_count]
        self.result = PassResult.from_totals(self._totals)
        self.stopping = False
        self._loss = self._plan.loss if self._plan.graph.of_kind("optimize") else None
        self._loss_sum = self._totals.get("loss_sum", 0.0)
        self._collected: list[list[Any]] = []
        # Whoever looks at the state after a step must find it as that step left it.
        fetches_state = any(self._plan.graph.producers[name].kind in STATE_KINDS for name in self.fetches)
        watched = not isinstance(reporting.callback, Progress | None)
        self._lockstep = fetches_state or watched or reporting.debug

    def metrics(self) -> dict[str, float]:
        loss = {"loss": self._loss_sum / self.result.examples} if self._loss else {}
        return loss | {op.output: self.runner.accumulators[op.output].value() for op in self._plan.metrics}

    def run(self, source: SharedSource, batches: Generator[Batch, None, None]) -> PassResult:
        started, watch = time.perf_counter(), Stopwatch()
        supply, stacks = Supply(self.runner, source, batches), can_stack(self._plan) and not self._lockstep
        with contextlib.closing(supply.stacked(watch) if stacks else supply.one_by_one()) as launches:
            self._take_steps(launches, watch)
        result = self.result
        if not result.steps:
            raise DataError("the dataset has no examples")
        result.update(self.metrics())
        self._totals["metrics"] = dict(result)
        result.outputs = [
            self._joined(*each)
            for each in zip(self.fetches, zip(*self._collected, strict=True), strict=False)
        ]
        watch.lap("metrics and callbacks")
        result.seconds = time.perf_counter() - started
        result.timing = watch.seconds | supply.watch.seconds
        if self._reporting.debug:
            print(_timing_report(result), file=sys.stderr)
        return result

    def _joined(self, name: str, values: Sequence[Any]) -> Any:
        return concat_columns(name, values) if self._plan.graph.types[name].batched else list(values)

    def _take_steps(self, launches: Launches, watch: Stopwatch) -> None:
        in_flight: deque[Launched] = deque()

        def settle() -> None:
            self.runner.dispatch()
            while in_flight and in_flight[0].call.results:
                self._finish(in_flight, watch)

        try:
            for launch in launches:
                watch.lap("waiting for input")
                if self._checkpointing:
                    self._checkpointing.session.between_batches(self._checkpointing.record, settle)
                    watch.lap("checkpoints")
                compiling = self.runner.step.seconds_compiling
                in_flight.append(launched := launch())
                watch.set_apart("compiling", self.runner.step.seconds_compiling - compiling)
                # The device always has the next call queued while the host reads the last one's results.
                while in_flight and (
                    self._lockstep
                    or len(in_flight) > 2 * MOST_STEPS
                    or (launched.call.results and in_flight[0].call is not launched.call)
                ):
                    self._finish(in_flight, watch)
                watch.lap("steps")
                if self.stopping:
                    break
        finally:
            settle()

    def _finish(self, in_flight: deque[Launched], watch: Stopwatch) -> None:
        launched, result, reporting = in_flight.popleft(), self.result, self._reporting
        try:
            self.runner.wait(launched)
        except BaseException:
            in_flight.clear()  # the steps after a failed one changed nothing
            raise
        watch.lap("steps")
        self.runner.count(launched)
        size = launched.routed.size
        result.steps, result.examples = result.steps + 1, result.examples + size
        if self._loss:
            self._loss_sum += size * launched.rows(self._loss).item()
        if self._checkpointing:
            session, record = self._checkpointing
            self._totals.update(steps=result.steps, examples=result.examples, loss_sum=self._loss_sum)
            record.handed_out = launched.routed.batch.cursor
            session.batch_done(record)
        info = StepInfo(self, launched)
        due = self.fetches and reporting.print_period and result.steps % reporting.print_period == 0
        if due and self.runner.workers.index == 0:
            values = (
                f"{label}: {_shown(value)}"
                for label, value in zip(reporting.labels, info.fetches, strict=True)
            )
            print(f"step {result.steps}", *values, sep="  ", flush=True)
        if reporting.collect:
            self._collected.append(info.fetches)
        if reporting.callback is not None:
            reporting.callback(info)
        watch.lap("metrics and callbacks")


def _timing_report(result: PassResult) -> str:
    lines = [f"{result.steps:,} steps, {result.examples:,} examples, {result.seconds:.3f} s"]
    for activity, seconds in result.timing.items():
        lines.append(f"  {activity:<26} {seconds:9.3f} s {seconds / result.seconds:7.1%}")
    return "\n".join(lines)
