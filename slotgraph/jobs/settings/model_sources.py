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
    """As for a script, whose neighbours Python finds."""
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


def _name_of(function: Callable[..., Any]) -> str:
    function = inspect.unwrap(getattr(function, "func", function))
    module, name = function.__module__, getattr(function, "__name__", type(function).__name__)
    script = getattr(sys.modules.get(module), "__file__", None) if module == "__main__" else None
    return f"{os.path.abspath(script) if script else module}:{name}"


def find_model(given: Any) -> tuple[str, Callable[..., Any]]:
    """The name by which a job file finds it from any folder, and the function."""
    if callable(given):
        return _name_of(given), given
    if (given := str(given)) in MODELS:
        return given, MODELS[given]
    place, _, name = given.rpartition(":")
    if not (place.endswith(".py") or all(part.isidentifier() for part in place.split("."))):
        raise JobError(
            f"the model {given!r} is not one of {', '.join(MODELS)}{suggestion(given, MODELS)}"
            + ("" if suggestion(given, MODELS) else "; your own is FILE.py:FUNCTION or MODULE:FUNCTION")
        )
    place = os.path.abspath(place) if place.endswith(".py") else place
    functions = {key: value for key, value in _names_in(place).items() if callable(value)}
    if name not in functions:
        raise JobError(f"{place} has no function {name!r}{suggestion(name, functions)}")
    return f"{place}:{name}", functions[name]
