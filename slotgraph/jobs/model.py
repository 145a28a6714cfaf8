"""A job's model: an inference artifact that also holds the fitted features, so it reads raw files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.state import state_of
from slotgraph.executor.dataset_pass import PassResult, StepInfo
from slotgraph.executor.executor import Executor
from slotgraph.executor.feed.columns import Batch
from slotgraph.executor.feed.dataset import QueueDataset
from slotgraph.executor.feed.features.fitted import FittedFeatures
from slotgraph.executor.feed.reading import Summary
from slotgraph.executor.inference.artifact import Artifact, inference_graph, write_artifact
from slotgraph.graph.errors import StorageError
from slotgraph.graph.program import Program
from slotgraph.graph.variable import Variable
from slotgraph.jobs.programs import evaluation_program
from slotgraph.jobs.progress import log

_SCORING_BATCH = 2048

Callback = Callable[[StepInfo], object]


@dataclass
class Model:
    program: Program
    score: Variable
    features: FittedFeatures
    probability: bool  # whether the score is one
    executor: Executor
    pipe_command: str | None = None  # that the training files went through. A stored one is never run

    def __post_init__(self) -> None:
        self._evaluation, self._metrics = evaluation_program(
            self.program, self.score, self.features, probability=self.probability
        )

    @classmethod
    def load(cls, folder: Path) -> "Model":
        artifact = Artifact.open(model_folder(folder))
        features = Extras(artifact.data, artifact.arrays).features()
        if features is None:
            raise StorageError(
                f"{folder} was saved from Python without features, so it cannot read raw files; "
                "run it with load_inference_model"
            )
        program = artifact.program()
        return cls(
            program,
            program.var(artifact.fetches[0]),
            features,
            artifact.data["probability"],
            Executor(),
            artifact.data.get("pipe_command"),
        )

    def save(self, folder: Path) -> None:
        needed = self.program.graph.ancestors([self.score.name])
        feeds = [op.output for op in self.program.graph.of_kind("feed") if op.output in needed]
        graph = inference_graph(self.program, feeds, [self.score.name])
        extras = Extras({"probability": self.probability, "pipe_command": self.pipe_command})
        extras.add_features(self.features)
        weights = state_of(graph, self.executor.scope_for(self.program))
        write_artifact(folder, graph, feeds, weights | extras.arrays, extras.data)

    def evaluate(
        self, files: Sequence[str], callback: Callback | None = None, **reading: Any
    ) -> tuple[PassResult, Summary]:
        """The metrics on labelled files. `reading` goes to the dataset's `init`."""
        dataset = self._dataset(files, True, reading)
        result = self.executor.infer_from_dataset(self._evaluation, dataset, callback=callback)
        values = {name: result[variable] for name, variable in self._metrics.items()}
        result.clear()
        result.update(values)
        return result, dataset.summary

    def predict(
        self, files: Sequence[str], receive: Callable[[Batch, np.ndarray], object], **reading: Any
    ) -> Summary:
        """Hands over each batch with its scores, in the files' order."""
        dataset = self._dataset(files, False, reading)
        self.executor.infer_from_dataset(
            self.program,
            dataset,
            [self.score],
            callback=lambda step: receive(step.batch, step.fetches[0].ravel()),
        )
        return dataset.summary

    def _dataset(self, files: Sequence[str], labels: bool, reading: dict[str, Any]) -> QueueDataset:
        if self.pipe_command and not reading.get("pipe_command"):
            log(
                f"warning: the training files went through {self.pipe_command!r}; "
                "if these need it, give --pipe-command"
            )
        dataset = QueueDataset()
        dataset.init(_SCORING_BATCH, features=self.features.for_prediction(labels=labels), **reading)
        dataset.set_filelist(files)
        return dataset


def model_folder(folder: Path) -> Path:
    """A run's folder stands for the model in it."""
    return folder / "model" if (folder / "model").is_dir() else folder
