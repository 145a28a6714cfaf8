"""The settings that bundled models ask of a job, by the shape of its data. docs/models.md has the reasons."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Model = TypeVar("Model", bound=Callable[..., Any])
Settings = dict[str, Any]  # a job's keys, and the model's options as in `model.dim`
_WARMUP_STEPS = 32


class Shape(NamedTuple):
    """What a model's `defaults` are told of the training data."""

    examples: int
    batch_size: int
    repeats: float = 0.0  # examples for each row of the embedding tables

    def smoothing(self, *, average_epochs: float, decay_per_epoch: float) -> Settings:
        """A job's keys are by the step."""
        steps = math.ceil(self.examples / self.batch_size)
        return {
            "average": round(math.exp(-1 / (average_epochs * steps)), 7) if average_epochs else 0.0,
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


def for_linear(shape: Shape) -> Settings:
    """Target means would take longer than the model itself, so they have to earn their cost."""
    return {"target_means": "strong"}


def for_factors(shape: Shape) -> Settings:
    """Steps in proportion to the gradient let the linear weights learn before the factors.

    Smoothing takes a quarter of a step, and fades out as a log gets long enough to need few epochs.
    """
    settings = shape.optimizers(layers=0.01, tables=0.2, evidence=25) | for_linear(shape) | {"numbers": "log"}
    need = max(1 - shape.examples / 2e6, 0)
    decay = 0.3 * need * shape.examples / (shape.examples + 10_000)
    return settings | shape.smoothing(average_epochs=0.7 * need, decay_per_epoch=decay)


def for_wide_factors(shape: Shape) -> Settings:
    """A small batch keeps its wide embeddings in the cache."""
    return for_factors(shape) | {"batch_size": min(shape.batch_size, 256)}


def regularised(shape: Shape) -> Settings:
    """For a model with layers, which can make much of embeddings that decay keeps small.

    A rare id's learning rate is the same at any size. With more examples, common ids may move further.
    """
    rate = round(min(0.06 * (1 + shape.examples / 30_000) ** 0.6, 0.3), 3)
    settings = shape.optimizers(layers=0.003, tables=rate, evidence=65 * rate**2)
    # Rows that come round often cannot learn single labels, and must grow large for their products to count.
    decay = round(0.6 + 1.4 / (1 + shape.repeats / 20), 1)
    settings |= shape.smoothing(average_epochs=0.7, decay_per_epoch=decay)
    # Until the layers have had some steps, a mean is a strong input with a random weight.
    means = "auto" if shape.examples >= _WARMUP_STEPS * shape.batch_size else []
    return settings | {"numbers": "log", "target_means": means}


def for_layers_over_products(shape: Shape) -> Settings:
    """Products of embeddings that decay keeps small are smaller still, and few examples cannot raise them."""
    settings = regularised(shape) | shape.optimizers(layers=0.003, tables=0.2, evidence=4)
    maturity = shape.examples / (shape.examples + 10_000)
    return settings | shape.smoothing(average_epochs=0.7, decay_per_epoch=2 * maturity**2)


def regularised_and_narrow(shape: Shape) -> Settings:
    """Narrower layers lose nothing beside target means, and make up for the time that those take."""
    return regularised(shape) | {"model.hidden": [128, 64]}


def for_retrieval(shape: Shape) -> Settings:
    """An item meets the same few users in each epoch, so it is the average of many epochs that does best."""
    settings = shape.optimizers(layers=0.002, tables=0.1, evidence=0)
    return settings | shape.smoothing(average_epochs=2, decay_per_epoch=0.2)
