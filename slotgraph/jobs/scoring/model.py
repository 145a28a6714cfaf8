"""A job's model: an inference artifact that also holds the fitted features, so it reads raw rows."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.settling import settled
from slotgraph.executor.data.columns import Batch, Block, check_scores, values_of
from slotgraph.executor.data.datasets.computed import ComputedDataset
from slotgraph.executor.data.datasets.dataset import Dataset, QueueDataset
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.data.datasets.reading import Summary
from slotgraph.executor.data.events.replay import STARTING, Log, Selection, blocks_of, without_states
from slotgraph.executor.data.features.background import Background
from slotgraph.executor.data.features.fit.fitting import Period
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.rows import is_table
from slotgraph.executor.distributed.process_group import ProcessGroup
from slotgraph.executor.export.artifact import Artifact, Chain
from slotgraph.executor.metrics.base import Accumulator, Columns
from slotgraph.executor.metrics.registry import ACCUMULATORS
from slotgraph.executor.training.reports import PassResult, Progress
from slotgraph.executor.training.saved_executor import SavedExecutor
from slotgraph.graph import builder as sg
from slotgraph.graph.errors import StorageError
from slotgraph.graph.ir import Graph
from slotgraph.graph.program import Program, program_guard
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features.inputs import feeds, only_feed
from slotgraph.jobs.progress import log_problems, progress_bar
from slotgraph.jobs.scoring import measures

if TYPE_CHECKING:  # these import JAX, which scoring does without
    from slotgraph.executor.scope import Scope
    from slotgraph.executor.training.dataset_pass import StepInfo
    from slotgraph.executor.training.executor import Executor
SCORING_BATCH = 2048
NO_LAST_EVENTS = "no user has an event before their last, here or in the model"


class Prediction(NamedTuple):
    """One of a model's outputs."""

    name: str
    kind: measures.Kind
    variable: str
    label: str | None = None  # that it predicts, if it isn't named after it

    @property
    def of(self) -> str:
        return self.label or self.name


class Signature(NamedTuple):
    """Which variables of a program are its scores, its towers' vectors, and the feeds of its negatives."""

    scores: list[Prediction]
    towers: dict[str, str]
    negatives: dict[str, str]
    sees_means: bool = False  # whether training feeds it each example's target means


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
    """What a model says of the job that made it."""

    model: str | None = None
    metrics: list[str] | None = None
    stop_on: str | None = None
    exclude_seen: bool = True  # in a retrieval model's metrics
    pipe_command: bool = False  # whether the training files went through one, which may hold secrets
    towers: dict[str, str] = field(default_factory=dict)  # the variable of each
    epochs: list[dict[str, Any]] = field(default_factory=list)
    kept_epoch: float | None = None
    plan: dict[str, list[Any]] = field(default_factory=dict)  # each setting's value and reason
    chosen: dict[str, Any] = field(default_factory=dict)  # the settings that a later run may inherit
    class_shares: dict[str, list[float]] = field(default_factory=dict)  # that the heads started from
    counted: Sequence[Sequence[Any]] = ()  # the files in its target means. A saved model has no paths
    probes: Sequence[int] = ()  # hashes of some of the rows in its target means
    offsets: dict[str, Any] = field(default_factory=dict)  # how far it has read a topic, by the topic's name

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "Notes":
        known = {each.name: data[each.name] for each in fields(cls) if each.name in data}
        return replace(cls(**known), pipe_command=bool(data.get("pipe_command")))


@dataclass
class Model:
    """A trained model with its fitted features, which evaluates and scores raw rows."""

    program: Program
    outputs: Sequence[Prediction]
    features: FittedFeatures
    executor: "Executor | SavedExecutor"
    notes: Notes
    batch_size: int = SCORING_BATCH
    baseline_name: ClassVar[str] = "predicting the mean"

    @staticmethod
    def of(artifact: Artifact, folder: Chain, workers: ProcessGroup) -> "Model":
        """Opens the model saved in a folder. Several `workers` each have it all, and share the rows."""
        data, features = artifact.data, artifact.features
        if features is None:
            raise StorageError(
                f"{folder} was saved from Python without features, so it cannot read raw files; "
                "save it with `features`, or run it with Predictor or load_inference_model"
            )
        outputs = [
            Prediction(each["name"], each["kind"], fetch, each.get("label"))
            for each, fetch in zip(data["outputs"], artifact.fetches, strict=True)
        ]
        program = Program.from_graph(artifact.graph)
        return Model(program, outputs, features, SavedExecutor(artifact, workers), Notes.of(data))

    @property
    def scope(self) -> "Scope":
        return self.executor.scope_for(self.program)

    def take_weights(self, trained: "Scope") -> None:
        """Makes it score with this state of the training program: with its averages, if it keeps any."""
        from slotgraph.executor.checkpoint.state import state_of, unplaced

        graph, scope = self.program.graph, self.scope
        state = settled(graph, state_of(graph, trained))
        scope.adopt(unplaced(self._test_graph, state, trained.placement))

    @cached_property
    def _test_graph(self) -> Graph:
        return self.program.clone(for_test=True).graph

    def feeds_of(self, fetches: Sequence[str]) -> list[str]:
        needed = self._test_graph.ancestors(fetches)
        return [op.output for op in self.program.graph.of_kind("feed") if op.output in needed]

    def save(self, folder: Path, base: Path | None = None, background: Background | None = None) -> None:
        from slotgraph.executor.export.saving import save_program

        fetches = [output.variable for output in self.outputs]
        outputs = [{"name": output.name, "kind": output.kind} for output in self.outputs]
        counted = [[None, *each[1:]] for each in self.notes.counted]
        extras = Extras({"outputs": outputs, **asdict(replace(self.notes, counted=counted))})
        extras.add_features(without_states(self.features, STARTING))
        extras.add_background(background)
        save_program(folder, self.program, self.feeds_of(fetches), fetches, self.scope, extras, base)

    def tower(self, side: str) -> "Model":
        """Returns the half of a matching model that makes vectors of queries, or of titles."""
        if side not in self.notes.towers:
            raise JobError(
                f"the model has no {side} tower; a matching model has one for queries and one for titles"
            )
        vector = self.notes.towers[side]
        features = self.features.only(self.feeds_of([vector]))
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
    def needed_columns(self) -> list[str]:
        """The raw columns that a row to score should have."""
        features = self.features.for_prediction()
        optional = features.spec.id, features.history_name
        return [name for name in features.extractor.request().columns if name not in optional]

    def labels_in(self, batch: Batch, label: str) -> np.ndarray:
        return values_of(batch[label]).ravel()

    def groups_in(self, batch: Batch) -> np.ndarray | None:
        """Returns keys that are equal for examples which are not independent."""
        return values_of(batch[name]).ravel() if (name := self.features.spec.group_name) else None

    def baseline_metric(self, target: measures.Target) -> str:
        """Returns the metric by which the model is compared with knowing nothing."""
        ranking = "ndcg" if self.features.spec.group_name else "auc"
        return {"number": "rmse", "rank": ranking}.get(target.kind, "log_loss")

    def baseline(self, target: measures.Target, own: Itemised, labels: np.ndarray) -> Itemised:
        """Returns that metric, example by example, for predicting the mean of these labels."""
        weights = own.operands.get("weight", np.ones(len(labels)))
        if target.kind == "rank":
            changes = {"score": np.zeros(len(labels), np.float32)}
        elif target.kind == "number":
            changes = {"value": np.square(labels - np.average(labels, weights=weights))}
        else:
            classes = np.unique(labels, return_inverse=True)[1]
            changes = {"value": -np.log(np.bincount(classes, weights)[classes] / weights.sum())}
        return own._replace(operands=own.operands | changes)

    def shown(self, metrics: Sequence[str]) -> list[str]:
        """Returns the names under which these metrics are reported."""
        return list(self.columns(metrics))

    @property
    def validation_metrics(self) -> list[str]:
        """The job's metrics, and the one that it stops on."""
        every = (*self.columns().values(), *self._stopping_columns.values())
        return list(dict.fromkeys(column.metric for column in every))

    @property
    def calibration_metrics(self) -> list[str]:
        """The metrics that compare the model with predicting the mean."""
        by_kind = {"probability": ["normalized_entropy", "copc", "log_loss", "count"], "number": ["rmse"]}
        return list(dict.fromkeys(name for each in self.targets for name in by_kind.get(each.kind, ())))

    @property
    def segment_metrics(self) -> list[str]:
        """The metrics that show a segment's calibration."""
        names = ("mean_label", "mean_prediction", "copc")
        return [name for name in names if any(measures.suits(name, each, True) for each in self.targets)]

    def merit(self, values: Mapping[str, float]) -> float:
        """Reduces validation metrics to the one number that chooses an epoch. Larger is better."""
        return measures.merit(self._stopping_columns, values)

    @property
    def _stopping_columns(self) -> dict[str, measures.Column]:
        return self.columns([self.notes.stop_on] if self.notes.stop_on else None)

    @cached_property
    def _evaluations(self) -> dict[Any, tuple[Program, dict[str, str]]]:
        return {}

    def _evaluation(self, metrics: Sequence[str] | None, kept: float) -> tuple[Program, dict[str, str]]:
        """Returns a test clone with these metrics, and the names of their variables."""
        columns, scores = self.columns(metrics), {output.of: output.variable for output in self.outputs}
        if (key := (tuple(columns), kept)) in self._evaluations:
            return self._evaluations[key]
        clone, variables = self.program.clone(for_test=True), {}
        with program_guard(clone, self.program.startup or Program()):
            labels = {label.name: label for label in feeds(self.features, "label")}
            weight, group = (only_feed(self.features, role) for role in ("sample_weight", "group"))
            if kept < 1:
                stands_for = sg.where(next(iter(labels.values())) > 0, 1.0, 1 / kept)
                weight = stands_for if weight is None else weight * stands_for
            for name, (target, metric) in columns.items():
                rule, operands = (
                    measures.measure(metric),
                    [clone.var(scores[target.label]), labels[target.label]],
                )
                build = measures.CLASS_MEASURES[metric] if target.kind == "classes" else rule.build
                variables[name] = build(*operands, *([group] if rule.grouped else []), weight=weight).name
        return self._evaluations.setdefault(key, (clone, variables))

    def evaluate(
        self,
        dataset: Dataset | ComputedDataset,
        callback: Progress | None = None,
        *,
        metrics: Sequence[str] | None = None,
        negatives_kept: float = 1.0,
    ) -> PassResult:
        """Returns the metrics on labelled rows, among which this share of the negatives was kept."""
        program, variables = self._evaluation(metrics, negatives_kept)
        result = self.executor.infer_from_dataset(program, dataset, callback=callback)
        values = {name: result[variable] for name, variable in variables.items()}
        result.clear()
        result.update(values)
        return result

    def evaluate_with_progress(
        self,
        dataset: Dataset | ComputedDataset,
        title: str,
        metrics: Sequence[str],
        negatives_kept: float = 1.0,
    ) -> PassResult:
        with progress_bar(title) as show:
            result = self.evaluate(
                dataset, Progress.counting(show), metrics=metrics, negatives_kept=negatives_kept
            )
        log_problems(dataset.summary)
        return result

    def collect(self, dataset: Dataset | ComputedDataset, variables: Sequence[str]) -> list[np.ndarray]:
        """Returns these variables' values for all of the dataset's examples."""
        return self.executor.infer_from_dataset(self.program, dataset, variables, collect=True).outputs

    def itemise(
        self,
        dataset: Dataset | ComputedDataset,
        receive: Callable[[Batch, dict[str, Itemised]], object],
        *,
        metrics: Sequence[str] | None = None,
        negatives_kept: float = 1.0,
    ) -> None:
        """Hands over each batch with what each metric makes of its examples, to be added up in any parts."""
        program, variables = self._evaluation(metrics, negatives_kept)
        ops = {name: program.var(variable).op for name, variable in variables.items()}
        fetches = list(dict.fromkeys(operand for op in ops.values() for operand in op.inputs))

        def hand_over(step: "StepInfo") -> None:
            values = dict(zip(fetches, step.fetches, strict=True))
            itemised = {}
            for name, op in ops.items():
                operands = zip(
                    op.attrs["operands_are"], (values[own].ravel() for own in op.inputs), strict=True
                )
                itemised[name] = Itemised(ACCUMULATORS[op.attrs["metric"]], dict(operands))
            receive(step.batch, itemised)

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

        def hand_over(step: "StepInfo") -> None:
            batch, outputs = step.batch, dict(zip(names, step.fetches, strict=True))
            check_scores(outputs, lambda row: batch.block.where(batch.start + row))
            receive(batch, outputs)

        fetches = [output.variable for output in self.outputs]
        self.executor.infer_from_dataset(
            self.program, dataset, fetches, callback=Progress(hand_over, whole_batches)
        )
        return dataset.summary

    def scores(self, data: Any, **reading: Any) -> dict[str, np.ndarray]:
        """Returns each output for all the rows."""
        batches: list[Mapping[str, np.ndarray]] = []
        self.predict(data, lambda batch, outputs: batches.append(outputs), **reading)
        return {name: np.concatenate([outputs[name] for outputs in batches]) for name in batches[0]}

    def dataset(
        self, data: Any, *, labels: bool = True, period: Period = None, **reading: Any
    ) -> Dataset | ComputedDataset:
        """Returns a dataset of files or of a table. `reading` goes to its `init`."""
        if not (is_table(data) or isinstance(data, str | os.PathLike | Sequence) or hasattr(data, "is_file")):
            raise JobError(f"rows are a data frame, a list of dicts or files, not {type(data).__name__}")
        if self.notes.pipe_command and not (reading.get("pipe_command") or is_table(data)):
            raise JobError(
                "the training files went through a command; give --pipe-command, "
                "or --pipe-command cat if these need none"
            )
        return self._dataset(data, labels, period, **reading)

    def validation_dataset(self, **arguments: Any) -> Dataset | ComputedDataset:
        """Returns the dataset that each epoch is validated on."""
        return self.dataset(**arguments)

    def _dataset(self, data: Any, labels: bool, period: Period, **reading: Any) -> Dataset | ComputedDataset:
        if self.features.spec.reads_events:
            selection = Selection(reading.pop("rows", (0, None)), period, reading.pop("last", None))
            log = Log(self.features.for_prediction(labels=labels), data, **reading)
            if found := log.dataset(selection, self.batch_size):
                return found
            raise JobError(
                NO_LAST_EVENTS if selection.last else "there are no examples among the chosen rows"
            )
        if is_table(data):
            return self.in_memory(data, labels=labels, **reading)
        features, dataset = self.features.for_prediction(labels=labels).within(period), QueueDataset()
        dataset.init(self.batch_size, features=features, **reading)
        dataset.set_filelist(data)
        return dataset

    def in_memory(self, data: Any, *, labels: bool = True, **reading: Any) -> InMemoryDataset:
        dataset = InMemoryDataset()
        if self.features.spec.reads_events:
            dataset.init(self.batch_size)
            dataset.load_into_memory(
                Block.concat(list(blocks_of(self._dataset(data, labels, None, **reading))))
            )
            return dataset
        dataset.init(self.batch_size, features=self.features.for_prediction(labels=labels), **reading)
        if not is_table(data):
            dataset.set_filelist(data)
        dataset.load_into_memory(data if is_table(data) else None)
        return dataset
