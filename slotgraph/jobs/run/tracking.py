"""Logs a finished run to MLflow, and opens its model there."""

import contextlib
import importlib.metadata
import json
import math
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from slotgraph.executor.data.python.frames import scores_frame
from slotgraph.executor.export.saving import export_inference_model
from slotgraph.executor.serving.predictor import Predictor
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.progress import log
from slotgraph.jobs.scoring.model import Notes

_LONGEST_VALUE = 500  # that every tracking store takes


def check_mlflow() -> None:
    if not find_spec("mlflow"):
        raise JobError("`mlflow` needs MLflow: pip install 'slotgraph[mlflow]'")


def _key(metric: str) -> str:
    """MLflow refuses most punctuation in a name."""
    return "".join(each if each.isalnum() or each in "_-/ " else "_" for each in metric.replace("@", "_at_"))


def log_to_mlflow(model: Path, notes: Notes, valid: dict[str, float]) -> None:
    """Logs to the active run, or else to a new one. The notes hold no path, command or raw value."""
    import mlflow

    try:
        with tempfile.TemporaryDirectory() as scratch:
            export_inference_model(model, copy := Path(scratch, "slotgraph"), to="fp32")
            needs = [f"slotgraph=={importlib.metadata.version('slotgraph')}"]
            mlflow.pyfunc.save_model(
                packed := str(Path(scratch, "model")), __name__, str(copy), pip_requirements=needs
            )
            active = mlflow.active_run()
            with contextlib.nullcontext(active) if active else mlflow.start_run() as run:
                mlflow.log_params(
                    {key: json.dumps(own)[:_LONGEST_VALUE].strip('"') for key, (own, _) in notes.plan.items()}
                )
                for record in notes.epochs:
                    values = {
                        _key(f"{side}/{name}"): own
                        for side in ("train", "valid")
                        for name, own in record[side].items()
                    }
                    mlflow.log_metrics(
                        {key: own for key, own in values.items() if own is not None}, record["steps"]
                    )
                mlflow.log_metrics({_key(name): own for name, own in valid.items() if math.isfinite(own)})
                mlflow.log_artifacts(packed, "model")
    except mlflow.exceptions.MlflowException as error:
        raise JobError(
            f"the model is in {model}, but MLflow failed; the same job tries again: {error}"
        ) from None
    log(f"MLflow has the model as runs:/{run.info.run_id}/model")


class _Loaded:
    """What `mlflow.pyfunc.load_model` wraps."""

    def __init__(self, path: str) -> None:
        self._predictor = Predictor(path)

    def predict(self, rows: Any, params: Any = None) -> Any:
        return scores_frame(self._predictor.predict(rows), rows)


def _load_pyfunc(path: str) -> _Loaded:
    return _Loaded(path)
