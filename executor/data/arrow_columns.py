"""Converts Arrow's many types to the few that features read: text, numbers, and lists of either."""

import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

NOT_TEXT = "\uffff"  # a Unicode noncharacter, so real text does not contain it

_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")  # valid UTF-8, but found only in binary ids
_TYPES = pa.types
_PLAIN = {pa.null(), pa.bool_(), pa.string(), pa.large_string(), pa.float32(), pa.float64()}
_PLAIN |= {pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}


def is_list(array: Any) -> bool:
    return isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def _text_of_bytes(value: bytes, version: int) -> str:
    with suppress(UnicodeDecodeError):
        if version < 3 or not _CONTROL.search(value):
            return value.decode()
    return value.hex() if version < 3 else NOT_TEXT + value.hex()


def spelt_out(array: Any, version: int) -> Any:
    """Converts the bytes that `readable` left in a column to text, as this version of the spec does.

    Bytes that are not text, such as a hash, become a cell that no text equals. Before version 3 they were
    bare hexadecimal digits, and stored models have the keys of those.
    """
    type = getattr(array, "type", pa.null())
    if type == pa.large_binary():
        return _each(array, partial(_text_of_bytes, version=version))
    if type == pa.large_list(pa.large_binary()):
        return relisted(array, spelt_out(array.flatten(), version))
    if _TYPES.is_map(type):
        return _of_map("", array, {}, version)[""]
    return array


def _each(array: Any, text_of: Any) -> Any:
    return pa.array(
        [None if value is None else text_of(value) for value in array.to_pylist()], pa.large_string()
    )


def relisted(lists: Any, items: Any) -> Any:
    """Groups `items` into lists with the same lengths as `lists`. A null list becomes an empty one."""
    lengths = pc.list_value_length(lists).fill_null(0).cast(pa.int64())
    return pa.LargeListArray.from_arrays(pa.concat_arrays([pa.array([0]), pc.cumulative_sum(lengths)]), items)


def _of_map(name: str, array: Any, weights: dict[str, str], version: int | None = None) -> dict[str, Any]:
    entries = pa.list_(pa.struct([array.type.key_field, array.type.item_field]))
    lists = array.view(entries)
    keys, values = lists.flatten().flatten()
    if _TYPES.is_integer(values.type) or _TYPES.is_floating(values.type):
        weights[name] = f"{name}_value"
        return _readable(name, relisted(lists, keys), weights) | {weights[name]: relisted(lists, values)}
    if _TYPES.is_nested(keys.type) or _TYPES.is_nested(values.type):
        return {name: array}
    parts = [_readable("", each, {})[""] for each in (keys, values)]
    if version is not None:
        parts = [spelt_out(each, version) for each in parts]
    if any(each.type == pa.large_binary() for each in parts):
        return {name: array}
    texts = (each.cast(pa.string()) for each in parts)
    return {name: relisted(lists, pc.binary_join_element_wise(*texts, "="))}


def _readable(name: str, array: Any, weights: dict[str, str]) -> dict[str, Any]:
    type = array.type
    if isinstance(type, pa.BaseExtensionType):
        if type.extension_name == "arrow.uuid":
            return {name: _each(array.storage, lambda value: str(uuid.UUID(bytes=value)))}
        return _readable(name, array.storage, weights)
    if type in _PLAIN or (_TYPES.is_dictionary(type) and type.value_type in (pa.string(), pa.large_string())):
        return {name: array}
    if _TYPES.is_dictionary(type) or _TYPES.is_run_end_encoded(type):
        return _readable(
            name,
            array.dictionary_decode() if _TYPES.is_dictionary(type) else pc.run_end_decode(array),
            weights,
        )
    if _TYPES.is_struct(type):
        parts = zip(type, array.flatten(), strict=True)
        return {
            key: each
            for field, part in parts
            for key, each in _readable(f"{name}.{field.name}", part, weights).items()
        }
    if _TYPES.is_map(type):
        return _of_map(name, array, weights)
    if is_list(array) or _TYPES.is_list_view(type) or _TYPES.is_large_list_view(type):
        if type.value_type in _PLAIN and isinstance(array, pa.ListArray | pa.LargeListArray):
            return {name: array}
        return {key: relisted(array, items) for key, items in _readable(name, array.flatten(), {}).items()}
    if "binary" in str(type):
        array = array.cast(pa.large_binary())
        with suppress(pa.ArrowInvalid):
            text = array.cast(pa.large_string())
            if not pc.any(pc.match_substring_regex(text, _CONTROL.pattern.decode())).as_py():
                return {name: text}
        return {name: array}
    if _TYPES.is_floating(type) or _TYPES.is_nested(type):
        return {name: array}
    text = array.cast(pa.large_string())
    if _TYPES.is_decimal(type):  # 5.00 is the number 5, whatever the column's scale
        text = pc.replace_substring_regex(text, r"^(0)E.\d+$|\.0+$|(\.\d*[1-9])0+$", r"\1\2")
    return {name: text}


def readable(columns: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the columns in types that features read, and the name of each weighted column's weights.

    A struct's fields become `name.field`. A map of numbers becomes its keys, `name`, and its weights,
    `name_value`. A column that cannot be converted stays as it is, so it is refused only if a feature reads
    it.
    """
    found: dict[str, Any] = {}
    weights: dict[str, str] = {}
    for name, array in columns.items():
        try:
            made = _readable(name, array, weights)
        except pa.ArrowException:
            made = {name: array}
        found |= {key: each for key, each in made.items() if key == name or key not in columns}
    return found, weights
