"""One pass over a dataset: launching its steps, and reporting their results."""

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, Ragged, concat_columns
from slotgraph.executor.data.files.identity import JobInputChanged
from slotgraph.executor.data.workers.sharing import SharedSource
from slotgraph.executor.inputs.pipeline import InputPipeline
from slotgraph.executor.inputs.window import MOST_STEPS, HostInputs
from slotgraph.executor.runtime.results import StepResult
from slotgraph.executor.runtime.runner import Runner
from slotgraph.executor.runtime.synchronisation import PassSums
from slotgraph.executor.system.stopwatch import Stopwatch
from slotgraph.executor.system.timeline import Timeline
from slotgraph.executor.training.passes import PassRecord
from slotgraph.executor.training.reports import PassResult, Progress
from slotgraph.executor.training.session import Session
from slotgraph.graph.errors import DataError, ProgramError, check_count
from slotgraph.graph.ops.state import STATE_KINDS


class StepInfo:
    """What a callback gets after each step: `steps` and `examples` so far in the pass, and the `batch`."""

    def __init__(self, dataset_pass: "DatasetPass", result: StepResult) -> None:
        self._pass, self._result = dataset_pass, result
        self.steps, self.examples = dataset_pass.result.steps, dataset_pass.result.examples
        self.batch: Batch = result.batch

    @cached_property
    def fetches(self) -> list[Any]:
        """The values of `fetch_list`."""
        return [self._pass.runner.value(self._result, name) for name in self._pass.fetches]

    @property
    def loss(self) -> float:
        """A training batch's loss, from before its own update."""
        return self._result.rows(self._pass.runner.step.plan.loss or "").item()

    @property
    def metrics(self) -> dict[str, float]:
        """The pass's metrics so far."""
        return self._pass.metrics()

    def stop(self) -> None:
        """Ends the pass after this step."""
        self._pass.stopping = True


@dataclass(frozen=True)
class Callback:
    """Calls `function(step)` after every `every` steps of a pass, with the state as that step left it.

    The steps in between run at full speed. A function that is called after every step prevents that.
    """

    function: Callable[[StepInfo], object]
    every: int = 1

    def __post_init__(self) -> None:
        check_count("every", self.every, 1, ProgramError)
        if not callable(self.function):
            raise ProgramError(f"Callback takes a function of the step, not {self.function!r}")

    def __call__(self, step: StepInfo) -> None:
        if step.steps % self.every == 0:
            self.function(step)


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
    """The session that saves a pass, and its record of the pass."""

    session: Session
    record: PassRecord


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        shown = np.array2string(value.squeeze(), threshold=8, precision=4)
        return f"{value.item():.6g}" if value.size == 1 else shown
    return str(value.tolist() if isinstance(value, Ragged) else value)


class DatasetPass:
    """The loop over a dataset. It prepares the next window while the devices run the last."""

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
        self._sums = PassSums(self._totals.get("loss_sum", 0.0), self.result.examples, runner.accumulators)
        self._job, self._sync = runner.scope.placement.workers, runner.sync
        self._collected: list[list[Any]] = []
        self._watch = Stopwatch()
        # A callback or a fetch must see the state as its step left it, so a window ends at that step.
        callback = reporting.callback
        self._periods = {1} if reporting.debug or self._plan.id_passes else set()
        if not isinstance(callback, Progress | None):
            self._periods.add(callback.every if isinstance(callback, Callback) else 1)
        if any(self._plan.graph.producers[name].kind in STATE_KINDS for name in self.fetches):
            period = 1 if reporting.collect or isinstance(callback, Progress) else reporting.print_period
            self._periods |= {period} if period else set()

    def metrics(self) -> dict[str, float]:
        loss = {"loss": self._sums.loss / max(self._sums.examples, 1)} if self._loss else {}
        return loss | {op.output: self.runner.accumulators[op.output].value() for op in self._plan.metrics}

    def run(self, source: SharedSource, batches: Generator[Batch, None, None]) -> PassResult:
        started, watch, runner = time.perf_counter(), self._watch, self.runner
        pipeline = InputPipeline(runner.step.host_program, source, batches)
        with contextlib.closing(pipeline.pending()) as offers:
            try:
                for pending in offers:
                    watch.lap("waiting for input")
                    if not pending:
                        self._pause()
                        continue
                    # Workers agree on the shortest window that any offers, as their callbacks may differ.
                    offered = pending[: self._steps_until_due()] if self._job.count > 1 else pending
                    inputs, first = runner.prepare(offered, source.batch_size, MOST_STEPS), 0
                    del pending[: inputs.steps]
                    watch.lap("mapping ids")
                    while first < inputs.steps and not self.stopping:
                        first = self._run_window(inputs, first)
                    if self.stopping:
                        break
                    if source.exchanges and not (pending or self._sync.agrees_after_each_step):
                        self._settle()  # so that a callback's exchanges always come before the source's
            except JobInputChanged:
                # The steps so far are sound. One worker cannot save alone, and may be the only one to notice.
                if self._checkpointing and self._job.count == 1:
                    self._settle()
                    self._checkpointing.session.save_during(self._checkpointing.record)
                raise
            finally:
                self._settle()
        self._synchronise(self._sync.end_pass)
        result = self.result
        if not result.steps:
            raise DataError("the dataset has no examples")
        result.update(self.metrics())
        self._totals["metrics"] = dict(result)
        result.outputs = list(map(self._joined, self.fetches, zip(*self._collected, strict=True)))
        watch.lap("metrics and callbacks")
        result.seconds = time.perf_counter() - started
        result.timing = watch.seconds | pipeline.watch.seconds
        if self._reporting.debug:
            print(_timing_report(result), file=sys.stderr)
        return result

    def _pause(self) -> None:
        """Reports finished steps, and handles due saves and signals, while no input is arriving."""
        self._settle()
        if self._checkpointing:
            self._checkpointing.session.between_batches(self._checkpointing.record, self._settle)

    def _joined(self, name: str, values: Sequence[Any]) -> Any:
        if not self._plan.graph.types[name].batched:
            return list(values)
        return self._sync.in_job_order(name, concat_columns(name, values), list(map(len, values)))

    def _synchronise(self, exchange: Callable[[PassSums], None]) -> None:
        exchange(self._sums)
        self._totals["loss_sum"] = self._sums.loss
        if not self._sync.agrees_after_each_step:
            self._watch.lap("exchanging changes")

    def _steps_until_due(self) -> int:
        """Counts the steps until the next callback, state fetch or exchange, up to a full window."""
        launched = self.result.steps + len(self.runner.in_flight)
        return min(
            [
                MOST_STEPS,
                self._sync.steps_to_exchange or MOST_STEPS,
                *(period - launched % period for period in self._periods),
            ]
        )

    def _run_window(self, inputs: HostInputs, first: int) -> int:
        """Launches the steps from `first` up to whatever falls due next, and returns where they stop."""
        runner, launched = self.runner, self.result.steps + len(self.runner.in_flight)
        steps = min(inputs.steps - first, self._steps_until_due())
        if self._checkpointing:
            self._checkpointing.session.between_batches(self._checkpointing.record, self._settle)
            if self._sync.agrees_after_each_step:
                steps = self._checkpointing.session.steps_before_save(steps)
            self._watch.lap("checkpoints")
        if not (steps := runner.steps_that_fit(inputs, first, first + steps)):
            self._settle()  # an eviction cannot be undone, so no earlier step may still fail
        steps, compiling = max(steps, 1), runner.step.seconds_compiling
        runner.launch(inputs, first, first + steps)
        self._watch.set_apart("compiling", runner.step.seconds_compiling - compiling)
        # Unless the state is needed now, the devices run this window while the host prepares the next.
        is_due = self._sync.steps_to_exchange == 0 or any(
            (launched + steps) % each == 0 for each in self._periods
        )
        self._settle(0 if is_due else steps)
        self._watch.lap("steps")
        if is_due:
            self._synchronise(self._sync.exchange_if_due)
        return first + steps

    def _settle(self, left: int = 0) -> None:
        """Finishes all but the last `left` steps in flight."""
        while len(self.runner.in_flight) > left:
            self._sync.before_adding(self._sums)
            finished = self.runner.finish()
            self._watch.lap("steps")
            self._report(finished)
            self._watch.lap("metrics and callbacks")

    def _report(self, finished: StepResult) -> None:
        result, reporting = self.result, self._reporting
        result.steps, result.examples = result.steps + 1, result.examples + finished.job_size
        if self._loss and finished.size:
            self._sums.examples += finished.size
            self._sums.loss += finished.size * finished.rows(self._loss).item()
        if self._checkpointing:
            session, record = self._checkpointing
            self._totals.update(steps=result.steps, examples=result.examples, loss_sum=self._sums.loss)
            record.handed_out = finished.batch.cursor
            session.batch_done(record)
        info = StepInfo(self, finished)
        due = self.fetches and reporting.print_period and result.steps % reporting.print_period == 0
        if due and self._job.index == 0:
            values = map("{}: {}".format, reporting.labels, map(_shown, info.fetches))
            print(f"step {result.steps}", *values, sep="  ", flush=True)
        if reporting.collect:
            self._collected.append(info.fetches)
        if reporting.callback is not None:
            reporting.callback(info)


def _timing_report(result: PassResult) -> str:
    lines = [f"{result.steps:,} steps, {result.examples:,} examples, {result.seconds:.3f} s"]
    for activity, seconds in result.timing.items():
        lines.append(f"  {activity:<26} {seconds:9.3f} s {seconds / result.seconds:7.1%}")
    return "\n".join(lines)
