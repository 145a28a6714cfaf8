"""Reads a raw column of any Arrow type as keys, numbers or text, and refuses the rows that aren't."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slotgraph.executor.data import tokens
from slotgraph.executor.data.arrow_columns import is_list
from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.data.features.plan import times
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.formats.format import Format
from slotgraph.executor.data.rows import TABLE_ORIGIN, RawRows, Rules
from slotgraph.executor.data.tokens import MISSING, NUMBER, OTHER, quoted
from slotgraph.graph.errors import DataError

MISSING_KEY = np.uint64(tokens.hash_text(b""))

# Scripts written without spaces, where each character is a token.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_UNIT = "\x1f"  # ASCII's unit separator
_MAY_BE_GROUPED = r"[ ',]|[^[:ascii:]]"
_INFINITE = r"(?i)^[ \t\r]*[-+]?inf(inity)?[ \t\r]*$"
_NO_NUMBER = r"(?i)^[ \t\r]*(--?|\?|–|—|unknown|missing|undefined|none|null|nil|n/?a|nan)[ \t\r]*$"  # noqa: RUF001
TRUTH_WORD = r"(?i)^[ \t\r]*(true|false)[ \t\r]*$"
# An array as SQL databases print it, or a set or a tuple as Python does; and one of their items.
ENCLOSED = r"(?s)^(\{.*\}|\([^()]*,[^()]*\)|(set)?\(\))$"
_ENCLOSED_ITEM = re.compile(
    r"""\s*+(?!\Z)(?:"((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|([^,]*+))\s*+(?:,|\Z)""", re.ASCII | re.DOTALL
)
_INVISIBLE = str.maketrans(dict.fromkeys("\xa0\u2007\u202f", " ") | dict.fromkeys("\ufeff\u200b", ""))
_COMMA_NUMBER = r"^\s*[-+]?(\d*,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d+)?)([eE][-+]?\d+)?\s*$"


def to_numpy(array: Any) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def amount_dtype(version: int) -> np.dtype:
    return np.dtype(np.float32 if version == 1 else np.float64)


def has_null_words(format: Format | None) -> bool:
    """Returns whether files of this format need words such as NA for missing values, having no nulls."""
    return format is not None and format.definition.module not in ("parquet", "json_lines")


def each_distinct(text: Any, change: Callable[[str], Any], type: Any = None) -> Any:
    coded = text.dictionary_encode()
    return pa.array(map(change, coded.dictionary.to_pylist()), type or pa.large_string()).take(coded.indices)


def _changed(text: Any, pattern: str, change: Callable[[str], str]) -> Any:
    """Applies `change` to the cells that match `pattern`, so the others never pass through Python."""
    chosen = pc.match_substring_regex(text, pattern)
    if not pc.any(chosen).as_py():
        return text
    return pc.replace_with_mask(text, chosen, each_distinct(text.filter(chosen), change))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE))


def text_of_scalar(value: object) -> str:
    """Returns a value from a spec as the text of a cell that would hold it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def keys_of(values: Iterable[object], rules: Rules, column: str = "", *, by_value: bool = False) -> list[int]:
    """Returns the keys that values from a spec would have in a column."""
    texts = list(map(text_of_scalar, values))
    rows = RawRows({}, len(texts), TABLE_ORIGIN, rules=rules)
    return Cells(rows, column, pa.array(texts)).try_keys(by_value=by_value)[0].tolist() if texts else []


@dataclass(frozen=True)
class Cells:
    """A column's values, flat. With `offsets`, row i holds `values[offsets[i]:offsets[i + 1]]`."""

    rows: RawRows
    name: str
    values: Any
    offsets: np.ndarray | None = None

    @classmethod
    def of(cls, rows: RawRows, name: str) -> Self:
        cells = cls(rows, name, rows.column(name))
        return cells._flattened(cells.values) if is_list(cells.values) else cells

    def _flattened(self, lists: Any) -> Self:
        lengths = to_numpy(pc.list_value_length(lists).fill_null(0))
        offsets = Ragged.from_lengths(np.empty(0), lengths).offsets
        if self.offsets is not None:
            offsets = offsets[self.offsets]
        cells = replace(self, values=lists.flatten(), offsets=offsets)
        limit = chunks.MAX_EXAMPLE_VALUES
        if offsets[-1] > limit:
            cells.refuse_lengths(cells.lengths > limit, f"over the limit of {limit:,} in an example")
        return cells

    @property
    def lengths(self) -> np.ndarray:
        return np.ones(self.rows.size, np.int64) if self.offsets is None else np.diff(self.offsets)

    @property
    def _has_decimal_comma(self) -> bool:
        return self.rows.decimal_comma and self.name not in self.rows.joined

    @property
    def _has_null_words(self) -> bool:
        """Returns whether words such as NA are missing values.

        A side table's became nulls when it was read.
        """
        rules = self.rows.rules
        return rules.version < 3 or (rules.null_words and self.name not in self.rows.joined)

    @property
    def notation(self) -> str | None:
        return self.rows.rules.notations.get(self.name)

    def strings(self) -> Any:
        """Returns the values as text. From version 2, accents are composed and unusual spaces made plain."""
        text = self.as_written()
        is_plain = self.rows.rules.version == 1 or pc.all(pc.string_is_ascii(text)).as_py() is not False
        return text if is_plain else _changed(text, r"[^[:ascii:]]", _composed)

    def without_missing(self) -> Self:
        """Returns the cells with null for each value that the spec lists as missing."""
        return self.without(self.rows.rules.missing)

    def without(self, keys: Sequence[int], *, by_value: bool = False) -> Self:
        """Returns the cells with null for each value that has one of these keys."""
        if not keys:
            return self
        listed = np.isin(self.try_keys(by_value=by_value)[0], np.array(keys, np.uint64))
        return replace(self, values=self.values.take(pa.array(np.arange(len(listed)), mask=listed)))

    def as_written(self) -> Any:
        try:
            values = (
                self.values.dictionary_decode() if pa.types.is_dictionary(self.values.type) else self.values
            )
            values = values.cast(pa.large_string())
        except pa.ArrowException:
            where = f"{self.rows.origin.where(0)}: " if self.rows.size else ""
            raise DataError(
                f"{where}{self.rows.describe(self.name)} holds {self.values.type}, "
                "not text, numbers or lists of them"
            ) from None
        values = values.fill_null("") if values.null_count else values
        if self.rows.rules.version > 2 and pa.types.is_floating(self.values.type):
            values = _changed(values, r"e|^-?0\.0000|^-0$|nan", _as_python_prints)
        return values

    def single(self) -> Self:
        """Returns one value for each row. An empty list is a missing value, and a longer one is refused."""
        if self.offsets is None:
            return self
        lengths = self.lengths
        self.refuse_lengths(lengths > 1, "where one is expected")
        firsts = pa.array(self.offsets[:-1], mask=lengths == 0)
        return replace(self, values=self.values.take(firsts), offsets=None)

    def split(self, separator: str) -> Self:
        """Splits each row's text into a list. Printed lists, such as [1, 2], are recognised too."""
        if self.offsets is not None:
            return self
        if pa.types.is_integer(self.values.type) or pa.types.is_floating(self.values.type):
            return replace(self, offsets=np.arange(self.rows.size + 1))
        text = pc.ascii_trim_whitespace(self.strings())
        is_enclosed = self.rows.rules.version > 2 and pc.any(pc.match_substring_regex(text, ENCLOSED)).as_py()
        if is_enclosed or pc.any(pc.starts_with(text, "[")).as_py():
            separated = _with_unit_separators(text, separator)
            if is_enclosed:
                enclosed = pc.match_substring_regex(text, ENCLOSED)
                separated = pc.if_else(enclosed, _changed(text, ENCLOSED, _enclosed_items), separated)
            text, separator = separated, _UNIT
        text = pc.if_else(pc.equal(text, ""), None, text)
        lists = pc.ascii_split_whitespace(text) if separator == " " else pc.split_pattern(text, separator)
        return self._flattened(lists)

    def weighted_items(self, separator: str) -> tuple[Self, Self]:
        """Splits items such as tag:0.5 at their last separator into values and weights, by default 1."""
        text = self.strings()
        unweighted = pc.binary_join_element_wise(
            text, pa.scalar("1", text.type), pa.scalar(separator, text.type)
        )
        text = pc.if_else(pc.match_substring(text, separator), text, unweighted)
        halves = pc.split_pattern(text, separator, max_splits=1, reverse=True)
        return replace(self, values=pc.list_element(halves, 0)), replace(
            self, values=pc.list_element(halves, 1)
        )

    def words(self) -> Self:
        """Tokenises text into lower-case runs of letters and digits, or characters in unspaced scripts."""
        text = self.strings()
        if self._has_null_words:
            text = pc.if_else(self._read(tokens.cell_keys, text)[1] == MISSING, "", text)
        if pc.all(pc.string_is_ascii(text)).as_py() is False:
            text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKD"), rf"{UNSPACED}\pM*", r" \0 ")
        text = pc.ascii_trim_whitespace(
            pc.replace_substring_regex(pc.utf8_lower(text), r"[^\pL\pN\pM]+", " ")
        )
        return self._flattened(pc.ascii_split_whitespace(pc.if_else(pc.equal(text, ""), None, text)))

    def with_points(self, text: Any) -> Any:
        """Rewrites numbers with a decimal comma, such as 1.234,5, as 1234.5, if the file uses those."""
        if not self._has_decimal_comma:
            return text
        pointed = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
        return pc.if_else(pc.match_substring_regex(text, _COMMA_NUMBER), pointed, text)

    def _read(
        self, read: Callable[..., tuple[np.ndarray, np.ndarray]], text: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        text = self.with_points(text)
        if not len(text):
            return read(np.empty(0, np.uint8), np.zeros(1, np.int64))
        _, offsets, data = text.buffers()
        offsets = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
        return read(np.frombuffer(data or b"", np.uint8), offsets)

    def try_keys(self, *, by_value: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Returns each value's key, and its status as in `tokens.written_key`.

        With `by_value`, and before version 3, all spellings of a number have one key: `tokens.cell_key`.
        """
        values, version = self.values, self.rows.rules.version
        all_integers = pa.types.is_integer(values.type) and not values.null_count
        if all_integers and to_numpy(values).min(initial=0) >= 0:
            return to_numpy(values).astype(np.uint64), np.full(len(values), NUMBER, np.uint8)
        text = self.strings()
        text = _changed(text, times.MAY_BE_TIME, times.one_spelling) if version > 1 else text
        keys, status = self._read(tokens.cell_keys, text)
        if version > 2 and not by_value:
            is_text = (status != MISSING) | (not self._has_null_words)
            if self.notation == "boolean":
                is_text &= ~to_numpy(pc.match_substring_regex(text, TRUTH_WORD))
            keys, status = (
                np.where(is_text, written, other)
                for written, other in zip(self._read(tokens.written_keys, text), (keys, status), strict=True)
            )
        keys[status == MISSING] = MISSING_KEY
        return keys, status

    def keys(self, *, ids_only: bool = False, by_value: bool = False) -> np.ndarray:
        """Returns each value's key, or MISSING_KEY. With `ids_only` or in slots, only ids are accepted."""
        if pa.types.is_floating(self.values.type):
            numbers = to_numpy(self.values)
            rounded = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
            self.refuse(
                rounded, f"is an id that {numbers.dtype} may have rounded; keep ids as integers or text"
            )
        keys, status = self.try_keys(by_value=by_value or ids_only)
        if self.rows.slots and not ids_only:
            status = self.try_keys(by_value=True)[1]
        if ids_only or self.rows.slots:
            self.refuse(status == OTHER, lambda token: _why_not(tokens.read_whole, token))
        return keys

    def try_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each value as float64, and its status as in `tokens.cell_number`."""
        if not (pa.types.is_integer(self.values.type) or pa.types.is_floating(self.values.type)):
            numbers, status = self._read(tokens.cell_numbers, self.strings())
            odd = np.flatnonzero(status == OTHER)
            if len(odd) and pc.any(pc.match_substring_regex(self.strings(), _MAY_BE_GROUPED)).as_py():
                numbers[odd], status[odd] = self._read(tokens.cell_numbers, self._ungrouped(odd))
            return numbers, status
        numbers = to_numpy(self.values).astype(np.float64)
        with np.errstate(over="ignore"):
            overflows = np.isinf(numbers.astype(np.float32))
        status = np.where(np.isnan(numbers), MISSING, np.where(overflows, OTHER, NUMBER))
        return np.where(status == NUMBER, numbers, 0), status

    def _ungrouped(self, at: np.ndarray) -> Any:
        """Strips thousands separators, as in 1,234.5, from the values at `at`, where that is unambiguous."""
        text = pc.replace_substring(pc.utf8_normalize(self.strings().take(at), "NFKC"), "\N{MINUS SIGN}", "-")
        marks, point = ("[ ']", ",") if self._has_decimal_comma else ("[ ',]", r"\.")
        is_settled = self._has_decimal_comma or bool(self.rows.format and self.rows.format.decimal)
        grouped = rf"^\s*[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+({point}\d+){'?' if is_settled else ''}\s*$"
        plain = pc.replace_substring_regex(text, marks, "")
        return pc.if_else(pc.match_substring_regex(text, grouped), plain, text)

    def try_amounts(self) -> tuple[np.ndarray, np.ndarray]:
        """Reads numbers like `try_numbers`, but also infinity, and a dash or `unknown` as missing."""
        if self.rows.rules.version == 1:
            return self.try_numbers()
        # A float32 stands for the shortest decimal that gives it, which is what a CSV of it holds.
        cells = replace(self, values=self.strings()) if self.values.type == pa.float32() else self
        numbers, status = cells.try_numbers()
        if len(odd := np.flatnonzero(status == OTHER)):
            text = self.strings().take(odd)
            infinite, absent, negative = (
                odd[to_numpy(pc.match_substring_regex(text, pattern))]
                for pattern in (_INFINITE, _NO_NUMBER, "-")
            )
            numbers[infinite], status[infinite], status[absent] = np.inf, NUMBER, MISSING
            numbers[negative] *= -1
        return numbers, status

    def amounts(self, advice: str) -> np.ndarray:
        """Returns the amounts as float64 (float32 in version 1), with NaN where there is no value."""
        return self._accepted(*self.try_amounts(), advice).astype(amount_dtype(self.rows.rules.version))

    def numbers(self) -> np.ndarray:
        """Returns the numbers as float32, with NaN where there is no value."""
        return self._accepted(*self.try_numbers(), "").astype(np.float32)

    def try_times(self, format: str | None, zone: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns seconds since 1970, or NaN, and a mask of the values that are neither times nor missing."""
        text = self.with_points(self.strings())
        seconds = to_numpy(
            each_distinct(text, lambda cell: times.read_time(cell, format, zone), pa.float64())
        )
        return seconds, np.isnan(seconds) & (self.try_numbers()[1] != MISSING)

    def seconds(self, format: str | None, zone: str | None = None) -> np.ndarray:
        seconds, is_other = self.try_times(format, zone)
        advice = "another format, such as YYMMDDHH, is stated in training (--time-format)"
        expected = f"in the format {format}" if format else f"in ISO 8601 or Unix time; {advice}"
        self.refuse(is_other, f"is not a time {expected}")
        return seconds

    def moments(self, format: str | None, field: Callable[[times.Moment], float | None]) -> np.ndarray:
        """Returns `field` of each cell's time, or NaN where there is none."""

        def read(cell: str) -> float | None:
            moment = times.read_moment(cell, format)
            return moment and field(moment)

        return to_numpy(each_distinct(self.with_points(self.strings()), read, pa.float64()))

    def refuse_other_clocks(self, format: str | None) -> None:
        """Refuses times whose hour can't be compared with training's unless the time zone is known."""
        if self.notation not in ("local_time", "offset_time"):
            return
        is_local = self.moments(format, lambda moment: float(moment.offset is None))
        advice = "or train with the feature's `timezone`, such as Europe/Paris"
        if self.notation == "local_time":
            why = "is a Unix time or has an offset, but training's times were local; give the local time"
            self.refuse(is_local == 0, f"{why} with no offset, {advice}")
        else:
            self.refuse(is_local == 1, f"has no offset, but training's times had one; add it, {advice}")

    def _accepted(self, numbers: np.ndarray, status: np.ndarray, advice: str) -> np.ndarray:
        def why(token: str) -> str:
            if re.fullmatch(r"[-+]?[\d.,]*,[\d.]+", token):
                return "has a comma; set the format's `decimal` to ',', or to '.' if it groups thousands"
            if re.fullmatch(r"[-+]?\d{1,3}(\s\d{3})+", token):
                return "has a space; if it groups thousands, set the format's `decimal` to ',' or '.'"
            reason = _why_not(tokens.read_real, token)
            return reason if "overflows" in reason else reason + advice

        self.refuse(status == OTHER, why)
        return np.where(status == MISSING, np.nan, numbers)

    def refuse(self, bad: np.ndarray, why: str | Callable[[str], str]) -> None:
        """Refuses the rows of the values marked `bad`. `why` completes a sentence about the first."""
        if not bad.any():
            return
        at = np.flatnonzero(bad)
        value = self.values[int(at[0])].as_py()
        token = "" if value is None else str(value).strip()
        shown = quoted(token) if token else "an empty value"
        rows = at if self.offsets is None else np.searchsorted(self.offsets, at, side="right") - 1
        self.rows.refuse(
            rows, f"{self.rows.describe(self.name)}: {shown} {why(token) if callable(why) else why}"
        )

    def refuse_lengths(self, bad: np.ndarray, why: str) -> None:
        if bad.any():
            rows = np.flatnonzero(bad)
            self.rows.refuse(
                rows, f"{self.rows.describe(self.name)} has {self.lengths[rows[0]]} values, {why}"
            )


def _as_python_prints(number: str) -> str:
    """Respells a float that Arrow printed, so that it has the key that it has in a CSV or JSON file."""
    return "" if "nan" in number else repr(float(number))


def _enclosed_items(cell: str) -> str:
    items = (
        re.sub(r"(?s)\\(.)", r"\1", double + single) + bare
        for double, single, bare in _ENCLOSED_ITEM.findall(
            cell.removeprefix("set")[1:-1].strip(" \t\n\v\f\r")
        )
    )
    return _UNIT.join(items)


def _with_unit_separators(text: Any, separator: str) -> Any:
    """Replaces the separators of each list with `_UNIT`.

    Lists in brackets, as Python, NumPy and JSON print them, have separators of their own.
    """
    plain = pc.replace_substring_regex(text, r"\s+" if separator == " " else rf"\Q{separator}\E", _UNIT)
    inside = pc.ascii_trim(text, "[] ")
    words = pc.replace_substring_regex(pc.ascii_trim(inside, "'\""), r"""['"][,\s]+['"]""", _UNIT)
    numbers = pc.replace_substring_regex(inside, r"[,\s]+", _UNIT)
    printed = pc.if_else(pc.match_substring_regex(inside, "^['\"]"), words, numbers)
    return pc.if_else(pc.match_substring_regex(text, r"(?s)^\[.*\]$"), printed, plain)


def _why_not(read: Callable[[bytes], object], token: str) -> str:
    try:
        read(token.encode())
    except ValueError as why:
        return str(why)
    return "is not a plain number"
