"""A job's sections that name a function, such as its model.

The function's keyword arguments are their options.
"""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pydantic

from slotgraph.graph.errors import suggestion
from slotgraph.jobs.errors import JobError

Function = Callable[..., Any]


def check_keys(given: Mapping[str, Any], known: Sequence[str], where: str) -> None:
    for key in given:
        if key not in known:
            hint = suggestion(str(key), known) or f"; its options are {', '.join(known) or 'none'}"
            raise JobError(f"{where} has no option {key!r}{hint}")


def choice(section: str, settings: Mapping[str, Any], choices: Mapping[str, Function]) -> Function:
    if (name := str(settings.get("name", ""))) not in choices:
        raise JobError(
            f"the {section} {name!r} is not one of {', '.join(choices)}{suggestion(name, choices)}"
        )
    return choices[name]


def _parameters(function: Function, given: int) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation that only a type checker can read
        signature = inspect.signature(function)
    return list(signature.parameters.values())[given:]


def _validated(value: Any, annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        return pydantic.TypeAdapter(annotation).validate_python(value)
    except pydantic.PydanticSchemaGenerationError:  # a class of the user's own
        return value


def checked_options(
    section: str, settings: Mapping[str, Any], function: Function, given: int = 0
) -> dict[str, Any]:
    """Returns a section's options, checked. `given` counts the arguments that the job passes itself."""
    options = {key: value for key, value in settings.items() if key != "name"}
    parameters, where = _parameters(function, given), f"the {section} {settings['name']!r}"
    named = {
        each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        check_keys(options, list(named), where)
    for key, parameter in named.items():
        if key not in options and parameter.default is parameter.empty:
            raise JobError(f"{where} needs the option {key!r}")
        # A default stands as it is written, even where its annotation would not allow it.
        if key in options and options[key] is not parameter.default:
            try:
                options[key] = _validated(options[key], parameter.annotation)
            except pydantic.ValidationError as error:
                raise JobError(f"{section}.{key}: {error.errors()[0]['msg']}, not {options[key]!r}") from None
    return options


def _is_plain(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def plain_defaults(function: Function, given: int = 0) -> dict[str, Any]:
    """Returns the function's defaults that a job file can hold."""
    return {each.name: each.default for each in _parameters(function, given) if _is_plain(each.default)}


def completed(
    section: str, settings: Mapping[str, Any], function: Function, given: int = 0
) -> dict[str, Any]:
    """Returns a section with the function's defaults written out."""
    checked_options(section, settings, function, given)
    return {"name": settings["name"], **plain_defaults(function, given), **settings}
