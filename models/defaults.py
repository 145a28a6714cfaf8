"""The settings that bundled models ask of a job, by the shape of its data. docs/models.md has the reasons."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Model = TypeVar("Model", bound=Callable[..., Any])
Settings = dict[str, Any]  # a job's keys, and the model's options as in `model.dim`
_ENOUGH_FOR_PRODUCTS = 20_000
_WARMUP_STEPS = 32


class Shape(NamedTuple):
    """What a model's `defaults` are told of the training data."""

    examples: int
    batch_size: int
    is_repetitive: bool  # many rows of a few ids each, which all come round often

    def smoothing(self, *, average_epochs: float, decay_per_epoch: float) -> Settings:
        """A job's keys are by the step."""
        steps = math.ceil(self.examples / self.batch_size)
        return {
            "average": round(math.exp(-1 / (average_epochs * steps)), 7),
            "table_decay": round(-math.expm1(-decay_per_epoch / steps), 7),
        }

    def optimizers(self, *, layers: float, tables: float, evidence: float) -> Settings:
        """A row's steps are in proportion to its gradients, until their squares add up to `evidence`."""
        adagrad = {"learning_rate": tables, "initial_accumulator_value": evidence / self.batch_size**2}
        return {
            "optimizer": {"name": "adam", "learning_rate": layers},
            "table_optimizer": {"name": "adagrad", **adagrad},
            "rate_growth": 1.0,
            # Adagrad's first steps move every common id by the whole rate, and products multiply that.
            "schedule": {"name": "constant", "warmup_steps": _WARMUP_STEPS},
        }


def with_defaults(defaults: Callable[[Shape], Settings]) -> Callable[[Model], Model]:
    def declare(model: Model) -> Model:
        vars(model)["defaults"] = defaults
        return model

    return declare


def regularised(shape: Shape) -> Settings:
    """For a model with layers, which can make much of vectors that decay keeps small."""
    if shape.is_repetitive:
        settings = shape.optimizers(layers=0.001, tables=0.2, evidence=0) | {"batch_size": 1024}
        return settings | shape.smoothing(average_epochs=1, decay_per_epoch=1)
    settings = shape.optimizers(layers=0.001, tables=0.04, evidence=0.65)
    return settings | shape.smoothing(average_epochs=0.7, decay_per_epoch=1.4) | {"numbers": "log"}


def for_factors(shape: Shape) -> Settings:
    """On few examples, steps in proportion to the gradient let linear weights learn before the factors."""
    if shape.examples >= _ENOUGH_FOR_PRODUCTS:
        return {}
    settings = shape.optimizers(layers=0.01, tables=0.2, evidence=25)
    return settings | shape.smoothing(average_epochs=0.7, decay_per_epoch=0.05) | {"numbers": "log"}


def for_layers_over_products(shape: Shape) -> Settings:
    """Products of vectors that decay keeps small are smaller still, and few examples could not raise them."""
    return for_factors(shape) or regularised(shape)


def regularised_and_resized(shape: Shape) -> Settings:
    """Narrower layers lose nothing on so few rows, and make up for the time that smoothing and means take."""
    wider = {"model.dim": 32, "model.dropout": 0.2} if shape.is_repetitive else {}
    # Until the layers have had some steps, a mean is a strong input with a random weight.
    means = {"target_means": "auto"} if shape.examples >= _WARMUP_STEPS * shape.batch_size else {}
    return regularised(shape) | {"model.hidden": [128, 64]} | wider | means


def for_cross_layers(shape: Shape) -> Settings:
    """Their time grows with the vectors' length, from which they gain nothing."""
    return {key: value for key, value in regularised_and_resized(shape).items() if key != "model.dim"}


def for_retrieval(shape: Shape) -> Settings:
    """An item meets the same few users in each epoch, so it is the average of many epochs that does best."""
    settings = shape.optimizers(layers=0.002, tables=0.1, evidence=0)
    return settings | shape.smoothing(average_epochs=2, decay_per_epoch=0.2)
