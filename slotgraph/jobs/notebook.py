"""Shows a job's progress in a notebook."""

import contextlib
import html
import sys
import time
from collections.abc import Callable, Iterator

from slotgraph.jobs.progress import progress_display

_SECONDS_BETWEEN_UPDATES = 0.25


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """In a kernel, one bar shows each phase in turn, and is gone at the end."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        yield
        return
    handle, due = ipython.display.DisplayHandle(), 0.0
    handle.display({"text/plain": ""}, raw=True)

    @contextlib.contextmanager
    def bar(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
        def show(done: int) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
                text = f"{title}: {done:,} {unit}" if unit else title
                share = f' value="{done}" max="{total}"' if total else ""
                markup = f"<progress{share}></progress> {html.escape(text)}"
                handle.update({"text/plain": text, "text/html": markup}, raw=True)

        show(0)
        yield show

    token = progress_display.set(bar)
    try:
        yield
    finally:
        progress_display.reset(token)
        handle.update({"text/plain": ""}, raw=True)
