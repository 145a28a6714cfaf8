"""Parses one token of text as a whole number, a real number or a key.

This is the reference for the native core's text_tokens.cc. Stored vocabularies depend on the keys, so
they never change.
"""

import functools
import re
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from slotgraph.executor import native

NUMBER, MISSING, OTHER = 0, 1, 2
MAX_ID = 2**64 - 1

_SPACE = b" \t\r"
_TRUTH = {b"true": 1, b"false": 0}
_MISSING = {b"", b"NA", b"N/A", b"n/a", b"#N/A", b"<NA>", b"NaN", b"nan", b"NULL", b"null", b"None", b"\\N"}
_WHOLE = re.compile(rb"([-+]?)(\d+)(?:\.0*)?")
_PLAIN_WHOLE = re.compile(rb"(-?(?:0|[1-9]\d*))(?:\.0)?")
_DECIMAL = re.compile(rb"([-+]?)(?=\.?\d)(\d*)(?:(\.)(\d*))?(?:[eE]([-+]?\d{1,4}))?")
_FLOAT32_OVERFLOW = float.fromhex("0x1.ffffffp127")  # the least double that rounds to infinity


def quoted(token: bytes | str) -> str:
    """Quotes a token for an error message, shortened to 60 characters."""
    text = token.decode(errors="replace") if isinstance(token, bytes) else token
    return repr(text if len(text) <= 60 else text[:57] + "...")


def read_whole(token: bytes, low: int = 0, high: int = MAX_ID) -> int:
    """Parses an integer from `low` to `high`. A ValueError's text completes a sentence about the token."""
    if match := _WHOLE.fullmatch(token):
        value = int(match[1] + (match[2].lstrip(b"0")[:21] or b"0"))
    elif token.lower() in _TRUTH:
        value = _TRUTH[token.lower()]
    else:
        raise ValueError("is not a whole number")
    if value > high:
        raise ValueError("is over 2**64-1, the largest id" if high == MAX_ID else f"is over {high}")
    if value < low:
        raise ValueError(f"is under {low}" if low else "is negative")
    return value


def read_real(token: bytes) -> float:
    """Parses a number that fits float32. A ValueError's text completes a sentence about the token."""
    if token.lower() in _TRUTH:
        return _TRUTH[token.lower()]
    if not _DECIMAL.fullmatch(token):
        raise ValueError("is not a finite number")
    if abs(float(token)) >= _FLOAT32_OVERFLOW:
        raise ValueError("overflows float32")
    return float(token)


def mix(keys: np.ndarray) -> np.ndarray:
    """Scrambles 64-bit keys with SplitMix64's finaliser."""
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def hash_text(text: bytes) -> int:
    """Hashes text with 64-bit FNV-1a, followed by `mix`."""
    state = 0xCBF29CE484222325
    for byte in text:
        state = (state ^ byte) * 0x100000001B3 & MAX_ID
    return int(mix(np.array([state], np.uint64))[0])


def cell_number(cell: bytes) -> tuple[float, int]:
    cell = cell.strip(_SPACE)
    try:
        return read_real(cell), NUMBER
    except ValueError:
        return 0.0, MISSING if cell in _MISSING else OTHER


def cell_key(cell: bytes) -> tuple[int, int]:
    """Returns a cell's key and status. All spellings of a number share one key.

    The status is NUMBER if the key is the number itself, OTHER if it is a hash, or MISSING.
    """
    cell = cell.strip(_SPACE)
    if match := _DECIMAL.fullmatch(cell):
        sign, whole, point, fraction, exponent = match.groups(b"")
        # A bare exponent, as in 12e34, is far more often part of a hexadecimal id.
        if point or not exponent.isdigit():
            return _decimal_key(sign == b"-", whole + fraction, int(exponent or 0) - len(fraction))
    if cell.lower() in _TRUTH:
        return _TRUTH[cell.lower()], NUMBER
    return (0, MISSING) if cell in _MISSING else (hash_text(cell), OTHER)


def written_key(cell: bytes) -> tuple[int, int]:
    """Returns a key and status like `cell_key`, but with a key for each spelling. Only blanks are missing.

    The exception is 5.0, which is 5: that is how whole numbers are printed once a column has a missing value.
    """
    cell = cell.strip(_SPACE)
    if cell == b"-0.0":
        return 0, NUMBER
    if match := _PLAIN_WHOLE.fullmatch(cell):
        cell = match[1]
        if cell.isdigit() and len(cell) <= 20 and int(cell) <= MAX_ID:
            return int(cell), NUMBER
    return (hash_text(cell), OTHER) if cell else (0, MISSING)


def _decimal_key(negative: bool, digits: bytes, exponent: int) -> tuple[int, int]:
    exponent += len(digits) - len(digits.rstrip(b"0"))
    digits = digits.strip(b"0")
    if not digits:
        return 0, NUMBER
    if not negative and 0 <= exponent <= 20 - len(digits) and int(digits) * 10**exponent <= MAX_ID:
        return int(digits) * 10**exponent, NUMBER
    return hash_text(b"%s%se%+d" % (b"-" * negative, digits, exponent)), OTHER


def cell_keys(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Applies `cell_key` to each string, given as Arrow's bytes and offsets."""
    core = native.core()
    return core.cell_keys(data, offsets) if core else _each(cell_key, np.uint64, data, offsets)


def written_keys(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Applies `written_key` to each string, given as Arrow's bytes and offsets."""
    core = native.core()
    return core.written_keys(data, offsets) if core else _each(written_key, np.uint64, data, offsets)


def cell_numbers(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Applies `cell_number` to each string, given as Arrow's bytes and offsets."""
    core = native.core()
    return core.cell_numbers(data, offsets) if core else _each(cell_number, np.float64, data, offsets)


def _each(
    read: Callable[[bytes], tuple[float, int]], dtype: type, data: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    text, read = data.tobytes(), functools.cache(read)  # a column repeats its values
    results = [read(text[start:stop]) for start, stop in pairwise(offsets.tolist())]
    return np.array([value for value, _ in results], dtype), np.array([s for _, s in results], np.uint8)
