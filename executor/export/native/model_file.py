"""Writes a native model, or a delta for one, as the single file that scoring/model_file.cc maps.

After a header of 64 bytes (the magic text, then the version, a checksum of the rest and the file's size) come
the start and the size of a JSON description, the number of its arrays, and each array's start and size. All
of those are little-endian uint64. Each part starts at a multiple of 64 bytes.
"""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.native.description import described

MAGIC, VERSION = b"slotgraph-native", 1
_ALIGNMENT = 64


def write_model_file(path: Path, document: Any, core: Any) -> None:
    text, given = described(document)
    arrays = [each if isinstance(each, np.ndarray) else each.keys() for each in given]
    places = []
    with path.open("wb") as stream:
        stream.seek(_ALIGNMENT + 8 * (3 + 2 * len(arrays)))
        for part in (np.frombuffer(text.encode(), np.uint8), *arrays):
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            places += [stream.tell(), stream.write(part.data)]
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        size = stream.tell()
        stream.seek(_ALIGNMENT)
        stream.write(np.array([*places[:2], len(arrays), *places[2:]], "<u8").data)
        stream.flush()
        checksum = core.checksum(np.memmap(path, np.uint8, "r", _ALIGNMENT))
        stream.seek(0)
        stream.write(struct.pack("<16s3Q", MAGIC, VERSION, checksum, size))
