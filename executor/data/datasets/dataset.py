"""What both datasets share, and the one that streams."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, Block, Slot
from slotgraph.executor.data.datasets.batching import MOST_BATCH_SIZE, BatchCutter, PassNumbers, Piece
from slotgraph.executor.data.datasets.reading import Chunker, FileReader, Reading, Summary
from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.data.files.identity import identity
from slotgraph.executor.data.files.opening import Paths, expand_paths
from slotgraph.executor.data.formats import multislot
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.records import Layout
from slotgraph.executor.data.workers.shared_batches import shared_batches
from slotgraph.executor.data.workers.sharing import followed
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup
from slotgraph.executor.system.credentials import redacted
from slotgraph.graph.errors import DataError, check_count, listed, suggestion

if TYPE_CHECKING:
    from slotgraph.executor.data.features.fitted import FittedFeatures


class FileReading(NamedTuple):
    """How one pass turns a file into blocks. With a `layout` they are packed."""

    format: Format
    chunks_of: Chunker[tuple[Block, BadLines]]
    layout: Layout | None = None


def check_variables(variables: Sequence[Slot], argument: str) -> list[Slot]:
    names = []
    for variable in variables:
        if not hasattr(variable, "type") or not variable.type.batched:
            raise DataError(f"{argument} lists variables from data() with a batch axis, unlike {variable!r}")
        if variable.name in names:
            raise DataError(f"{argument} lists {variable.name!r} twice")
        names.append(variable.name)
    return list(variables)


class Dataset(ABC):
    """Files, how to read them, and how to batch them."""

    def __init__(self) -> None:
        self.summary = Summary()
        self._files: list[str] = []
        self._passes, self._repeats = PassNumbers(), False
        self.init()

    def _contents(self) -> str:
        return listed(map(redacted, self._files), 2) or "no files"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._contents()}, in batches of {self.batch_size:,})"

    def init(
        self,
        batch_size: int = 1,
        use_var: Sequence[Slot] = (),
        pipe_command: str | None = None,
        thread_num: int = 1,
        *,
        format: str | Mapping[str, Any] | None = None,
        features: "FittedFeatures | Mapping[str, Any] | None" = None,
        shuffle_buffer: int = 0,
        seed: int = 0,
        max_bad_lines: int = 0,
        rows: tuple[int, int | None] = (0, None),
    ) -> None:
        """Files are MultiSlot text for `use_var`, unless `format` or `features` says otherwise."""
        check_count("batch_size", batch_size, 1, most=MOST_BATCH_SIZE)
        check_count("shuffle_buffer", shuffle_buffer, 0)
        check_count("seed", seed, 0)
        self._batcher = BatchCutter(int(batch_size), int(shuffle_buffer), int(seed))
        self._reading = Reading(
            pipe_command=pipe_command,
            thread_num=thread_num,
            max_bad_lines=max_bad_lines,
            rows=(rows[0], rows[1]),
        )
        self._format = None if format is None else Format.of(format)
        self.variables = check_variables(use_var, "use_var")
        self.features = None if features is None else _checked_features(features, self.variables)
        self._reader: FileReader | None = None

    @property
    def batch_size(self) -> int:
        return self._batcher.batch_size

    @property
    def is_live(self) -> bool:
        """Whether it reads a stream, which may pause for any time, and cannot be read again."""
        return bool(streams.stream_among(self._files))

    @property
    def is_repeatable(self) -> bool:
        """Whether workers whose fingerprints are equal get equal examples. A command may print anything."""
        return not (self._reading.command or self.is_live)

    @property
    def seed(self) -> int:
        return self._batcher.seed

    def set_filelist(self, filelist: Paths) -> None:
        """Files, folders, patterns and fsspec URLs. They are listed now, and read in this order."""
        self._files = expand_paths(filelist)
        self._reader = None

    def set_epoch(self, epoch: int) -> None:
        """Fixes the pass number that, with the seed, decides every shuffle from now on."""
        check_count("epoch", epoch, 0)
        self._passes.fix(epoch)

    def expect_more_passes(self) -> None:
        """Makes the first pass a little slower, and later ones faster."""
        self._repeats = True

    def interrupt(self) -> None:
        """From another thread, ends a wait for `pipe_command`. The pass that was waiting raises."""
        if self._reader:
            self._reader.interrupt()

    def fingerprint(self) -> dict[str, Any]:
        """JSON data that identifies what a pass reads and how. A cursor is valid only under an equal one."""
        return {"files": list(map(identity, self._files))} | self._settings()

    def _settings(self) -> dict[str, Any]:
        return {
            "format": self._format and self._format.to_json(),
            "pipe_command": self._reading.command,
            "rows": list(self._reading.rows),
            "variables": [f"{variable.name}: {variable.type}" for variable in self.variables],
            "features": self.features and self.features.digest,
            "batch_size": self.batch_size,
            "shuffle_buffer": self._batcher.shuffle_buffer,
            "seed": self._batcher.seed,
        }

    def _plan(self) -> FileReading:
        if not self._files:
            raise DataError("the dataset has no files; call set_filelist() with some")
        max_bad_lines = self._reading.max_bad_lines
        format = self._format or Format("multislot")
        if self.features is None and not self.variables:
            raise DataError("the dataset doesn't know what to read; call init() with use_var or features")
        if self.features is None and format.name == "multislot":
            if format.columns:
                raise DataError("use_var names the slots, so the format's `columns` would have no effect")
            slots = multislot.Slots.of_variables(format, self.variables, max_bad_lines)
            return FileReading(format, slots.chunks_of, slots.layout)
        # Imported only now, as MultiSlot text needs neither Arrow nor pydantic.
        from slotgraph.executor.data.features.plan.reference import variable_columns
        from slotgraph.executor.data.features.source import choose_format, encoding_chunker, format_chunker

        if (features := self.features) is None:
            format = choose_format(self._files, format, None, self._reading)
            request = ReadOptions(tuple(each.name for each in self.variables), max_bad_lines=max_bad_lines)
            return FileReading(
                format,
                format_chunker(
                    format, request, lambda rows: (variable_columns(rows, self.variables), rows.bad)
                ),
            )
        format = choose_format(self._files, self._format, features.spec.format, self._reading)
        return FileReading(
            format,
            encoding_chunker(format, features, max_bad_lines, keep=self._repeats),
            features.plan.layout,
        )

    def _pieces(
        self, plan: FileReading, mark: Any = None, first: int = 0, workers: ProcessGroup = ALONE
    ) -> Generator[Piece[Any], None, None]:
        self._reader = self._reader or FileReader(self._files, self._reading, plan.format.encoding)
        summary = self.summary = Summary()
        features = self.features
        if stream := streams.stream_among(self._files):
            streams.stop_keeping(stream)
        with closing(self._reader.pieces(plan.chunks_of, summary, mark, first, workers)) as pieces:
            for piece in pieces:
                block = piece.block.examples if workers.count > 1 else piece.block
                if features and block:
                    unseen, values = features.plan.count_unseen(block)
                    summary.unseen_values += unseen
                    summary.values += values
                if features and block and features.extractor.joins:
                    summary.count_unmatched(features.plan.layout.unpack(block))
                yield piece
        summary.pool(workers)

    @abstractmethod
    def batches(self, cursor: Any = None) -> Generator[Batch, None, None]:
        """One pass, from its start or from a batch's cursor."""

    def __iter__(self) -> Generator[Batch, None, None]:
        return followed(self, self.batches)


class QueueDataset(Dataset):
    """Streams files of any size in bounded memory."""

    def batches(self, cursor: Any = None) -> Generator[Batch, None, None]:
        topic = self._topic()
        if topic and cursor:
            streams.seek(topic, cursor["offsets"])
        plan, epoch = self._plan(), self.take_pass_number(cursor and cursor["epoch"])
        batcher = self._batcher
        if self.is_live:  # a resumed pass goes on with whatever comes now
            is_scoring = self.features is not None and not self.features.extractor.labelled
            batcher, cursor = replace(batcher, block_rows=1, waits=not is_scoring), None
        batches = batcher.batches(partial(self._pieces, plan), epoch, cursor, plan.layout)
        return _with_offsets(batches, topic) if topic else batches

    def _topic(self) -> str | None:
        topic = next(filter(streams.is_topic, self._files), None)
        if topic and (self._files[1:] or self._batcher.shuffle_buffer or self._reading.command):
            raise DataError(
                "to take each record once, a topic is read alone, with no shuffle_buffer or pipe_command"
            )
        return topic

    def shared_runs(
        self, workers: ProcessGroup, cursor: Any, *, whole: bool
    ) -> Generator[list[Batch], None, None]:
        """One pass, in runs of batches, for workers that have the same files and each parse a share."""
        plan, epoch = self._plan(), self.take_pass_number(cursor and cursor["epoch"])

        def runs() -> Generator[list[Batch], None, None]:
            with closing(
                self._batcher.stretches(partial(self._pieces, plan, workers=workers), epoch, cursor)
            ) as each:
                for stretch in each:
                    yield shared_batches(workers, stretch, self.batch_size, plan.layout, whole=whole)

        return runs()

    def take_pass_number(self, resumed: int | None) -> int:
        return self._passes.take(resumed)

    def shard(self, files: list[str], batch_size: int, epoch: int) -> "QueueDataset":
        """A dataset that reads these files in the same way, for one pass."""
        if self._reading.rows != (0, None):
            raise DataError("rows= counts through all the files, so every worker must be given all of them")
        shard = copy.copy(self)
        shard._files, shard._reader, shard._passes = files, None, PassNumbers()
        shard._batcher = replace(self._batcher, batch_size=batch_size)
        shard._reading = replace(self._reading, may_be_empty=True)
        shard.set_epoch(epoch)
        return shard


def _with_offsets(batches: Generator[Batch, None, None], topic: str) -> Generator[Batch, None, None]:
    """Gives each batch's cursor the offsets that follow its last record."""
    with closing(batches):
        for batch in batches:
            assert batch.block.origin
            (line,) = batch.block.origin.take(np.array([batch.stop - 1])).lines.tolist()
            offsets = streams.offsets_after(topic, line)
            yield replace(batch, cursor={"epoch": batch.cursor["epoch"], "offsets": offsets})


def _checked_features(features: Any, variables: Sequence[Slot]) -> "FittedFeatures":
    from slotgraph.executor.data.features.fitted import FittedFeatures
    from slotgraph.executor.data.features.spec import FeatureSpec

    if not isinstance(features, FittedFeatures):
        features = FittedFeatures(FeatureSpec.of(features), {})
    types = {output.name: output.type for output in features.outputs if output.type}
    for variable in variables:
        name, wanted = variable.name, variable.type
        if name not in types:
            raise DataError(f"the features have no output for the variable {name!r}{suggestion(name, types)}")
        given = types[name]
        same_kind = given.dtype == wanted.dtype or (given.is_integer and wanted.is_integer)
        if not same_kind or given.shape != wanted.shape or bool(given.sequence) != bool(wanted.sequence):
            raise DataError(f"the features give {name!r} as {given}, but the variable is {wanted}")
    return features
