"""Reads a job's settings from its file, its flags and `--set`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.values import as_section
from slotgraph.jobs.settings.yaml_limits import MOST_BYTES, MOST_LEVELS, parsed

# Sections that may be written as just their name.
_NAMED = ("model", "optimizer", "format", "loss")


def read_settings(file: Path | None) -> dict[str, Any]:
    if file is None:
        return {}
    with file.open("rb") as stream:
        settings = parsed(stream.read(MOST_BYTES + 1), str(file))
    if not isinstance(settings, dict):
        raise JobError(
            f"{file} is not a job: it should hold keys such as `model` and `train`. Data goes after --train"
        )
    return settings


def given_settings(file: Path | None, flags: Mapping[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Returns a job file's keys, overridden by flags, and those by `KEY=VALUE` with keys perhaps dotted."""
    settings = read_settings(file)
    changes = [
        (f"{key}.name" if key in _NAMED else key, value)
        for key, value in flags.items()
        if value not in (None, ())
    ]
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise JobError(f"--set takes KEY=VALUE, not {assignment!r}")
        changes.append((key, parsed(value, f"the value of {key}")))
    for key, value in changes:
        *parents, last = key.split(".")
        if len(parents) > MOST_LEVELS:
            raise JobError(f"--set takes a key of at most {MOST_LEVELS} levels")
        section = settings
        for parent in parents:
            section[parent] = as_section(section.get(parent) or {})
            section = section[parent]
            if not isinstance(section, dict):
                raise JobError(f"cannot set {key}: {parent!r} has no keys")
        section[last] = value
    return settings
