"""Infers a column's kind of feature from its values."""

import re
from typing import Any

import numpy as np
import pyarrow.compute as pc

from slotgraph.executor.data.features.plan.cells import ENCLOSED, UNSPACED, Cells, keys_of, to_numpy
from slotgraph.executor.data.features.plan.times import EARLIEST, MAY_BE_TIME, ORDER, read_time
from slotgraph.executor.data.tokens import MISSING, NUMBER, OTHER
from slotgraph.executor.distributed.process_group import notice
from slotgraph.graph.errors import DataError

Described = dict[str, Any]  # a feature's options, without its name

BUCKETS = 16
NUMERIC: Described = {"kind": "numeric", "buckets": BUCKETS}
CATEGORICAL: Described = {"kind": "categorical"}

_ID_NAME = re.compile(r"(?i:(?:^|[\W_])(?:[a-z]|user|item|ad)?(?:id|code|zip|hash)s?$)|[a-z]I[Dd]s?$")
_AMOUNT_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:count|cnt|num|total|qty|quantity|amount|price|age|distance|duration|length)$)"
    r"|(?i:^(?:n|num|count|total)_)|[a-z]Count$|^num[A-Z]"
)
_PLURAL_NAME = re.compile(r"(?i)[a-z]{2}[^\W\d_sui]s$")
_TIME_NAME = re.compile(r"(?i:time(?:_?stamp)?|(?:^|[\W_])(?:ts|date|at|epoch))(?:_?(?i:ms|s))?$")
_FORMATTED_AMOUNT = (
    r"^\s*-?([1-9]\d{0,2}(,\d{3})+|\p{Sc} ?\d[\d,.]*|\d[\d,]*[.,]\d+ ?(%|\p{Sc}|\pL{1,4}))\s*$"
)
_MIXED = r"(?i)\d[a-df-z]|[a-df-z]\d"  # 1e5 is a number
_GROUPED = r"^\s*-?[1-9]\d{0,2}([,\p{Zs}]\d{3})+\s*$"
_WEIGHTED_ITEM = r"^\s*[^:]+:-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
_LOCAL_DATE = re.compile(r"\s*(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ](\d\d?|\w{3})[-/. ]\d\d|\w{3} \d\d?, \d{4})")
_DATES = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
)
_TIMES_OF_DAY = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_COMPACT_TIMES = ("YYYYMMDD", "YYYYMMDDHHMM", "YYYYMMDDHHMMSS")
_PEEKED_ROWS = 1000
_SEPARATORS = "|^;, "
_LARGE_WEIGHT, _DAY = 1000, 86400


def readings(cells: Cells, labels: np.ndarray | None) -> list[Described]:
    """Returns a column's kind of feature, or two kinds for numbers that may be amounts or codes.

    `labels` are the labels of the same rows, if known.
    """
    found = _readings(cells, labels)
    is_only_numeric = found == [NUMERIC] and cells.offsets is None
    return [NUMERIC, CATEGORICAL] if is_only_numeric and _spellings_differ(cells) else found


def _spellings_differ(cells: Cells) -> bool:
    """Returns whether numbers that repeat are written in two ways, as the versions 2.1 and 2.10 are."""
    distinct = Cells(cells.rows, cells.name, cells.strings().unique())
    if 2 * len(distinct.values) > len(cells.values):
        return False
    is_number = distinct.try_numbers()[1] == NUMBER
    keys, by_value = (distinct.try_keys(by_value=each)[0][is_number] for each in (False, True))
    return len(np.unique(keys)) > len(np.unique(by_value))


def _readings(cells: Cells, labels: np.ndarray | None) -> list[Described]:
    if cells.offsets is not None:
        return [_describe_lists(cells)]
    if _are_plain_codes(cells):
        return [CATEGORICAL]
    if _are_plain_fractions(cells):
        return [NUMERIC]
    compact = compact_time_format(cells)
    if compact and (_TIME_NAME.search(cells.name) or ("HH" in compact and not _ID_NAME.search(cells.name))):
        return [describe_time(cells, compact)]
    if _is_time(cells):
        return [describe_time(cells, None)]
    if formats := _date_formats(cells):
        return [describe_time(cells, formats[0]) if len(formats) == 1 else _undecided_dates(cells, formats)]
    values, status = cells.try_amounts()
    if word := _word_among_numbers(cells, values, status):
        first, *others = readings(cells.without(keys_of([word], cells.rows.rules)), labels)
        if first["kind"] == "numeric":
            return [first | {"missing": [word]}, *others]
    numbers = values[status == NUMBER]
    # A few words among fractions are mistakes to report, not a reason to make categories of them all.
    if np.any(numbers != np.floor(numbers)) and np.sum(status == OTHER) <= 0.05 * len(numbers):
        return [NUMERIC]
    if np.any(status == OTHER):
        return [NUMERIC if _is_formatted_amount(cells, status) else _describe_strings(cells)]
    finite = (status == NUMBER) & np.isfinite(values)
    if not finite.any() or _ID_NAME.search(cells.name) or np.abs(values[finite]).max() >= 2**40:
        return [_describe_strings(cells)]
    values, labels = values[finite], None if labels is None else labels[finite]
    found = _whole_number_readings(values, labels)
    return _repeated_amount_readings(cells.name, values, labels) if found == [CATEGORICAL] else found


def _word_among_numbers(cells: Cells, values: np.ndarray, status: np.ndarray) -> str | None:
    """Returns the word, such as TBD, that a column of many numbers repeats where it has no number."""
    odd = pc.ascii_trim_whitespace(cells.strings().filter(status == OTHER))
    if len(odd) < 3 or len(odd.unique()) > 1 or len(np.unique(values[status == NUMBER])) < BUCKETS:
        return None
    word = str(odd[0].as_py())
    return None if re.search(r"\d", word) else word


def _repeated_amount_readings(name: str, values: np.ndarray, labels: np.ndarray | None) -> list[Described]:
    """Returns the kinds for whole numbers that repeat as codes do, but may be amounts, such as views."""
    distinct, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) < BUCKETS:
        return [CATEGORICAL]
    # Sizes spread over several orders of magnitude, while codes are handed out evenly.
    middle, high, highest = np.quantile(np.abs(distinct), [0.5, 0.9, 0.99])
    has_long_tail = len(distinct) >= 50 and high >= 4 * middle and highest >= 8 * middle
    # Small counts get steadily rarer as they rise.
    steps = np.diff(np.log2(counts))[counts[1:] + counts[:-1] >= 30]
    thins_out = distinct[0] <= 1 and len(steps) >= 5 and np.mean(steps < 0) >= 0.7 and steps.sum() < -4
    # Numbers under a plural, such as `episodes`, count those things, unless they are spread as evenly as ids.
    is_named_so = _AMOUNT_NAME.search(name) or (_PLURAL_NAME.search(name) and middle <= 0.3 * highest)
    if not (is_named_so or has_long_tail or thins_out or _order_matters(places, counts, labels)):
        return [CATEGORICAL]
    is_clear = has_long_tail and labels is not None and len(distinct) > 8 * BUCKETS
    if is_clear and not _values_matter(values, places, counts, labels, len(values)):
        return [NUMERIC]
    return [NUMERIC, CATEGORICAL]


def _order_matters(places: np.ndarray, counts: np.ndarray, labels: np.ndarray | None) -> bool:
    """Returns whether neighbouring values have similar labels, as those of amounts do."""
    if labels is None:
        return False
    signs = np.sign(np.bincount(places, labels) / counts - labels.mean())[counts >= 5]
    if len(signs) < BUCKETS:
        return False
    signs -= signs.mean()
    return bool(signs[1:] @ signs[:-1] > (signs @ signs) * max(0.4, 4 / np.sqrt(len(signs))))


def _are_plain_codes(cells: Cells) -> bool:
    """Returns whether values mix letters and digits, and nothing else. Such ids skip the slower checks."""
    text = cells.strings()
    is_plain = to_numpy(pc.ascii_is_alnum(text)) | (to_numpy(pc.binary_length(text)) == 0)
    return bool(is_plain.all() and pc.any(pc.match_substring_regex(text[:_PEEKED_ROWS], _MIXED)).as_py())


def _are_plain_fractions(cells: Cells) -> bool:
    """Returns whether values are numbers, not all whole, and no times. They skip the slower checks too."""
    values, status = cells.try_numbers()
    numbers = values[status == NUMBER]
    is_plain = np.any(numbers != np.floor(numbers)) and not np.any(status == OTHER)
    return bool(is_plain and not _TIME_NAME.search(cells.name))


def _whole_number_readings(values: np.ndarray, labels: np.ndarray | None) -> list[Described]:
    distinct, places, counts = np.unique(values.astype(np.int64), return_inverse=True, return_counts=True)
    # If nearly every value is common, each can have its own embedding, and buckets would only lose detail.
    if counts[counts < 5].sum() <= 0.005 * len(values):
        return [CATEGORICAL]
    # Neighbouring amounts are about equally common, while neighbouring codes are unrelated.
    steps = np.abs(np.diff(np.log2(counts)))[counts[1:] + counts[:-1] >= 30]
    if len(steps) >= 20 and np.median(steps) >= 1:
        return [CATEGORICAL]
    # Two amounts are adjacent about as often as they are equal. Scattered codes are only ever equal.
    gaps = np.diff(distinct)
    adjacent = gaps == np.gcd.reduce(gaps)
    equal, neighbours = (counts * (counts - 1)).sum(), (counts[1:] * counts[:-1])[adjacent].sum()
    if equal >= 200 and neighbours < 0.25 * equal:
        is_round = np.bincount(distinct % 10).max() > 0.3 * len(distinct)  # as prices are
        return [NUMERIC, CATEGORICAL] if is_round or counts.max() > 0.1 * len(values) else [CATEGORICAL]
    low, middle, high = np.quantile(values, [0.01, 0.5, 0.99])
    is_like_a_count = middle - low <= 0.15 * (high - low) and low <= 0.15 * high
    if equal < 20 and len(values) < 1000:  # too few rows to learn anything of a single value
        return [NUMERIC]
    return (
        [NUMERIC]
        if is_like_a_count and not _values_matter(values, places, counts, labels)
        else [NUMERIC, CATEGORICAL]
    )


def _values_matter(
    values: np.ndarray, places: np.ndarray, counts: np.ndarray, labels: np.ndarray | None, most_rows: int = 50
) -> bool:
    """Returns whether rows with exactly the same value have labels more alike than their bucket explains."""
    if labels is None:
        return False
    buckets = np.searchsorted(np.quantile(values, np.arange(1, 4 * BUCKETS) / (4 * BUCKETS)), values)
    residuals = labels - (np.bincount(buckets, labels) / np.bincount(buckets).clip(1))[buckets]
    rare = (counts > 1) & (counts <= most_rows)
    products = (np.bincount(places, residuals) ** 2 - np.bincount(places, residuals**2))[rare].sum() / 2
    pairs = (counts * (counts - 1))[rare].sum() / 2
    return bool(products > residuals.var() * max(4 * np.sqrt(pairs), 0.02 * pairs))


def _is_time(cells: Cells) -> bool:
    if _TIME_NAME.search(cells.name):
        values, status = cells.try_numbers()
        if np.any(status == NUMBER) and values[status == NUMBER].min() >= 5 * EARLIEST:
            return not cells.try_times(None)[1].any() and not _is_compact(cells, "YYYYMMDDHH")
    looks_so = to_numpy(pc.match_substring_regex(cells.strings(), MAY_BE_TIME))
    if not looks_so.any():
        return False
    seconds, is_other = cells.try_times(None)
    return bool(is_other.sum() <= 0.05 * np.sum(looks_so & ~np.isnan(seconds)))


def _date_formats(cells: Cells) -> list[str]:
    """Returns the common local date formats that fit every value."""
    text = cells.strings()
    if not any(_LOCAL_DATE.match(cell) for cell in text[:_PEEKED_ROWS].unique().to_pylist()):
        return []
    values = text.filter(cells.try_keys()[1] != MISSING).unique().to_pylist()
    formats = (date + time for date in _DATES for time in _TIMES_OF_DAY)
    return [format for format in formats if all(read_time(value, format) is not None for value in values)]


def _undecided_dates(cells: Cells, formats: list[str]) -> Described:
    notice(
        f"{cells.rows.describe(cells.name)} holds dates that could be {' or '.join(formats)}, so each is "
        "taken for a category; for hours and weekdays, give --time with --time-format"
    )
    return CATEGORICAL


def _is_compact(cells: Cells, format: str) -> bool:
    """Returns whether all the values are times of this century or the last, in a format of only digits."""
    text = cells.strings().filter(cells.try_numbers()[1] != MISSING)
    looks_so = pc.match_substring_regex(text, rf"^\s*(19|20)\d{{{len(format) - 2}}}(\.0)?\s*$")
    if not pc.all(looks_so).as_py():
        return False
    return all(read_time(cell, format) is not None for cell in text.unique()[:_PEEKED_ROWS].to_pylist())


def compact_time_format(cells: Cells) -> str | None:
    """Returns the format of times such as 20240307 or 20240307235900, if the column holds those."""
    return next((format for format in _COMPACT_TIMES if _is_compact(cells, format)), None)


def event_time_format(cells: Cells) -> str | None:
    """Returns the format of a column that orders events, or None if it needs none."""
    holds_plain_numbers = np.any(cells.try_times(None)[1] & (cells.try_numbers()[1] == NUMBER))
    return compact_time_format(cells) or (ORDER if holds_plain_numbers else None)


def describe_time(cells: Cells, format: str | None) -> Described:
    """Describes a time feature, with the parts that vary in the data.

    Month and year are left out of a short log, where later rows would have unseen ones.
    """
    if format is None and _is_compact(cells, "YYYYMMDDHH"):  # 2024030723 is also a Unix time, in 2034
        raise DataError(
            f"{cells.rows.describe(cells.name)} could be Unix seconds or YYYYMMDDHH; "
            "state its format, s or YYYYMMDDHH (--time-format)"
        )
    seconds = cells.try_times(format)[0]
    seconds = seconds[~np.isnan(seconds)]
    days = np.ptp(seconds) / _DAY if len(seconds) else 0
    wanted = {"hour": np.any(seconds % _DAY), "weekday": True, "month": days > 365, "year": days > 1000}
    return {
        "kind": "time",
        "parts": [part for part, is_wanted in wanted.items() if is_wanted],
        "format": format,
    }


def describe_weighted(weights: Cells) -> Described:
    """Describes a weighted sequence.

    Large weights are log-scaled, or their embeddings would swamp the model.
    """
    is_large = np.abs(weights.try_numbers()[0]).max(initial=0) > _LARGE_WEIGHT
    return {"kind": "sequence", "log_weights": True if is_large else None}


def _are_weighted(items: Cells) -> bool:
    """Returns whether the items are weighted, as in tag:0.5.

    Some weight must have a fraction: whole numbers after a colon could be part of a name or a time of day.
    """
    text = items.strings().filter(items.try_keys()[1] != MISSING)
    if not len(text) or not pc.all(pc.match_substring_regex(text, _WEIGHTED_ITEM)).as_py():
        return False
    return bool(pc.any(pc.match_substring_regex(text, r":-?\d*\.\d")).as_py())


def _describe_lists(cells: Cells, separator: str = " ") -> Described:
    """Describes a column of lists: ids are a sequence, and a fixed count of reals is a dense vector."""
    if _are_weighted(cells):
        return describe_weighted(cells.weighted_items(":")[1]) | {
            "separator": separator,
            "weight_separator": ":",
        }
    is_real = (cells.try_keys()[1] == OTHER) & (cells.try_numbers()[1] == NUMBER)
    is_real &= to_numpy(pc.match_substring_regex(cells.strings(), r"[.-]"))
    widths = np.unique(cells.lengths[cells.lengths > 0])
    if not is_real.any() or len(widths) != 1:
        return {"kind": "sequence", "separator": separator}
    if widths[0] == 1:
        return NUMERIC
    return {"kind": "numeric", "standardize": True, "width": int(widths[0]), "separator": separator}


def _is_formatted_amount(cells: Cells, status: np.ndarray) -> bool:
    """Returns whether the values are amounts such as $4.50 or 12,345.

    Those are useless as categories. Read as numbers, they raise an error that says what to do.
    """
    odd = cells.strings().filter(status == OTHER)
    distinct = odd.unique()
    # 12 345 could be a list of ids, but 12 005 hardly, where no first id starts with a zero.
    is_grouped = pc.all(pc.match_substring_regex(distinct, _GROUPED)).as_py()
    if is_grouped and pc.any(pc.match_substring_regex(distinct, r"\D0")).as_py():
        return True
    is_amount = pc.match_substring_regex(distinct, _FORMATTED_AMOUNT)
    return len(distinct) > max(10, len(odd) / 10) and bool(pc.all(is_amount).as_py())


def _describe_strings(cells: Cells) -> Described:
    text = pc.ascii_trim_whitespace(cells.strings().filter(cells.try_keys()[1] != MISSING))
    values = text.unique()
    if not pc.any(pc.match_substring_regex(values, rf"[{_SEPARATORS}\[]|[^[:ascii:]]")).as_py():
        return CATEGORICAL

    def mean_count(pattern: str) -> float:
        return float(pc.mean(pc.count_substring_regex(text, pattern)).as_py() or 0)

    if mean_count(r"(?s)^\[.*\]$") > 0.9 or (mean_count(ENCLOSED) > 0.9 and mean_count(",")):
        return _describe_lists(cells.split(" "))
    # A list's cells recombine a few items, which may have several words. The clauses of prose seldom repeat.
    for separator in _SEPARATORS.strip():
        if mean_count(re.escape(separator)) >= 0.5:
            pieces = pc.ascii_trim_whitespace(pc.split_pattern(values, separator).flatten())
            if len(pieces.unique()) < min(0.5 * len(values), 0.2 * len(pieces)):
                return _describe_lists(cells.split(separator), separator)
    # Prose has several words and seldom repeats; a long label repeats.
    words = mean_count(r"\pL[.,]? \pL") + mean_count(UNSPACED) / 2
    if words >= 2 and mean_count(r"[|^]") < 0.5 and (len(values) > 0.2 * len(text) or len(values) > 500):
        return {"kind": "text"}
    for separator in _SEPARATORS:
        has_several = pc.match_substring(text, separator)
        if not (count := pc.sum(has_several).as_py()):
            continue
        items = cells.split(separator)
        # Where lists are rare, the sign is that their items also occur alone in other rows.
        pieces = pc.split_pattern(text.filter(has_several).unique(), separator).flatten()
        stand_alone = pc.mean(pc.is_in(pc.ascii_trim_whitespace(pieces), values)).as_py() > 0.8
        all_numbers = not np.any(items.try_numbers()[1] == OTHER)
        recombined = len(items.values.unique()) < len(values) and (separator != " " or len(values) > 100)
        is_common = count > 0.02 * len(text) and (separator in "|^" or all_numbers or recombined)
        if is_common or (stand_alone and (separator != " " or all_numbers)) or _are_weighted(items):
            return _describe_lists(items, separator)
    return CATEGORICAL
