"""Reads a request's body within the limits, and reads and writes the JSON of the plain routes."""

import asyncio
import codecs
import json
import zlib
from collections import defaultdict
from typing import Any, TypeVar

import msgspec
import numpy as np
import orjson
from starlette.requests import Request

from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.serving.limits import check_items
from slotgraph.server.settings import (
    MOST_NAME_CHARACTERS,
    MOST_NESTING,
    MOST_OTHER_NAMES,
    Refusal,
    ServerOptions,
)

Body = TypeVar("Body")
Scalar = None | bool | int | float | str
_FEW_BYTES = 4096  # a body this small cannot hold too many names
_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS


def nested(depth: int, *, objects: bool = True) -> Any:
    """Returns the type of a JSON value of at most this depth, so that parsing stops at a deeper one."""
    if not depth:
        return Scalar
    inner = nested(depth - 1, objects=objects)
    return Scalar | list[inner] | (dict[str, inner] if objects else None)  # type: ignore[valid-type]


Row: Any = dict[str, nested(MOST_NESTING)]  # type: ignore[misc]


class Predict(msgspec.Struct, forbid_unknown_fields=True):
    """The body of POST /predict, and of POST /events."""

    rows: list[Row]


class Explain(Predict):
    """The body of POST /explain."""

    output: str | None = None


class Rank(msgspec.Struct, forbid_unknown_fields=True):
    """The body of POST /rank."""

    candidates: list[Row]
    context: Row = {}
    k: int | None = None
    output: str | None = None


class Search(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """What the bodies of POST /retrieve and POST /similar ask of the items."""

    k: int = 10
    where: Row | list[str] | None = None
    exclude: list[int | str] | None = None
    among: list[int | str] | None = None
    at_most: dict[str, int] | None = None


class Retrieve(Search):
    """The body of POST /retrieve."""

    events: list[Row]
    exclude_seen: bool = False
    candidates: int | None = None


class Similar(Search):
    """The body of POST /similar."""

    items: list[int | str]


def parsed(body: bytes, type: type[Body], problem: str = "the body is not what this route takes") -> Body:
    """Parses JSON, with the bare NaN and Infinity that Python's clients write."""
    # Only the slow `json` reads those, and only msgspec rejects a bad body early. So msgspec first checks the
    # body with ordinary numbers of the same lengths in their place.
    strict = body.replace(b"NaN", b"0.0").replace(b"Infinity", b"0.000000")
    try:
        checked = msgspec.json.decode(strict, type=type)
        return checked if strict == body else msgspec.convert(json.loads(body), type)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        is_deep = (
            isinstance(error, RecursionError) or str(error).partition(" - at ")[2].count("[") > MOST_NESTING
        )
        limit = f"; a value may be nested {MOST_NESTING} deep" if is_deep else ""
        raise Refusal(400, f"{problem}: {error}{limit}") from None


_decode_row = msgspec.json.Decoder(Row).decode


def parsed_row(text: bytes) -> Any:
    """Parses one row, such as a Kafka record."""
    try:
        return _decode_row(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return parsed(text.removeprefix(codecs.BOM_UTF8), Row, "it is not a JSON object")


def row_as_json(row: Any) -> bytes:
    """Serialises a row with its numbers as they came, however large, and even if they are infinite."""
    return json.dumps(row, separators=(",", ":")).encode()


def _too_large(settings: ServerOptions) -> Refusal:
    return Refusal(413, f"the body is over the limit of {settings.max_body:,} bytes (--max-body)")


def _inflated(body: bytes, encoding: str, settings: ServerOptions) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, f"the Content-Encoding is gzip or deflate, not {encoding!r}")
    try:
        body = zlib.decompressobj(_ANY_ZLIB_HEADER).decompress(body, settings.max_body + 1)
    except zlib.error as error:
        raise Refusal(400, f"the body is not {encoding}: {error}") from None
    if len(body) > settings.max_body:
        raise _too_large(settings)
    return body


async def read_body(request: Request, settings: ServerOptions) -> bytes:
    if int(request.headers.get("content-length", 0)) > settings.max_body:
        raise _too_large(settings)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(settings.timeout):
            async for chunk in request.stream():
                if (size := size + len(chunk)) > settings.max_body:
                    raise _too_large(settings)
                chunks.append(chunk)
    except TimeoutError:
        raise Refusal(
            408, f"the body did not arrive within {settings.timeout:g} seconds (--timeout)"
        ) from None
    body, encoding = b"".join(chunks), request.headers.get("content-encoding", "identity").lower()
    body = body if encoding == "identity" else _inflated(body, encoding, settings)
    return body.removeprefix(codecs.BOM_UTF8)  # Windows tools add one


def check_rows(rows: int, settings: ServerOptions) -> None:
    if rows > settings.max_rows:
        raise Refusal(413, f"{rows:,} rows are over the limit of {settings.max_rows:,} (--max-rows)")


def check_names(rows: list[Row], body: bytes, columns: tuple[str, ...], settings: ServerOptions) -> None:
    """Refuses rows with so many different names that matching them, or making columns of them, is slow."""
    if len(body) <= _FEW_BYTES:
        return
    has_nested_objects = body.count(b"{") > len(rows) + 1
    names = characters = cells = 0
    pending = [(0, rows)]  # the objects at one path, with the length of that path
    while pending:
        prefix, objects = pending.pop()
        keys = set().union(*objects)
        names += len(keys)
        characters += prefix * len(keys) + sum(map(len, keys))
        cells += len(objects) * len(keys) if prefix else 0
        if (
            names > len(columns) + MOST_OTHER_NAMES
            or characters > sum(map(len, columns)) + MOST_NAME_CHARACTERS
        ):
            raise Refusal(
                413,
                f"beside the model's columns, the rows may have {MOST_OTHER_NAMES:,} different names, "
                f"of {MOST_NAME_CHARACTERS:,} characters in all",
            )
        check_items(cells, settings.max_items, "send fewer nested objects")
        if has_nested_objects:
            pending += [(prefix + len(key) + 1, inner) for key, inner in _nested_objects(objects).items()]


def _nested_objects(objects: list[Row]) -> dict[str, list[Row]]:
    """Returns the objects under each key, including those in lists."""
    found = defaultdict(list)

    def collect(key: str, value: Any) -> None:
        if type(value) is dict:
            found[key].append(value)
        elif type(value) is list and not {dict, list}.isdisjoint(map(type, value)):
            for each in value:
                collect(key, each)

    for each in objects:
        for key, value in each.items():
            collect(key, value)
    return found


def to_json(document: Any) -> bytes:
    """Serialises a document. A float32 gets the fewest digits that read back the same, as in `predict`."""
    return orjson.dumps(document, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY)


def for_each_row(output: np.ndarray | Ragged) -> Any:
    """Returns an output with one entry for each row. A single score is not wrapped in a list."""
    if isinstance(output, Ragged):
        return np.split(for_each_row(output.values), output.offsets[1:-1])[: len(output)]
    return output[:, 0] if output.shape[1:] == (1,) else output
