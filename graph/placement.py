"""Assigns ops to the devices and stages of a pipeline."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from slotgraph.graph.ir import HOST, Stage
from slotgraph.graph.source import fail
from slotgraph.graph.specs import plain

current_stage: ContextVar[Stage | None] = ContextVar("stage", default=None)


def _is_index(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def stage_on(device: int | str, number: int | None) -> Stage:
    device, number = plain(device), plain(number)
    if not (_is_index(device) or device == HOST):
        fail(f"a device is a number from 0 up, or {HOST!r} for the host, not {device!r}")
    if not (number is None or _is_index(number)):
        fail(f"a stage is a number from 0 up, not {number!r}")
    return Stage(number if number is not None else -1 if isinstance(device, str) else device, device)


@contextlib.contextmanager
def device_guard(index: int | str, *, stage: int | None = None) -> Iterator[None]:
    """Places the block's ops on this device of a pipeline: a number, or "cpu" for the host.

    Stages run in the order of their devices' numbers, after the host's. `stage` gives another order, and lets
    one device hold several stages.
    """
    token = current_stage.set(stage_on(index, stage))
    try:
        yield
    finally:
        current_stage.reset(token)
