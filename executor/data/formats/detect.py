"""Tells a format from a file's content."""

import re
from collections.abc import Callable, Sequence

from slotgraph.executor.data.chunks import read_head
from slotgraph.executor.data.files import open_binary, open_text
from slotgraph.executor.data.formats.format import FORMATS, Format
from slotgraph.executor.data.formats.multislot import count_slots
from slotgraph.graph.errors import DataError

_NUMBER = rb"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_LABEL = rb"(?:[-+]?[01](?:\.0*)?(?:[eE]\+?0+)?|(?i:true|false))"
_TEXT = rb"[\w.-]*[^\t\w.-][^\t]*"  # has a space, punctuation or a character beyond ASCII


def _line(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(pattern + rb"\s*").fullmatch


# Tried in order: what most of the first lines must look like, and whether a header rules it out.
_SIGNS: list[tuple[str, Callable[[bytes], object], bool]] = [
    ("libffm", _line(rb"\s*[^\s:,;]+(?:\s+\d+:\d+:%s)+(?:\s+#.*)?" % _NUMBER), False),
    ("libsvm", _line(rb"\s*[^\s:,;]+(?:\s+(?:\d+|qid):%s)+(?:\s+#.*)?" % _NUMBER), False),
    ("slot", _line(rb"\s*[\w.+-]+:[\w.+-]*(?:\s+[\w.+-]+:[\w.+-]*)*"), False),
    ("criteo", _line(rb"%s(?:\t(?:%s|NA)?){13}(?:\t[^\t]*){26}" % (_LABEL, _NUMBER)), True),
    ("pairs", _line(rb"[^\t]+\t%s\t%s\t%s" % (_TEXT, _TEXT, _LABEL)), True),
    ("multislot", lambda line: not re.search(rb"[,;\t]", line.strip()) and count_slots(line), False),
    ("csv", re.compile(rb"[,;\t|]").search, False),
]


def is_parquet(path: str) -> bool:
    with open_binary(path) as (file, _):
        return file.read(4) == b"PAR1"


def detect_format(files: Sequence[str]) -> Format:
    """The format of the first file that is not empty."""
    for path in files:
        if is_parquet(path):
            return Format("parquet")
        with open_text(path) as stream:
            head = read_head(stream, f"{path}:")
        lines = [line for line in head.split(b"\n") if line.strip()]
        lines = [line for line in lines[:200] if not line.startswith(b"#")][:20]
        if not lines:
            continue
        for name, fits, headerless in _SIGNS:
            fitting = sum(bool(fits(line)) for line in lines)
            # A table with a header is csv, even if its rows look like those of a format without one.
            has_header = headerless and not re.search(rb"(?:^|\t)%s\s*(?:\t|$)" % _LABEL, lines[0])
            if 2 * fitting > len(lines) and not has_header:
                return Format(name)
        raise DataError(f"cannot tell the format of {path}; set `format` to one of {', '.join(FORMATS)}")
    raise DataError(f"there are no examples in {', '.join(files[:3]) or 'an empty list of files'}")
