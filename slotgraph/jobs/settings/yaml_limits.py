"""Reading YAML within limits, since a few lines of aliases can stand for billions of values."""

from typing import Any

import yaml

from slotgraph.jobs.errors import JobError

MOST_BYTES, MOST_LEVELS, MOST_VALUES = 4 << 20, 32, 500_000


def _check_size(text: str | bytes, where: str) -> None:
    """From the parser's events, so that nothing is built or expanded."""
    anchored: dict[str | None, tuple[int, int]] = {}  # the values and levels that each alias stands for
    around: list[list[Any]] = []  # each open collection's anchor, the values before it, and its deepest level
    values = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        count, levels = int(isinstance(event, yaml.NodeEvent)), 0
        if isinstance(event, yaml.CollectionStartEvent):
            around.append([event.anchor, values, len(around) + 1])
            anchored[event.anchor] = MOST_VALUES, 0  # inside itself, an alias never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, deepest = around.pop()
            levels = deepest - len(around)
            anchored[anchor] = values - before, levels
        elif isinstance(event, yaml.AliasEvent):
            count, levels = anchored.get(event.anchor, (1, 0))
        values += count
        if around:
            around[-1][2] = max(around[-1][2], len(around) + levels)
        place = f"{where}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if len(around) + levels > MOST_LEVELS:
            raise JobError(f"{place}: it is nested more deeply than the limit of {MOST_LEVELS} levels")
        if values > MOST_VALUES:
            raise JobError(f"{place}: with its aliases, it passes the limit of {MOST_VALUES:,} values")


def parsed(text: str | bytes, where: str) -> Any:
    if len(text) > MOST_BYTES:
        raise JobError(f"{where} is larger than the limit of {MOST_BYTES:,} bytes for a job")
    try:
        _check_size(text, where)
        return yaml.safe_load(text)
    except JobError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # a date or a number that Python refuses is a ValueError
        raise JobError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from None
