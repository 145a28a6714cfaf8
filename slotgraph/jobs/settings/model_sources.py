"""Finding the function that a job names as its model."""

import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from slotgraph.graph.errors import suggestion
from slotgraph.jobs.errors import JobError
from slotgraph.models import ctr, retrieval, simnet

MODELS: dict[str, Callable[..., Any]] = {**ctr.MODELS, **simnet.MODELS, **retrieval.MODELS}


def _importable(folder: str) -> None:
    """Lets the model import the modules beside it, as a script can."""
    if folder not in sys.path:
        sys.path.append(folder)


def _names_in(place: str) -> dict[str, Any]:
    if place.endswith(".py"):
        if not os.path.isfile(place):
            raise JobError(f"the model's file {place} does not exist")
        _importable(os.path.dirname(place))
        return runpy.run_path(place, run_name="__model__")
    _importable(os.getcwd())
    try:
        return vars(importlib.import_module(place))
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):  # one that it imports, which its traceback shows
            raise
        raise JobError(f"there is no module {place!r} for the model; a file's name ends in .py") from None


def source_name(model: Any) -> str:
    """Returns the name by which a job file finds a model from any folder."""
    if not callable(model):
        place, _, name = str(model).rpartition(":")
        return f"{os.path.abspath(place)}:{name}" if place.endswith(".py") else str(model)
    function = inspect.unwrap(getattr(model, "func", model))
    module, name = function.__module__, getattr(function, "__name__", type(function).__name__)
    script = getattr(sys.modules.get(module), "__file__", None) if module == "__main__" else None
    return f"{os.path.abspath(script) if script else module}:{name}"


def find_model(given: Any) -> Callable[..., Any]:
    """Returns the function that a job names. This runs the file or module of a user's own."""
    if callable(given):
        return given
    if (given := str(given)) in MODELS:
        return MODELS[given]
    place, _, name = source_name(given).rpartition(":")
    if not (place.endswith(".py") or all(part.isidentifier() for part in place.split("."))):
        raise JobError(
            f"the model {given!r} is not one of {', '.join(MODELS)}{suggestion(given, MODELS)}"
            + ("" if suggestion(given, MODELS) else "; your own is FILE.py:FUNCTION or MODULE:FUNCTION")
        )
    functions = {key: value for key, value in _names_in(place).items() if callable(value)}
    if name not in functions:
        raise JobError(f"{place} has no function {name!r}{suggestion(name, functions)}")
    return functions[name]
