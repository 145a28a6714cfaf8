"""An ONNX export's features, as a file beside it, and the encoder that reads that file without JAX."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Ragged, values_of
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.system import array_files
from slotgraph.executor.system.locations import as_path
from slotgraph.graph.errors import StorageError

FORMAT, VERSION = "slotgraph-encoder", 1
_ENDING = ".features"


def encoder_path(model: Path) -> Path:
    return model.with_name(model.name + _ENDING)


def encoder_bytes(features: FittedFeatures, inputs: list[str]) -> bytes:
    """Serialises the features file. `inputs` names the ONNX model's inputs."""
    document, arrays = features.to_state()
    return array_files.packed(FORMAT, VERSION, {"inputs": inputs, "features": document}, arrays)


def read_encoder(path: Path) -> tuple[FittedFeatures, list[str]]:
    if not path.exists():
        raise StorageError(f"{path} does not exist; only a model with fitted features is exported with one")
    manifest, arrays = array_files.unpacked(path, FORMAT, VERSION)
    try:
        features, inputs = FittedFeatures.from_state(manifest["features"], arrays), list(manifest["inputs"])
        names = {output.name for output in features.outputs}
        for name in inputs:
            if not names & {name, name.removesuffix("@offsets")}:
                raise ValueError(f"its features don't give {name!r}")
    except (StorageError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise StorageError(f"cannot read {path}: {error}") from None
    return features, inputs


class Encoder:
    """Makes an exported ONNX model's inputs from raw rows. It imports neither JAX nor ONNX.

    `path` is the ONNX model's, or that of the features file beside it. Any number of threads may use it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        given = as_path(path)
        features, self._inputs = read_encoder(given if given.name.endswith(_ENDING) else encoder_path(given))
        self._features = features.for_prediction()

    def encode(self, rows: Any) -> dict[str, np.ndarray]:
        """Encodes a list of dicts, a dict of columns, a data frame or an Arrow table as model inputs."""
        columns, inputs = self._features.transform(rows).columns, {}
        for name in self._inputs:
            column = columns[name if name in columns else name.removesuffix("@offsets")]
            inputs[name] = (
                column.offsets if isinstance(column, Ragged) and name not in columns else values_of(column)
            )
        return inputs
