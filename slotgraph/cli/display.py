"""Showing the library's log messages and progress on stderr."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.jobs.progress import progress_display

# Names and values from users' files are printed as they are, never read as markup.
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints messages above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        _console.print(record.getMessage())


@contextlib.contextmanager
def _progress_bar(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Only a terminal shows the bar."""
    count = TextColumn(f"{{task.completed:,.0f}} {unit}" if unit else "")
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), count, TimeElapsedColumn())
    shown = _console.is_terminal and current_workers().index == 0
    with Progress(
        *columns, console=_console, transient=True, disable=not shown, redirect_stdout=False
    ) as bars:
        task = bars.add_task(title, total=total)
        yield (lambda done: bars.update(task, completed=done)) if shown else (lambda done: None)


@contextlib.contextmanager
def displaying() -> Iterator[None]:
    """For the length of a command."""
    logger, handler = logging.getLogger("slotgraph"), _ConsoleHandler()
    earlier, token = (logger.level, logger.propagate), progress_display.set(_progress_bar)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library that has set up the root logger would repeat each message
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier[0])
        logger.propagate = earlier[1]
        progress_display.reset(token)
