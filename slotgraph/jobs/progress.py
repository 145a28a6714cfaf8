"""Progress and logs, which go to stderr."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from slotgraph.executor.data.reading import Summary
from slotgraph.executor.distributed.process_group import current_workers

# Names and values from users' files are printed as they are, never read as markup.
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def log(message: str) -> None:
    """Every worker of a job would say the same."""
    if current_workers().index == 0:
        _console.print(message)


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def log_skipped(summary: Summary) -> None:
    if summary.skipped_lines:
        log(f"skipped {summary.skipped_lines:,} bad lines, starting with {summary.first_skipped}")


@contextlib.contextmanager
def progress_bar(
    title: str, total: int | None = None, unit: str = "examples"
) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the count so far. Only a terminal shows the bar."""
    count = TextColumn(f"{{task.completed:,.0f}} {unit}" if unit else "")
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), count, TimeElapsedColumn())
    shown = _console.is_terminal and current_workers().index == 0
    with Progress(
        *columns, console=_console, transient=True, disable=not shown, redirect_stdout=False
    ) as progress:
        task = progress.add_task(title, total=total)
        yield lambda done: progress.update(task, completed=done)
