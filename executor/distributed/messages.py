"""Encodes a message as bytes: the size of its header, the header in JSON, and then its arrays."""

import json
from itertools import accumulate

import numpy as np

from slotgraph.executor.distributed.process_group import Message

_WORD = 8  # every part starts at a multiple of this, so that the arrays can be used where they arrive


def _padded(size: int) -> int:
    return -(-size // _WORD) * _WORD


class Encoded:
    """An encoded message. Its arrays are copied only once, into the send buffer."""

    def __init__(self, message: Message) -> None:
        arrays = {key: np.asarray(each, order="C") for key, each in message.items() if hasattr(each, "dtype")}
        plain = {key: value for key, value in message.items() if key not in arrays}
        head = json.dumps([plain, [(key, each.dtype.str, each.shape) for key, each in arrays.items()]])
        self._parts = [np.frombuffer(len(head).to_bytes(_WORD, "little") + head.encode(), np.uint8)]
        self._parts += [each.ravel().view(np.uint8) for each in arrays.values()]
        *self._starts, self.size = accumulate((_padded(len(part)) for part in self._parts), initial=0)

    def write(self, room: np.ndarray, first: int = 0) -> np.ndarray:
        """Fills `room` with the bytes from `first` on, as far as they go."""
        for start, part in zip(self._starts, self._parts, strict=True):
            low, high = max(start, first), min(start + len(part), first + len(room))
            if low < high:
                room[low - first : high - first] = part[low - start : high - start]
        return room

    def whole(self) -> np.ndarray:
        return self.write(np.zeros(self.size, np.uint8))


def decode(data: np.ndarray) -> Message:
    """Decodes a message. Its arrays are views of `data`."""
    end = _WORD + int.from_bytes(data[:_WORD], "little")
    message, arrays = json.loads(data[_WORD:end].tobytes())
    for key, dtype, shape in arrays:
        message[key] = np.ndarray(shape, dtype, data, start := _padded(end))
        end = start + message[key].nbytes
    return message
