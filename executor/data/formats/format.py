"""Lists the formats that slotgraph reads, and their options."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from slotgraph.graph.errors import DataError, suggestion


@dataclass(frozen=True)
class Definition:
    """The fixed properties of a format.

    `module` is imported on first use, and has `chunks_of(input, format, read_options)`.
    """

    module: str
    options: tuple[str, ...]
    columns: Mapping[str, str] = field(default_factory=dict)  # the kind of each column that the format fixes
    names_slots: bool = False  # a slot exists only where a line mentions it
    raw_ids: bool = False  # its values were made into ids before they were written


_TABLE = ("encoding", "delimiter", "decimal", "header", "quoted")
_CRITEO = {f"I{i}": "numeric" for i in range(1, 14)} | {f"C{i}": "categorical" for i in range(1, 27)}
_PAIRS = {"group": "group", "query": "text", "title": "text", "label": "label"}
_MIND = {"label": "label", "impression": "group", "id": "id", "user": "categorical", "item": "categorical"}
_VOWPAL_WABBIT = {"label": "label", "weight": "weight", "base score": "numeric", "tag": "id"}

FORMATS = {
    "criteo": Definition("delimited", _TABLE, {"label": "label"} | _CRITEO),
    "csv": Definition("delimited", (*_TABLE, "columns", "may_lack")),
    "jsonl": Definition("json_lines", ("encoding",)),
    "libffm": Definition("tagged", ("encoding",), {"label": "label"}, names_slots=True, raw_ids=True),
    "libsvm": Definition(
        "tagged",
        ("encoding", "weighted"),
        {"label": "label", "qid": "group", "weight": "weight"},
        names_slots=True,
        raw_ids=True,
    ),
    "mind": Definition("impressions", ("encoding",), _MIND),
    "multislot": Definition("multislot", ("encoding", "columns", "ins_id", "content"), raw_ids=True),
    "pairs": Definition("delimited", (*_TABLE, "columns"), _PAIRS),
    "parquet": Definition("parquet", ("may_lack",)),
    "slot": Definition("tagged", ("encoding", "order"), names_slots=True, raw_ids=True),
    "vw": Definition("tagged", ("encoding",), _VOWPAL_WABBIT, names_slots=True, raw_ids=True),
}
_ALIASES = {"libfm": "libsvm", "tsv": "csv", "json": "jsonl", "ndjson": "jsonl"}
_ALIASES |= {"delta": "parquet", "iceberg": "parquet"}  # a table shows its kind by itself
_FLAG = (True, False)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "decimal": (".", ","),
    "order": ("slot:id", "id:slot"),
    **dict.fromkeys(["header", "quoted", "ins_id", "content", "weighted"], _FLAG),
}


@dataclass(frozen=True)
class ReadOptions:
    """Tells a format's parser which columns are wanted, and how to treat the rows."""

    columns: tuple[str, ...] = ()  # known to be needed; they help to find a header
    optional: tuple[str, ...] = field(default=(), kw_only=True)  # columns that are read if they are there
    exact: tuple[str, ...] = field(default=(), kw_only=True)  # slots whose names must match exactly
    everything: bool = False  # whether the other columns are wanted too
    omissible: tuple[str, ...] = ()  # labels, which a file without a header may leave out
    elsewhere: tuple[str, ...] = ()  # columns that the file's folders give, if it lacks them
    scoring: bool = False  # whether rows are to be scored, in which case an empty row counts too
    max_bad_lines: int = 0
    unsplit: bool = False  # whether delimited text may be handed over as it is


@dataclass(frozen=True)
class Format:
    """A format's name and options. An option left at None is decided from each file."""

    name: str
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    quoted: bool | None = None
    columns: tuple[str, ...] | None = None
    order: str | None = None
    ins_id: bool | None = None
    content: bool | None = None
    weighted: bool | None = None
    may_lack: tuple[str, ...] | None = None  # columns that are missing values in a file without them

    @classmethod
    def of(cls, format: "str | Mapping[str, Any] | Format") -> "Format":
        """Makes a format from a mapping of `name` and options, a name, or text such as `csv,header=false`."""
        if isinstance(format, Format):
            return format
        options: dict[str, Any] = {"name": format} if isinstance(format, str) else dict(format)
        name, *pairs = re.split(r",(?=\w+=)", str(options.pop("name", "")))
        for pair in pairs:
            key, _, text = pair.partition("=")
            options[key] = {"true": True, "false": False}.get(text.lower(), text)
        name = _ALIASES.get(name.lower(), name.lower())
        if name not in FORMATS:
            raise DataError(f"format {name!r} is not one of {', '.join(FORMATS)}{suggestion(name, FORMATS)}")
        known = FORMATS[name].options
        options = {key: value for key, value in options.items() if value is not None}
        for key, value in options.items():
            if key not in known:
                raise DataError(f"format {name!r} has no option {key!r}{suggestion(key, known)}")
            options[key] = _checked_option(key, value)
        if name == "pairs" and not set(options.get("columns", ())) <= set(_PAIRS):
            raise DataError(f"the `columns` of pairs are among {', '.join(_PAIRS)}")
        if options.get("quoted") and len(options.get("delimiter", "").encode()) > 1:
            raise DataError("`quoted` needs a `delimiter` that is one ASCII character")
        return cls(name, **options)

    def to_json(self) -> dict[str, Any]:
        values = {option.name: getattr(self, option.name) for option in fields(self)}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items() if v is not None}

    @property
    def definition(self) -> Definition:
        return FORMATS[self.name]


def _checked_option(key: str, value: Any) -> Any:
    if key in ("columns", "may_lack"):
        names = tuple(value.split(",") if isinstance(value, str) else map(str, value))
        if len(set(names)) < len(names):
            raise DataError(f"the format's `{key}` names {max(names, key=names.count)!r} twice")
        return names
    if key == "delimiter":
        value = "\t" if value in ("tab", "\\t") else value
        if not (isinstance(value, str) and 0 < len(value) <= 8) or set(value) & set('"\r\n'):
            raise DataError(
                f"the format's `delimiter` is 1 to 8 characters, and no quote or line end, not {value!r}"
            )
    elif key == "encoding":
        try:
            "".encode(codecs.lookup(value).name)
        except (LookupError, TypeError):
            raise DataError(f"{value!r} is not a known text encoding") from None
    elif value not in _CHOICES[key]:
        raise DataError(f"the format's `{key}` is {' or '.join(map(repr, _CHOICES[key]))}, not {value!r}")
    return value
