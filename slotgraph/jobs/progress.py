"""What a job reports as it goes: log messages, and progress for whoever has asked to be shown it."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

from slotgraph.executor.distributed.process_group import notice

if TYPE_CHECKING:  # every command imports this file, and few need NumPy
    from slotgraph.executor.data.datasets.reading import Summary

# From a task's title, total and unit, a context that yields a function of the count so far.
ProgressDisplay = Callable[[str, int | None, str], contextlib.AbstractContextManager[Callable[[int], None]]]


@contextlib.contextmanager
def _unshown(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    yield lambda done: None


progress_display: ContextVar[ProgressDisplay] = ContextVar("progress_display", default=_unshown)


def log(message: str) -> None:
    notice(message, logging.INFO)


@contextlib.contextmanager
def quietly(least: int = logging.WARNING) -> Iterator[None]:
    """Only warnings are logged, or messages of the `least` level."""
    logger = logging.getLogger("slotgraph")
    level = logger.level
    logger.setLevel(max(logger.getEffectiveLevel(), least))
    try:
        yield
    finally:
        logger.setLevel(level)


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def log_problems(summary: "Summary") -> None:
    if summary.skipped_lines:
        notice(f"skipped {summary.skipped_lines:,} bad lines, starting with {summary.first_skipped}")
    for warning in summary.join_warnings:
        notice(warning)


def progress_bar(
    title: str, total: int | None = None, unit: str = "examples"
) -> contextlib.AbstractContextManager[Callable[[int], None]]:
    """Yields a function that takes the count so far."""
    return progress_display.get()(title, total, unit)
