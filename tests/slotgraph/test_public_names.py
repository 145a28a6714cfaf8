"""public_names.txt lists every public name with its arguments, and every flag. Lines may only be added."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import slotgraph as sg
from slotgraph.cli import slotgraph
from slotgraph.jobs.settings.schema import Job

LISTED = Path(__file__).with_name("public_names.txt")
MODULES = ("", ".nn", ".initializer", ".optimizer", ".metrics", ".fleet", ".models")


def described(name, value):
    """With its arguments' names, order, kinds and defaults."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return name
    signature = inspect.signature(value)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def returned_classes():
    """Those whose instances users are given, by the names that the list has for them."""
    from slotgraph.executor.data.features.fitted import FittedFeatures
    from slotgraph.executor.tables.table import Table, TableStats
    from slotgraph.executor.training.dataset_pass import PassResult, StepInfo
    from slotgraph.executor.training.epochs import EpochRange
    from slotgraph.executor.training.warm_start import WarmStart
    from slotgraph.jobs.api import Run

    classes = (
        FittedFeatures,
        Table,
        TableStats,
        PassResult,
        StepInfo,
        EpochRange,
        WarmStart,
        Run,
        sg.nn.Layer,
    )
    return {each.__name__: each for each in classes} | {"util": type(sg.fleet.util)}


def member(line):
    owner, name = line.partition("(")[0].split(".")
    kind = returned_classes().get(owner) or getattr(sg, owner)
    if dataclasses.is_dataclass(kind) and name in {field.name for field in dataclasses.fields(kind)}:
        return f"{owner}.{name}"
    return described(f"{owner}.{name}", getattr(kind, name))


def top_level():
    for suffix in MODULES:
        module = importlib.import_module(f"slotgraph{suffix}")
        yield from (described(f"sg{suffix}.{name}", getattr(module, name)) for name in module.__all__)
    for name, command in slotgraph.commands.items():
        for parameter in command.params:
            yield from (f"slotgraph {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    yield from (f"job: {key}" for key in Job.model_fields)


def test_the_public_names_arguments_and_flags_are_those_listed():
    listed = LISTED.read_text().splitlines()
    members = [line for line in listed if not line.startswith(("sg.", "slotgraph ", "job: "))]
    assert sorted([*top_level(), *map(member, members)]) == listed
