"""Parses a cell as a time. This is the reference for the native core's times.h."""

import bisect
import functools
import math
import re
from datetime import UTC, datetime, timedelta, timezone
from decimal import MAX_PREC, Context, Decimal
from typing import Literal, NamedTuple, TypeAlias
from zoneinfo import ZoneInfo

from slotgraph.executor.data.tokens import NUMBER, cell_number

# In the order of the native core's TimePart.
Part: TypeAlias = Literal["minute", "hour", "weekday", "weekend", "day", "month", "year"]
ORDER = "order"  # the format of numbers that only put events in order, such as steps or serial numbers
UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9, ORDER: 1.0}
# Without a stated unit, a number is a Unix time only if some unit puts it from 1973 to 2099.
EARLIEST, LATEST = 1e8, 4.1e9

MAY_BE_TIME = r"^[ \t\r]*(\d{4}[-/]\d\d?[-/]\d|\d\d:\d\d:\d\d\.)"
_ISO = re.compile(
    r"(\d{4})([-/])(\d\d?)\2(\d\d?)"
    r"(?:[T ](\d\d?):(\d\d)(?::(\d\d)(?:\.(\d{1,9}))?)?(?: ?(Z|UTC|([-+])([01]\d)(?::?([0-5]\d))?))?)?",
    re.ASCII,
)
_PADDED = re.compile(r"\d{4}.\d\d.\d\d($|.\d\d:)")
_TIME_OF_DAY = re.compile(r"\d\d:\d\d:\d\d\.\d+", re.ASCII)
_EPOCH, _SPACE = datetime(1970, 1, 1, tzinfo=UTC), " \t\r"
_EXACT = Context(prec=MAX_PREC)
_DIRECTIVES = {"YYYY": "%Y", "YY": "%y", "MM": "%m", "DD": "%d", "HH": "%H", "SS": "%S"}


@functools.cache
def checked_format(format: str) -> str:
    """Validates a time format, and returns it as a unit or as a pattern for strptime.

    A pattern may also be spelt like YYMMDDHH, in which MM after HH is minutes.
    """
    if format in UNITS:
        return format
    pattern = format
    if "%" not in format:
        pattern = re.sub(r"(?i)(HH\W?)MM", r"\1%M", format)
        pattern = re.sub("(?i)" + "|".join(_DIRECTIVES), lambda part: _DIRECTIVES[part[0].upper()], pattern)
    try:
        example = datetime(2001, 2, 3, 4, 5, 6, tzinfo=UTC)
        if "%" in pattern and datetime.strptime(example.strftime(pattern), pattern):
            return pattern
    except (ValueError, re.error):
        pass
    raise ValueError(
        f"{format!r} is not one of {', '.join(UNITS)}, or a pattern such as YYMMDDHH or %d.%m.%Y %H:%M"
    )


def _iso(text: str) -> tuple[datetime, int] | None:
    """Parses ISO 8601 into a datetime of whole seconds, with its offset if any, and the nanoseconds."""
    if not (match := _ISO.fullmatch(text)):
        return None
    year, _, *fields, fraction, zone, sign, hours, minutes = match.groups("")
    offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0)) * (-1 if sign == "-" else 1)
    try:
        month, day, hour, minute, second = (int(field or 0) for field in fields)
        time = datetime(
            int(year), month, day, hour, minute, second, tzinfo=timezone(offset) if zone else None
        )
    except ValueError:
        return None
    return time, int(fraction.ljust(9, "0"))


def _seconds(time: datetime) -> int:
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // timedelta(seconds=1)


def one_spelling(cell: str) -> str:
    """Returns one canonical text for a date or a time, however it was printed.

    Other cells stay as they are.
    """
    text = cell.strip(_SPACE)
    if _PADDED.match(text) and (found := _iso(text)):
        return f"@{_seconds(found[0])}.{found[1]}"
    return text.rstrip("0").removesuffix(".") if _TIME_OF_DAY.fullmatch(text) else cell


def _by_pattern(text: str, pattern: str) -> tuple[datetime, int] | None:
    # As a number, YYMMDDHH loses its leading zero, and may gain a point.
    if re.fullmatch(r"(%[YymdHMS])+", pattern) and re.fullmatch(r"\d+(\.0*)?", text):
        text = text.partition(".")[0]
        text = text.zfill(min(width := len(pattern) + 2 * pattern.count("Y"), len(text) + 1))
        if len(text) != width:
            return None
    try:
        return (time := datetime.strptime(text, pattern)), 1000 * time.microsecond
    except ValueError:
        return None


class Moment(NamedTuple):
    """A time as parsed from a cell."""

    seconds: float  # since 1970
    offset: timedelta | None  # from UTC. A local time has none, and Unix time has 0
    nanoseconds: int  # past the whole second, exactly. They order the times that float64 rounds alike


def read_moment(cell: str, format: str | None) -> Moment | None:
    """Reads a time in this format, or return None. One without an offset is taken as it is written."""
    text = cell.strip(_SPACE)
    pattern = format and checked_format(format)
    found = _by_pattern(text, pattern) if pattern and pattern not in UNITS else None
    if found := found or _iso(text):
        time, fraction = found
        seconds, offset = _seconds(time) + fraction / 1e9, time.utcoffset()
        nanoseconds = _seconds(time) * 10**9 + fraction
    else:
        number, status = cell_number(text.encode())
        fitting = [unit for unit in UNITS.values() if EARLIEST * unit <= number < LATEST * unit]
        unit = UNITS.get(pattern) if pattern else next(iter(fitting), None)
        if status != NUMBER or unit is None:
            return None
        seconds, offset = number / unit, timedelta(0)
        exact = Decimal(number if text.isalpha() else text)  # true and false are numbers too
        nanoseconds = math.floor(_EXACT.multiply(exact, int(1e9 / unit)))
        if format != ORDER and not -6e10 < seconds < 2.5e11:  # the years 68 to 9892
            return None
    return Moment(seconds, offset, nanoseconds - math.floor(seconds) * 10**9)


def _clamped(seconds: float, margin: int = 0) -> datetime:
    """Returns the nearest time that Python can hold. An offset may take 9999-12-31 past the last."""
    first, last = -62_135_596_800 + margin, 253_402_300_799 - margin
    return _EPOCH + timedelta(seconds=min(max(seconds // 1, first), last))


def read_time(cell: str, format: str | None, zone: str | None = None) -> float | None:
    """Returns the seconds since 1970 by the clock of UTC, or of `zone`. A local time stays as it is."""
    if (moment := read_moment(cell, format)) is None:
        return None
    if not zone or moment.offset is None:
        return moment.seconds
    offset = _clamped(moment.seconds, margin=86400).astimezone(ZoneInfo(zone)).utcoffset()
    return moment.seconds + offset.total_seconds() if offset else moment.seconds


class ZoneTable(NamedTuple):
    """A time zone's offsets from UTC, and the times at which one gives way to the next, in seconds."""

    changes: list[int]
    offsets: list[float]


@functools.cache
def zone_table(name: str) -> ZoneTable:
    """Lists a zone's offsets up to the year 2500, for the native core. Its last 400 years then repeat."""
    zone = ZoneInfo(name)

    def offset(seconds: int) -> float:
        return (datetime.fromtimestamp(seconds, zone).utcoffset() or timedelta()).total_seconds()

    step = 3 * 86400  # no zone has kept an offset for a shorter time
    start, stop = (_seconds(datetime(year, 1, 1)) for year in (1840, 2500))
    table = ZoneTable([], [offset(start)])
    for first in range(start, stop, step):
        if (later := offset(first + step)) != table.offsets[-1]:
            gap = bisect.bisect(
                range(first, first + step), False, key=lambda at: offset(at) != table.offsets[-1]
            )
            table.changes.append(first + gap)
            table.offsets.append(later)
    return table


def part_of(seconds: float, part: Part) -> int:
    """Returns one part of a time, such as its hour. Monday is weekday 0."""
    time = _clamped(seconds)
    return (
        {"weekday": time.weekday(), "weekend": int(time.weekday() >= 5)}.get(part, 0)
        if "week" in part
        else getattr(time, part)
    )
