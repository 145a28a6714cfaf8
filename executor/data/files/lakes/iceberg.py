"""Reads an Iceberg table through its library, which applies delete files and evolves the schema."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.fsspec import FsspecFileIO, FsspecInputFile
from pyiceberg.io.pyarrow import ArrowScan
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan, FileScanTask

from slotgraph.executor.data.files.lakes.finding import Snapshot
from slotgraph.executor.data.files.opening import remote_system


class _Files(FsspecFileIO):
    """Opens a table's files through fsspec, like any other input.

    The library would let the table's own properties choose a class to import, and a host to send keys to.
    """

    def __init__(self, root: str) -> None:
        super().__init__({})
        self._root = root
        self.written_at = root  # its metadata has absolute paths, though it may have been copied since

    def new_input(self, location: str) -> FsspecInputFile:
        if location.startswith(self.written_at + "/"):
            location = self._root + location.removeprefix(self.written_at)
        return FsspecInputFile(location, remote_system(location)[0])


class Table:
    """An Iceberg table as one metadata file describes it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._files = _Files(snapshot.root)
        self._metadata = FromInputFile.table_metadata(self._files.new_input(snapshot.path))
        self._files.written_at = self._metadata.location.rstrip("/")
        self.schema = self._metadata.schema().as_arrow()

    def batches(self, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
        """Yields these columns, partition by partition, and in each from the oldest file on."""
        scan = ArrowScan(self._metadata, self._files, self._metadata.schema().select(*names), AlwaysTrue())
        for task in self._tasks():
            # One file at a time: given them all, the library would hold them all in memory.
            for batch in scan.to_record_batches([task]):
                yield from (batch.slice(start, size) for start in range(0, len(batch), size))

    def _tasks(self) -> list[FileScanTask]:
        snapshot = self._metadata.current_snapshot()
        manifests = reversed(snapshot.manifests(self._files) if snapshot else [])  # they come newest first
        ages = {
            entry.data_file.file_path: (entry.sequence_number or 0, number)
            for number, manifest in enumerate(manifests)
            for entry in manifest.fetch_manifest_entry(self._files)
        }

        def order(task: FileScanTask) -> tuple[Any, ...]:
            file = task.file
            values = (file.partition[at] for at in range(len(file.partition)))
            partition = [(value is None, value) for value in values]
            return file.spec_id, partition, ages[file.file_path], file.file_path

        return sorted(DataScan(self._metadata, self._files).plan_files(), key=order)
