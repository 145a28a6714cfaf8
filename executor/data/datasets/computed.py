"""A dataset whose blocks come from a function."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from slotgraph.executor.data.columns import Batch, Block
from slotgraph.executor.data.datasets.batching import BatchCutter, Piece
from slotgraph.executor.data.datasets.reading import Summary


@dataclass
class ComputedDataset:
    """Cuts the blocks into batches. Every call must give the same ones, as a resumed pass replays them."""

    blocks: Callable[[], Iterable[Block]]
    batch_size: int
    identity: dict[str, Any]  # JSON data that tells these blocks from any others
    summary: Summary = field(default_factory=Summary)
    is_repeatable = True

    def _pieces(self, mark: Any, first: int) -> Generator[Piece[Block], None, None]:
        for block in self.blocks():
            if first < block.size:
                yield Piece(block.slice(max(first, 0), block.size))
            first -= block.size

    def batches(self, cursor: Any = None) -> Generator[Batch, None, None]:
        return BatchCutter(self.batch_size, block_rows=1).batches(self._pieces, 0, cursor)

    def fingerprint(self) -> dict[str, Any]:
        return self.identity | {"batch_size": self.batch_size}
