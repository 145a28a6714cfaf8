"""Reads a Delta Lake table. The library resolves the log into files, partition values and deletion vectors.

Its own scan gives rows in no fixed order, so a run could be neither repeated nor resumed with it.
"""

import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from slotgraph.executor.data.files.lakes.finding import Snapshot
from slotgraph.executor.data.files.opening import opened, remote_system
from slotgraph.graph.errors import DataError

_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}


class Table:
    """A Delta Lake table at one version."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._root = snapshot.root
        version = int(os.path.basename(snapshot.path).removesuffix(".json"))
        self._table = DeltaTable(self._root, version, _storage_options(self._root))
        self._mapping = self._table.metadata().configuration.get("delta.columnMapping.mode", "none")
        unknown = set(self._table.protocol().reader_features or ()) - _KNOWN_FEATURES
        if self._mapping == "id":
            unknown.add("column mapping by id")
        if unknown:
            raise DataError(
                f"the Delta Lake table {self._root} uses {', '.join(sorted(unknown))}, which slotgraph "
                "cannot read; export it as Parquet"
            )
        self.schema = pa.schema(self._table.schema().to_arrow())

    def batches(self, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
        """Yields these columns, partition by partition, and in each from the oldest file on."""
        fields = [self.schema.field(name) for name in names]
        kept_rows = {
            self._location(batch["filepath"][row].as_py()): batch["selection_vector"][row].values
            for batch in pa.table(self._table.deletion_vectors()).to_batches()
            for row in range(len(batch))
        }
        files = sorted(self._files(), key=_file_order)
        if strays := kept_rows.keys() - {self._location(file["path"]) for file in files}:
            raise DataError(
                f"{self._root} has a deletion vector for {min(strays)}, which is not among its files"
            )
        for file in files:
            path = self._location(file["path"])
            kept, start = kept_rows.get(path), 0
            for batch in self._read(path, fields, file.get("partition") or {}, size):
                if kept is None:
                    yield batch
                    continue
                mask = kept[start : start + len(batch)]
                start += len(batch)
                # A deletion vector may end at its last deleted row.
                yield batch.filter(pa.concat_arrays([mask, pa.repeat(True, len(batch) - len(mask))]))

    def _files(self) -> list[dict[str, Any]]:
        actions = pa.table(self._table.get_add_actions())
        wanted = {"path", "modification_time", "partition"}
        return actions.select([name for name in actions.column_names if name in wanted]).to_pylist()

    def _location(self, uri: str) -> str:
        """Turns a URI from the log into a path. A shallow clone's files lie outside its folder."""
        uri = unquote(uri).removeprefix(unquote(self._table.table_uri).rstrip("/") + "/")
        if uri.startswith("file:"):
            return os.path.normpath("/" + uri.removeprefix("file:").lstrip("/"))
        return uri if "://" in uri else os.path.join(self._root, uri)

    def _read(
        self, path: str, fields: list[pa.Field], partition: dict[str, Any], size: int
    ) -> Iterator[pa.RecordBatch]:
        stored = fields if self._mapping == "none" else list(map(_as_stored, fields))
        with opened(path) as file:
            reader = pq.ParquetFile(file, coerce_int96_timestamp_unit="us", page_checksum_verification=True)
            present = {field.name for field in stored}.intersection(reader.schema_arrow.names)
            for batch in reader.iter_batches(size, columns=sorted(present), use_threads=False):
                columns = {}
                for field, own in zip(fields, stored, strict=True):
                    if own.name in present and field.name not in partition:
                        columns[field.name] = batch[own.name].cast(own.type).view(field.type)
                    else:
                        value = pa.scalar(partition.get(field.name), field.type)
                        columns[field.name] = pa.repeat(value, len(batch))
                yield pa.record_batch(columns)


def _file_order(file: dict[str, Any]) -> tuple[Any, ...]:
    partition = [(value is None, value) for value in (file.get("partition") or {}).values()]
    return partition, file["modification_time"], file["path"]


def _as_stored(field: pa.Field) -> pa.Field:
    """Gives a field, and those inside it, the names that column mapping uses in the files."""
    type = field.type
    if pa.types.is_struct(type):
        type = pa.struct(map(_as_stored, type))
    elif pa.types.is_map(type):
        type = pa.map_(_as_stored(type.key_field), _as_stored(type.item_field))
    elif pa.types.is_list(type):
        type = pa.list_(_as_stored(type.value_field))
    name = (field.metadata or {}).get(b"delta.columnMapping.physicalName", field.name)
    return pa.field(name, type, field.nullable)


def _storage_options(root: str) -> dict[str, str]:
    """Returns options that point deltalake's own S3 client to the store that fsspec was set up for."""
    if not root.startswith(("s3://", "s3a://")):
        return {}
    system = remote_system(root)[0]
    options = {
        "aws_endpoint_url": system.endpoint_url or system.client_kwargs.get("endpoint_url"),
        "aws_access_key_id": system.key,
        "aws_secret_access_key": system.secret,
        "aws_session_token": system.token,
        "aws_allow_http": "true",  # it takes effect only if the endpoint says http
    }
    return {key: value for key, value in options.items() if value}
