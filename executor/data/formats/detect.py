"""Detects a file's format from its content."""

import re
from collections.abc import Callable, Sequence

from slotgraph.executor.data.files.chunks import check_text, read_head
from slotgraph.executor.data.files.lakes.finding import snapshot_at
from slotgraph.executor.data.files.opening import open_binary, open_text
from slotgraph.executor.data.formats.format import FORMATS, Format
from slotgraph.executor.data.formats.multislot import count_slots
from slotgraph.executor.data.formats.tagged import has_label_weights
from slotgraph.graph.errors import DataError

_NUMBER = rb"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_LABEL = rb"(?:[-+]?[01](?:\.0*)?(?:[eE]\+?0+)?|(?i:true|false))"
_TEXT = rb"[\w.-]*[^\t\w.-][^\t]*"  # has a space, punctuation or a character beyond ASCII
_JSON = re.compile(rb'\s*\[?\s*\{\s*["}]')
# Numbers and a tag, and then a bar: with a space before it, or else with no label and a space after its name.
_VOWPAL_WABBIT = rb"(?:%s ){1,3} *(?:'\S* |[^\s|,;]*)\|[^\t]*|\|[^\s|]* [^\t]*" % _NUMBER
_DELIMITED = re.compile(rb"[,;\t|]|::").search
_QUOTED_LINES = re.compile(rb'(?m)(?:^|[,;\t|])"[^"\n]*$')


def _line(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(rb"(?:%s)" % pattern + rb"\s*").fullmatch


# Tried in order: what most of the first lines must look like, and whether a header rules it out.
_SIGNS: list[tuple[str, Callable[[bytes], object], bool]] = [
    ("jsonl", _JSON.match, False),
    ("vw", _line(_VOWPAL_WABBIT), False),
    ("libffm", _line(rb"\s*[^\s:,;]+(?:\s+\d+:\d+:%s)+(?:\s+#.*)?" % _NUMBER), False),
    ("libsvm", _line(rb"\s*[^\s:,;]+(?:\s+(?:\d+|qid):%s)+(?:\s+#.*)?" % _NUMBER), False),
    ("slot", _line(rb"\s*[\w.+-]+:[\w.+-]*(?:\s+[\w.+-]+:[\w.+-]*)*"), False),
    ("mind", _line(rb"\d+\t[^\t]+\t[^\t]+\t[^\t]*\t\S+-[01](?: \S+-[01])+"), False),
    ("criteo", _line(rb"%s(?:\t(?:%s|NA)?){13}(?:\t[^\t]*){26}" % (_LABEL, _NUMBER)), True),
    ("pairs", _line(rb"(?:[^\t]+\t)?%s\t%s\t%s" % (_TEXT, _TEXT, _LABEL)), True),
    ("multislot", lambda line: not re.search(rb"[,;\t]", line.strip()) and count_slots(line), False),
    ("csv", _DELIMITED, False),
]


def is_parquet(path: str) -> bool:
    if snapshot_at(path):
        return True
    with open_binary(path) as (file, _):
        return file.read(4) == b"PAR1"


def is_json(files: Sequence[str], encoding: str | None) -> bool:
    """Returns whether the first file that is not empty starts with a JSON object."""
    for path in files:
        with open_text(path, encoding) as stream:
            if head := stream.read(1 << 12).strip():
                return bool(_JSON.match(head))
    return False


def detect_format(files: Sequence[str]) -> Format:
    """Returns the format of the first file that is not empty."""
    for path in files:
        if is_parquet(path):
            return Format("parquet")
        with open_text(path) as stream:
            head = read_head(stream, f"{path}:")
        check_text(head, f"{path}:", 1)
        lines = [line for line in head.split(b"\n") if line.strip()]
        lines = [line for line in lines[:200] if not line.startswith(b"#")][:20]
        if not lines:
            continue
        if head.lstrip().startswith(b"[") and _JSON.match(head):
            raise DataError(f"{path} is one JSON array; save it as JSON Lines, with an object on each line")
        if has_label_weights(lines):
            return Format("libsvm")
        for name, fits, headerless in _SIGNS:
            fitting = sum(bool(fits(line)) for line in lines)
            # A table with a header is csv, even if its rows look like those of a format without one.
            has_header = headerless and not re.search(rb"(?:^|\t)%s\s*(?:\t|$)" % _LABEL, lines[0])
            # A table with bars between its cells has a line of names first.
            has_header |= name == "vw" and not fits(lines[0])
            if 2 * fitting > len(lines) and not has_header:
                return Format(name)
        # A table of one column, or one whose quoted cells have so many lines that few hold a delimiter.
        if all(len(line.split()) == 1 for line in lines) or (
            _DELIMITED(lines[0]) and _QUOTED_LINES.search(head)
        ):
            return Format("csv")
        raise DataError(f"cannot tell the format of {path}; set `format` to one of {', '.join(FORMATS)}")
    raise DataError(f"there are no examples in {', '.join(files[:3]) or 'an empty list of files'}")
