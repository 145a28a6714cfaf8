"""What three workers run to check their exchanges, and their cache of programs: `python -m … FOLDER`."""

import sys
from pathlib import Path

import jax
import numpy as np

from slotgraph import fleet
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.compilation_cache import enable_compilation_cache


def message(sender, receiver, size):
    rng = np.random.default_rng([sender, receiver, size])
    return {
        "bytes": rng.integers(256, size=size * sender, dtype=np.uint8),
        "strided": rng.normal(size=(3, 5)).T[::2],
        "empty": np.zeros((0, 4), np.int32),
        "scalar": np.uint64(2**63 + receiver),
        "text": "é" * (size // 100),
    }


def check_exchanges(workers):
    # Every length around the end of the first collective, and some that take several more.
    sizes, kept = [0, *range(7470, 7530, 2), 70_000, 1_300_000, 5], []
    for size in sizes:
        kept.append(workers.exchange("testing", [message(workers.index, to, size) for to in range(3)]))
    for size, arrived in zip(sizes, kept, strict=True):  # after the buffers have been used again
        np.testing.assert_equal(arrived, [message(sender, workers.index, size) for sender in range(3)])
    for words in (10, 100_000, 99_000, 10):
        arrived = workers.send_ahead(words, lambda room: room.fill(len(room) + workers.index))()
        assert [set(each - len(each)) for each in arrived] == [{0}, {1}, {2}] and len(arrived[0]) >= words


def check_cache(workers, folder):
    def own(x):
        return x + 1

    own.__name__ = f"of_worker_{workers.index}"
    jax.jit(own)(1.0)
    assert list(Path(folder).rglob(f"*{own.__name__}*"))


if __name__ == "__main__":
    enable_compilation_cache()
    fleet.init()
    check_exchanges(current_workers())
    check_cache(current_workers(), sys.argv[1])
