"""Parses and formats sizes in bytes."""

import re

from slotgraph.graph.errors import ProgramError

_UNITS = "kmgt"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def parse_bytes(size: object, argument: str) -> int:
    """Parses a number of bytes, or text such as "512MB" or "1.5 GiB"."""
    text = "" if isinstance(size, bool) else str(size).strip().lower()
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) ?(?:([kmgt])(i?))?b?", text)
    if match:
        number, unit, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** (1 + _UNITS.index(unit) if unit else 0)
        if 1 <= count < 2**63:
            return int(count)
    raise ProgramError(f"{argument} is a number of bytes or a size such as '512MB', not {size!r}")
