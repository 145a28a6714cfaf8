"""The C interface of a native export, through ctypes."""

import ctypes as c
import json

import numpy as np

TYPES = {"int64": 1, "uint64": 2, "float32": 3, "float64": 4}


class Result(c.Structure):
    _fields_ = (
        ("status", c.c_int32),
        ("text", c.c_char_p),
        ("rows", c.c_int64),
        ("width", c.c_int64),
        ("scores", c.POINTER(c.c_float)),
    )


class Column(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("type", c.c_int32),
        *((name, c.c_void_p) for name in ("values", "missing", "offsets")),
    )


class Rows(c.Structure):
    _fields_ = (
        ("json", c.c_char_p),
        ("json_bytes", c.c_size_t),
        ("columns", c.POINTER(Column)),
        *((name, c.c_size_t) for name in ("column_count", "row_count", "schema", "array")),
    )


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def typed(size, **columns):
    """Each column is a list of bytes, a NumPy array, or one of those with its offsets and a missing mask."""
    held, described = [], []
    for name, column in columns.items():
        values, offsets, missing = column if isinstance(column, tuple) else (column, None, None)
        is_text = isinstance(values, list)
        held += [values := (c.c_char_p * len(values))(*values) if is_text else values, offsets, missing]
        start = c.addressof(values) if is_text else None if values is None else values.ctypes.data
        places = (None if each is None else each.ctypes.data for each in (missing, offsets))
        type = 0 if is_text or values is None else TYPES[values.dtype.name]
        described.append(Column(name.encode(), type, start, *places))
    rows = Rows(columns=(Column * len(described))(*described), column_count=len(described), row_count=size)
    rows.held = held
    return rows


def as_rows(given):
    if isinstance(given, Rows) or given is None:
        return given
    if hasattr(given, "_export_to_c"):
        pointer = c.PYFUNCTYPE(c.c_size_t, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
        capsules = given.__arrow_c_array__()
        rows = Rows(schema=pointer(capsules[0], b"arrow_schema"), array=pointer(capsules[1], b"arrow_array"))
        rows.held = capsules
        return rows
    text = given if isinstance(given, bytes) else json.dumps(given).encode()
    return Rows(text, len(text))


class Model:
    def __init__(self, folder, flags=0, library=None):
        self.library, self.handle = c.CDLL(str(library or folder / "lib/libslotgraph.so")), c.c_void_p()
        self.call("open", bytes(folder), flags, c.byref(self.handle))

    def __del__(self):
        self.library.slotgraph_close(self.handle)

    def call(self, name, *arguments):
        function = getattr(self.library, f"slotgraph_{name}")
        function.restype = c.POINTER(Result)
        pointer = function(*(c.byref(each) if isinstance(each, Rows) else each for each in arguments))
        result = pointer.contents
        status, text = result.status, result.text.decode()
        scores = np.array(result.scores[: result.rows * result.width]).reshape(result.rows, result.width)
        self.library.slotgraph_free(pointer)
        if status:
            raise Refused(status, text)
        return json.loads(text) if text else scores

    def score(self, rows):
        return self.call("score", self.handle, as_rows(rows))

    def rank(self, context, candidates):
        return self.call("rank", self.handle, as_rows(context), as_rows(candidates))

    def observe(self, events):
        return self.call("observe", self.handle, as_rows(events))

    def update(self, folder):
        self.call("update", self.handle, bytes(folder))

    def describe(self):
        return self.call("describe", self.handle)
