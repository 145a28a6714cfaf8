"""Jobs as scikit-learn's estimators."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from slotgraph.executor.data.python.feeds import columns_by_name
from slotgraph.executor.data.rows import find_name, rows_from_table
from slotgraph.executor.serving.predictor import Predictor
from slotgraph.jobs.api import train
from slotgraph.jobs.commands import explain

_OWN_KEYS = ("model", "train", "out", "label", "positive", "weight", "seed")
_BATCH_SIZES, _EXPLAINED_ROWS = (1024,), 64
# Apart from the estimators, whose state is then plain data that pickles.
_OPENED = WeakKeyDictionary[Any, Predictor]()


def _free_name(name: str, columns: Mapping[str, Any]) -> str:
    while find_name(name, columns) is not None:
        name += "_2"
    return name


class _Estimator(BaseEstimator):
    """`model` is as for `train`, and `settings` holds any other keys of a job.

    X is an array, or a data frame with any columns that a job reads. Without names, they are x0, x1, ...
    """

    def __init__(
        self,
        model: Any = "deepfm",
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        settings: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.model, self.epochs, self.batch_size = model, epochs, batch_size
        self.settings, self.random_state = settings, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _columns(self, X: Any, *, reset: bool) -> dict[str, Any]:
        is_frame = hasattr(X, "columns")
        X = validate_data(
            self, X, reset=reset, skip_check_array=is_frame, dtype=None, ensure_all_finite="allow-nan"
        )
        names = getattr(self, "feature_names_in_", [f"x{at}" for at in range(self.n_features_in_)])
        if is_frame:
            return dict(zip(names, columns_by_name(X).values(), strict=True))
        values = np.asarray(X).T
        return dict(zip(names, values.tolist() if values.dtype == object else values, strict=True))

    def _fit(self, X: Any, y: np.ndarray, sample_weight: Any, label: Mapping[str, Any]) -> Self:
        for key in (key for key in self.settings or () if key in _OWN_KEYS):
            raise ValueError(f"`settings` cannot hold {key!r}, which the estimator sets")
        columns, job = self._columns(X, reset=True), dict(self.settings or {})
        names = list(columns)
        check_consistent_length(X, y, sample_weight)
        job |= {
            key: getattr(self, key)
            for key in ("model", "epochs", "batch_size")
            if getattr(self, key) is not None
        }
        job["label"] = {"name": (name := _free_name("label", columns)), **label}
        columns[name] = y
        if sample_weight is not None:
            job["weight"] = _free_name("weight", columns)
            weights = check_array(
                sample_weight, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight"
            )
            if weights.ndim != 1 or not weights.any():
                raise ValueError(
                    "sample_weight needs one number for each row, and not all the weights may be zero"
                )
            columns[job["weight"]] = weights
        # A job takes the first rows for a sample and the last for the latest, while X may be sorted by y.
        random = check_random_state(self.random_state)
        table = rows_from_table(columns).to_table().take(random.permutation(len(y)))
        job["seed"] = int(random.randint(2**31))
        with tempfile.TemporaryDirectory(prefix="slotgraph-") as scratch:
            folder = train(job, train=table, out=scratch).folder / "model"
            files = (path for path in folder.rglob("*") if path.is_file())
            self.model_files_ = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
            parts = explain(folder, table[:_EXPLAINED_ROWS], summary=True).to_pydict()
        importance = dict(zip(parts["column"], parts["importance"], strict=True))
        sizes = np.array(
            [
                sum(own for key, own in importance.items() if key == name or key.startswith(f"{name}."))
                for name in names
            ]
        )
        self.feature_importances_ = sizes / (sizes.sum() or 1)
        _OPENED.pop(self, None)
        return self

    def save(self, folder: Path | str) -> None:
        """Write the model to a new folder, for `Predictor` and the command line."""
        check_is_fitted(self)
        Path(folder).mkdir(parents=True)
        for name, content in self.model_files_.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = self._columns(X, reset=False)
        if (predictor := _OPENED.get(self)) is None:
            with tempfile.TemporaryDirectory(
                prefix="slotgraph-"
            ) as scratch:  # mapped files outlive their names
                self.save(Path(scratch, "model"))
                predictor = _OPENED[self] = Predictor(Path(scratch, "model"), batch_sizes=_BATCH_SIZES)
        return next(iter(predictor.predict(table).values())).astype(np.float64)


class Classifier(ClassifierMixin, _Estimator):
    """A job that predicts one of two or more classes, as a scikit-learn estimator."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        check_classification_targets(y := _target(y, None))
        self.classes_, places = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError(f"a classifier needs examples of two classes, and y has {count} class")
        return self._fit(
            X, places, sample_weight, {} if count == 2 else {"kind": "class", "classes": list(range(count))}
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return (
            np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores / scores.sum(1, keepdims=True)
        )

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Estimator):
    """A job that predicts a number, as a scikit-learn estimator."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, _target(y, np.float64), sample_weight, {"kind": "number"})

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X).ravel()


def _target(y: Any, dtype: Any) -> np.ndarray:
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
