"""A job's model: an inference artifact that also holds the fitted features, so it reads raw rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.settling import settled
from slotgraph.executor.checkpoint.state import state_of, unplaced
from slotgraph.executor.data.columns import Batch, check_scores
from slotgraph.executor.data.dataset import Dataset, QueueDataset
from slotgraph.executor.data.features.event_log import EventDataset, EventLog
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.in_memory import InMemoryDataset
from slotgraph.executor.data.reading import Summary
from slotgraph.executor.data.rows import is_table
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup, notice
from slotgraph.executor.export.artifact import Artifact, Chain
from slotgraph.executor.export.saving import save_program
from slotgraph.executor.metrics.base import Accumulator, Columns
from slotgraph.executor.metrics.registry import ACCUMULATORS
from slotgraph.executor.scope import Scope
from slotgraph.executor.training.dataset_pass import PassResult, Progress, StepInfo
from slotgraph.executor.training.executor import Executor
from slotgraph.graph.errors import StorageError
from slotgraph.graph.ir import Graph
from slotgraph.graph.program import Program
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.run.programs import evaluation_program
from slotgraph.jobs.scoring import measures

SCORING_BATCH = 2048


class Prediction(NamedTuple):
    """One of a model's outputs."""

    name: str
    kind: measures.Kind
    variable: str
    label: str | None = None  # that it predicts, if it isn't named after it

    @property
    def of(self) -> str:
        return self.label or self.name


class Itemised(NamedTuple):
    """A metric's operands for some examples, with the kind of accumulator that adds them up."""

    accumulator: type[Accumulator]
    operands: Columns

    @classmethod
    def joined(cls, parts: Sequence["Itemised"]) -> "Itemised":
        roles = parts[0].operands
        return cls(
            parts[0].accumulator,
            {role: np.concatenate([part.operands[role] for part in parts]) for role in roles},
        )

    def take(self, rows: np.ndarray | slice) -> Columns:
        return {role: values[rows] for role, values in self.operands.items()}

    def value(self, rows: np.ndarray | slice = slice(None)) -> float:
        total = self.accumulator()
        total.add(self.take(rows))
        return total.value()


@dataclass(frozen=True)
class Notes:
    """What an artifact says of the job that made it."""

    model: str | None = None
    metrics: list[str] | None = None
    pipe_command: str | None = None  # that the training files went through. A stored one is never run
    towers: dict[str, str] = field(default_factory=dict)  # the variable of each
    epochs: list[dict[str, Any]] = field(default_factory=list)
    kept_epoch: int | None = None
    stop_on: str | None = None
    chosen: dict[str, Any] = field(default_factory=dict)  # the defaults that came from the data
    exclude_seen: bool = True  # in a retrieval model's metrics
    counted: list[list[Any]] = field(default_factory=list)  # the files in its target means, without paths


@dataclass
class Model:
    """A trained model with its fitted features, which evaluates and scores raw rows."""

    program: Program
    outputs: Sequence[Prediction]
    features: FittedFeatures
    executor: Executor
    notes: Notes
    batch_size: int = SCORING_BATCH

    def __post_init__(self) -> None:
        self._evaluations: dict[Any, tuple[Program, dict[str, str]]] = {}

    @classmethod
    def load(
        cls, folder: Chain, joins: Mapping[str, Any] | None = None, workers: ProcessGroup = ALONE
    ) -> "Model":
        """Several `workers` each have all of it, and share the rows to score."""
        artifact = Artifact.open(folder).with_joined(joins or {})
        data, features = artifact.data, Extras(artifact.data, artifact.arrays).features()
        if features is None:
            raise StorageError(
                f"{folder} was saved from Python without features, so it cannot read raw files; "
                "save it with `features`, or run it with Predictor or load_inference_model"
            )
        outputs = [
            Prediction(each["name"], each["kind"], fetch, each.get("label"))
            for each, fetch in zip(data["outputs"], artifact.fetches, strict=True)
        ]
        notes = Notes(**{each.name: data[each.name] for each in fields(Notes) if each.name in data})
        program = artifact.program()
        if program.scope and workers.count > 1:  # each scores with a whole copy, as a geo worker trains
            program.scope.placement = replace(program.scope.placement, sync_every=1, workers=workers)
        return cls(program, outputs, features, Executor(), notes)

    def take_weights(self, trained: Scope) -> None:
        """Score with this state of the training program from now on: with its averages, if it keeps any."""
        graph, scope = self.program.graph, self.executor.scope_for(self.program)
        state = settled(graph, state_of(graph, trained))
        scope.adopt(unplaced(self._test_graph, state, trained.placement))

    @cached_property
    def _test_graph(self) -> Graph:
        return self.program.clone(for_test=True).graph

    def _feeds(self, fetches: Sequence[str]) -> list[str]:
        needed = self._test_graph.ancestors(fetches)
        return [op.output for op in self.program.graph.of_kind("feed") if op.output in needed]

    def save(self, folder: Path) -> None:
        fetches = [output.variable for output in self.outputs]
        outputs = [{"name": output.name, "kind": output.kind} for output in self.outputs]
        extras = Extras({"outputs": outputs, **asdict(self.notes)})
        extras.add_features(self.features)
        scope = self.executor.scope_for(self.program)
        save_program(folder, self.program, self._feeds(fetches), fetches, scope, extras)

    def tower(self, side: str) -> "Model":
        """The half of a matching model that makes vectors of queries, or of titles."""
        if side not in self.notes.towers:
            raise JobError(
                f"the model has no {side} tower; a matching model has one for queries and one for titles"
            )
        vector = self.notes.towers[side]
        features = self.features.only(self._feeds([vector]))
        notes = Notes(self.notes.model, pipe_command=self.notes.pipe_command)
        return replace(self, outputs=[Prediction(side, "vector", vector)], features=features, notes=notes)

    @property
    def targets(self) -> list[measures.Target]:
        labels = {output.name: output for output in self.features.outputs if output.role == "label"}
        if not (scores := [output for output in self.outputs if output.of in labels]):
            raise JobError("this model makes vectors, so it has no labels to be evaluated on")
        return [
            measures.Target(each.of, each.kind, moments[1] if (moments := labels[each.of].moments) else None)
            for each in scores
        ]

    def columns(self, metrics: Sequence[str] | None = None) -> dict[str, measures.Column]:
        return measures.columns(metrics or self.notes.metrics, self.targets, bool(self.features.spec.group))

    @property
    def validation_metrics(self) -> list[str]:
        """The job's, and the one that it stops on."""
        every = (*self.columns().values(), *self._stopping_columns.values())
        return list(dict.fromkeys(column.metric for column in every))

    def merit(self, values: Mapping[str, float]) -> float:
        """Of the validation metrics. Larger is better."""
        return measures.merit(self._stopping_columns, values)

    @property
    def _stopping_columns(self) -> dict[str, measures.Column]:
        return self.columns([self.notes.stop_on] if self.notes.stop_on else None)

    def _evaluation(
        self, metrics: Sequence[str] | None, negatives_kept: float
    ) -> tuple[Program, dict[str, str]]:
        columns = self.columns(metrics)
        key = (tuple(columns), negatives_kept)
        if key not in self._evaluations:
            scores = {output.of: output.variable for output in self.outputs}
            self._evaluations[key] = evaluation_program(
                self.program, scores, self.features, columns, negatives_kept
            )
        return self._evaluations[key]

    def evaluate(
        self,
        dataset: Dataset,
        callback: Progress | None = None,
        *,
        metrics: Sequence[str] | None = None,
        negatives_kept: float = 1.0,
    ) -> PassResult:
        """The metrics on labelled rows, among which this share of the negatives was kept."""
        program, variables = self._evaluation(metrics, negatives_kept)
        result = self.executor.infer_from_dataset(program, dataset, callback=callback)
        values = {name: result[variable] for name, variable in variables.items()}
        result.clear()
        result.update(values)
        return result

    def itemise(
        self,
        dataset: Dataset,
        receive: Callable[[Batch, dict[str, Itemised]], object],
        *,
        metrics: Sequence[str] | None = None,
        negatives_kept: float = 1.0,
    ) -> None:
        """Hands over each batch with what each metric makes of its examples, to be added up in any parts."""
        program, variables = self._evaluation(metrics, negatives_kept)
        ops = {name: program.var(variable).op for name, variable in variables.items()}
        fetches = list(dict.fromkeys(operand for op in ops.values() for operand in op.inputs))

        def hand_over(step: StepInfo) -> None:
            values = dict(zip(fetches, step.fetches, strict=True))
            receive(
                step.batch,
                {
                    name: Itemised(
                        ACCUMULATORS[op.attrs["metric"]],
                        {
                            role: values[own].ravel()
                            for role, own in zip(op.attrs["operands_are"], op.inputs, strict=True)
                        },
                    )
                    for name, op in ops.items()
                },
            )

        self.executor.infer_from_dataset(program, dataset, fetches, callback=Progress(hand_over))

    def predict(
        self,
        data: Any,
        receive: Callable[[Batch, Mapping[str, np.ndarray]], object],
        *,
        whole_batches: bool = True,
        **reading: Any,
    ) -> Summary:
        """Hands over each batch, or this worker's share of it, with its outputs by name, in order."""
        dataset, names = self.dataset(data, labels=False, **reading), [output.name for output in self.outputs]

        def hand_over(step: StepInfo) -> None:
            batch, outputs = step.batch, dict(zip(names, step.fetches, strict=True))
            check_scores(outputs, lambda row: batch.block.where(batch.start + row))
            receive(batch, outputs)

        fetches = [output.variable for output in self.outputs]
        self.executor.infer_from_dataset(
            self.program, dataset, fetches, callback=Progress(hand_over, whole_batches)
        )
        return dataset.summary

    def dataset(
        self, data: Any, *, labels: bool = True, period: tuple[float, float] | None = None, **reading: Any
    ) -> Dataset:
        """For files or a table. `reading` goes to the dataset's `init`."""
        if is_table(data):
            return self.in_memory(data, labels=labels, **reading)
        if self.notes.pipe_command and not reading.get("pipe_command"):
            notice(
                f"warning: the training files went through {self.notes.pipe_command!r}; "
                "if these need it, give --pipe-command"
            )
        if self.features.spec.histories:
            return self._with_histories(data, labels, period, **reading)
        dataset = QueueDataset()
        dataset.init(
            self.batch_size, features=self.features.for_prediction(labels=labels).within(period), **reading
        )
        dataset.set_filelist(data)
        return dataset

    def in_memory(self, data: Any, *, labels: bool = True, **reading: Any) -> InMemoryDataset:
        if self.features.spec.histories:
            return self._with_histories(data, labels, **reading)
        dataset = InMemoryDataset()
        dataset.init(self.batch_size, features=self.features.for_prediction(labels=labels), **reading)
        if not is_table(data):
            dataset.set_filelist(data)
        dataset.load_into_memory(data if is_table(data) else None)
        return dataset

    def _with_histories(
        self,
        data: Any,
        labels: bool,
        period: tuple[float, float] | None = None,
        *,
        last: bool = False,
        rows: tuple[int, int | None] = (0, None),
        **reading: Any,
    ) -> EventDataset:
        """Of a log's rows in a period, or each user's `last`. Without labels, none counts as an event."""
        log = EventLog.read(self.features.for_prediction(labels=labels), data, are_events=labels, **reading)
        start, stop = period or (-np.inf, np.inf)
        is_wanted = log.is_last() if last else (log.times >= start) & (log.times < stop)
        if not is_wanted.any():
            raise JobError("no user has an event before their last, here or in the model")
        return EventDataset(log.examples(np.flatnonzero(is_wanted)[slice(*rows)]), self.batch_size)
