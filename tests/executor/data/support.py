"""Stand-ins and shorthands that the feed's tests share."""

from dataclasses import dataclass
from itertools import pairwise

from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.data.datasets.dataset import QueueDataset
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.graph.types import TensorType


@dataclass
class Var:
    name: str
    type: TensorType
    program: object = None


def var(name, dtype="int64", width=1, ragged=False):
    return Var(name, TensorType((-1, width), dtype, name if ragged else None))


def plain(column):
    """A column as a list with a flat list of values for each example."""
    if isinstance(column, Ragged):
        return [column.values[start:stop].ravel().tolist() for start, stop in pairwise(column.offsets)]
    return column.reshape(len(column), -1).tolist()


def examples(batches):
    """Every column of every batch, joined into lists."""
    joined = {}
    for batch in batches:
        for name in batch:
            joined.setdefault(name, []).extend(plain(batch[name]))
    return joined


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def dataset(files, kind=QueueDataset, batch_size=3, **options):
    made = kind()
    made.init(batch_size, **options)
    made.set_filelist(files)
    if kind is InMemoryDataset:
        made.load_into_memory()
    return made


def read(files, **options):
    return examples(dataset(files, **options))
