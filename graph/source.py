"""The user's source line, which every op remembers and every declaration error shows."""

import linecache
import sys
from types import FrameType
from typing import NamedTuple, NoReturn

from slotgraph.graph.errors import ProgramError

_BUNDLED_MODELS = ("slotgraph.models.ctr.", "slotgraph.models.retrieval.", "slotgraph.models.simnet.")


class SourceLine(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def quoted(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"\n  at {self}" + (f": {code}" if code else "")


def caller() -> SourceLine | None:
    """Returns the innermost line outside the library. The bundled models count as user code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("slotgraph.cli"):
            break
        if not module.startswith(("slotgraph.", "contextlib")) or module.startswith(_BUNDLED_MODELS):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def fail(message: str, source: SourceLine | None = None) -> NoReturn:
    source = source or caller()
    raise ProgramError(message + (source.quoted() if source else "")) from None
