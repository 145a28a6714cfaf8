"""Delta Lake and Iceberg tables, other tables that have a log, and what a job leaves unfinished."""

import base64
import datetime
import json
import shutil
import struct
import sys
import uuid
from pathlib import Path

import deltalake
import fsspec
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pyroaring
import pytest
import s3fs
import yaml
from moto.server import ThreadedMotoServer
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from pyiceberg.types import LongType

import slotgraph as sg
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.files.opening import expand_paths
from slotgraph.executor.data.formats import parquet
from slotgraph.executor.data.formats.format import ReadOptions
from tests.executor.data.support import dataset, examples, read, var, write

IDS = {"use_var": [var("n")], "format": "parquet"}
SITES = ["a b%20/é", "c", None]


def rows(numbers):
    columns = {"n": list(numbers), "site": [SITES[n % 3] for n in numbers], "click": [n % 2 for n in numbers]}
    return pa.table(columns, pa.schema({"n": pa.int64(), "site": pa.string(), "click": pa.int64()}))


def ids(path):
    return [n for (n,) in read(path, **IDS)["n"]]


def records(path):
    chunks = RawSource(path, None, None).rows(ReadOptions(everything=True))
    return by_id(row for chunk in chunks for row in pa.table(chunk.columns).to_pylist())


def by_id(found):
    return sorted(found, key=lambda row: row["n"])


class Delta:
    def __init__(self, folder, partitioned=False):
        self.path, self._partitions = folder / "clicks", ["site"] if partitioned else None

    def write(self, table, mode="append"):
        deltalake.write_deltalake(
            self.path, table, mode=mode, partition_by=self._partitions, schema_mode="merge"
        )

    def delete(self, condition):
        deltalake.DeltaTable(self.path).delete(condition)


class Iceberg:
    def __init__(self, folder, partitioned=False):
        self.path = folder / "clicks"
        catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=folder.as_uri())
        catalog.create_namespace("shop")
        self.table = catalog.create_table("shop.clicks", rows([]).schema, f"file://{self.path}")
        if partitioned:
            self.table.update_spec().add_identity("site").commit()

    def write(self, table, mode="append"):
        self.table.update_schema().union_by_name(table.schema).commit()
        getattr(self.table, mode)(table)

    def delete(self, condition):
        self.table.delete(condition)


@pytest.fixture(params=[Delta, Iceberg])
def kind(request):
    return request.param


def test_a_table_has_only_its_current_rows_and_columns(kind, tmp_path):
    table = kind(tmp_path / "a lake", partitioned=True)
    table.write(rows(range(100, 106)))
    table.write(rows(range(9)), "overwrite")
    table.delete("n = 4")
    table.write(rows([20, 21]).append_column("price", [[1.5, 2.5]]))
    expected = [row | {"price": None} for row in rows([0, 1, 2, 3, 5, 6, 7, 8]).to_pylist()]
    expected += rows([20, 21]).append_column("price", [[1.5, 2.5]]).to_pylist()
    for path in (table.path, table.path.parent, f"{table.path.parent}/*", f"{table.path.parent}/**"):
        assert records(path) == expected
    assert ids(table.path) == [0, 3, 6, 21, 1, 7, 2, 5, 8, 20]
    shutil.move(table.path, tmp_path / "moved")
    assert records(tmp_path / "moved") == records((tmp_path / "moved").as_uri()) == expected
    raw = next((tmp_path / "moved").rglob("site=c/*.parquet"))
    for path in (raw, raw.parent, tmp_path / "moved/*", tmp_path / "**/*.parquet", f"file://{raw.parent}"):
        with pytest.raises(sg.DataError, match=f"part of the {kind.__name__}.* table .*moved, .*own folder"):
            expand_paths(path)


def test_commits_do_not_change_a_snapshot(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_TABLE_CHUNK_ROWS", 4)
    table = kind(tmp_path)
    for start in (0, 10, 20):
        table.write(rows(range(start, start + 10)))
    snapshot, running = expand_paths(table.path), dataset(table.path, **IDS)
    fingerprint, batches = running.fingerprint(), running.batches()
    first = [next(batches), next(batches)]
    table.write(rows([99]), "overwrite")
    expected = {"n": [[n] for n in range(30)]}
    assert examples([*first, *batches]) == examples(running) == read(snapshot, **IDS) == expected
    assert examples([*first, *dataset(snapshot, **IDS).batches(first[-1].cursor)]) == expected
    assert running.fingerprint() == fingerprint != dataset(table.path, **IDS).fingerprint()
    assert ids(table.path) == [99]
    with pytest.raises(sg.DataError, match="is not text; give its `format` as parquet"):
        read(table.path, use_var=[var("n")])


def test_a_run_records_its_snapshot(tmp_path):
    table = Delta(tmp_path)
    table.write(rows(range(50)))
    table.write(rows(range(30)), "overwrite")
    run = sg.train(model="lr", train=table.path, out=tmp_path / "run", epochs=1, ignore=["n"])
    recorded = yaml.safe_load((tmp_path / "run/resolved.yaml").read_text())["train"]
    table.delete("n >= 10")
    assert [len(run.predict(data)["click"]) for data in (recorded, table.path)] == [30, 10]


def test_tables_on_s3(tmp_path, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "a", "secret": "b"})
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        store = s3fs.S3FileSystem()
        store.mkdir("lake")
        for kind in (Delta, Iceberg):
            table, url = kind(tmp_path / kind.__name__, partitioned=True), f"s3://lake/{kind.__name__}"
            table.write(rows(range(6)))
            table.delete("n = 4")
            store.put(str(table.path.parent), url, recursive=True)
            shutil.rmtree(table.path)
            assert ids(url) == ids(f"{url}/clicks/") == [0, 3, 1, 2, 5]
            with pytest.raises(sg.DataError, match="give the table's own folder"):
                expand_paths(f"{url}/**/*.parquet")
    finally:
        server.stop()


def test_a_missing_library_or_file_is_named(kind, tmp_path, monkeypatch):
    table, extra = kind(tmp_path), kind.__name__.lower()
    table.write(rows(range(3)))
    (lost := next(table.path.rglob("*.parquet"))).unlink()
    with pytest.raises(sg.DataError, match=lost.name):
        ids(table.path)
    monkeypatch.setitem(sys.modules, f"slotgraph.executor.data.files.lakes.{extra}", None)
    with pytest.raises(sg.DataError, match=rf"pip install 'slotgraph\[{extra}\]'"):
        ids(table.path)


def commit(path, version, *actions):
    write(path / f"_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


def z85(data):
    ours = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    theirs = bytes(base64.b85encode(struct.pack(">I", digit))[-1] for digit in range(85))
    return base64.b85encode(data, pad=True).translate(bytes.maketrans(theirs, ours)).decode()


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_deletion_vectors_and_mapped_columns(tmp_path, monkeypatch, mapping):
    monkeypatch.setattr(parquet, "_TABLE_CHUNK_ROWS", 4)
    path = tmp_path / "a table"
    table = rows(range(30)).append_column("user", [[{"age": n} for n in range(30)]])
    settings = {"delta.enableDeletionVectors": "true", "delta.columnMapping.mode": mapping}
    deltalake.write_deltalake(path, table, partition_by=["site"], configuration=settings)
    actions = map(json.loads, (path / f"_delta_log/{0:020}.json").read_text().splitlines())
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + pyroaring.BitMap([0, 5]).serialize()
    vector = {"storageType": "i", "pathOrInlineDv": z85(bitmap), "sizeInBytes": len(bitmap), "cardinality": 2}
    changes = []
    for added in (action["add"] for action in actions if "add" in action):
        changes += [{"remove": {"path": added["path"], "dataChange": True}}]
        changes += [{"add": added | {"deletionVector": vector}}]
    commit(path, 1, *changes)
    found = records(path)
    assert [row["n"] for row in found] == [*range(3, 15), *range(18, 30)]
    assert found == by_id(pa.table(deltalake.DeltaTable(path).scan()).flatten().to_pylist())


def test_an_unknown_delta_feature_is_refused(tmp_path):
    table = Delta(tmp_path)
    table.write(rows(range(3)))
    features = {"readerFeatures": ["timeTravelling"], "writerFeatures": ["timeTravelling"]}
    commit(table.path, 1, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(sg.DataError, match=r"(?s)Delta Lake table .*timeTravelling"):
        ids(table.path)


def test_spark_times_in_a_delta_table(tmp_path):
    table = pa.table({"n": [1], "until": [datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)]})
    deltalake.write_deltalake(tmp_path, table)
    pq.write_table(table, next(tmp_path.glob("*.parquet")), use_deprecated_int96_timestamps=True)
    assert records(tmp_path)[0]["until"].startswith("9999-12-31")


@pytest.mark.parametrize("content", [DataFileContent.POSITION_DELETES, DataFileContent.EQUALITY_DELETES])
def test_iceberg_delete_files(tmp_path, content):
    table = Iceberg(tmp_path)
    table.write(rows(range(6)))
    (task,) = table.table.scan().plan_files()
    pq.write_table(pa.table({"file_path": [task.file.file_path] * 2, "pos": [1, 4]}), path := tmp_path / "d")
    sizes = {"record_count": 2, "file_size_in_bytes": path.stat().st_size}
    deletes = DataFile.from_args(
        content=content, file_path=path.as_uri(), file_format=FileFormat.PARQUET, partition=Record(), **sizes
    )
    deletes.spec_id = 0
    with table.table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(deletes)
    if content == DataFileContent.POSITION_DELETES:
        assert ids(table.path) == [0, 2, 3, 5]
    else:
        with pytest.raises(sg.DataError, match=r"Iceberg table .*equality deletes"):
            ids(table.path)


def test_iceberg_columns_are_followed_by_their_ids(tmp_path):
    table = Iceberg(tmp_path)
    table.write(rows([1]))
    table.table.update_schema().rename_column("site", "place").delete_column("click").commit()
    table.table.update_schema().add_column("click", LongType()).commit()
    assert records(table.path) == [{"n": 1, "place": "c", "click": None}]


def test_icebergs_current_metadata_is_never_a_guess_among_rivals(tmp_path):
    table = Iceberg(tmp_path)
    table.write(rows([1]))
    earlier = Path(*expand_paths(table.path))
    table.write(rows([2]))
    current = Path(*expand_paths(table.path))
    assert current.as_uri() == table.table.metadata_location
    # Properties could make the library import a module of the table's choice.
    lost = json.loads(earlier.read_text()) | {"properties": {"py-io-impl": "antigravity_of_tables.IO"}}
    rival = write(current.with_name(f"{current.name[:5]}-{uuid.UUID(int=1)}.metadata.json"), json.dumps(lost))
    with pytest.raises(sg.DataError, match="only its catalog knows"):
        ids(table.path)
    assert (ids(current), ids(rival)) == ([1, 2], [1])
    write(current.with_name("version-hint.text"), current.name.removesuffix(".metadata.json") + "\n")
    assert ids(table.path) == [1, 2]


@pytest.fixture(params=["local", "remote"])
def folder_of(request, tmp_path):
    def make(files):
        for name, content in files.items():
            write(tmp_path / name, content)
        if request.param == "local":
            return str(tmp_path)
        memory.pipe({f"{tmp_path}/{name}": content.encode() for name, content in files.items()})
        return f"memory:/{tmp_path}"

    memory = fsspec.filesystem("memory")
    yield make
    if memory.exists(str(tmp_path)):
        memory.rm(str(tmp_path), recursive=True)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("Hudi", [".hoodie/hoodie.properties"]),
        ("Paimon", ["snapshot/LATEST", "schema/schema-0", "manifest/manifest-1"]),
        ("Lance", ["_versions/1.manifest", "data/a.lance"]),
        ("Hive ACID", ["delta_0000002_0000002_0000/bucket_00000"]),
        ("DuckLake", [f"ducklake-{uuid.UUID(int=1)}.parquet"]),
    ],
)
def test_other_tables_are_refused_by_name(folder_of, name, files):
    top = folder_of({f"t/{file}": "x" for file in [*files, "day=1/a.parquet"]})
    for path in ("", "/t", "/t/day=1", "/t/day=1/a.parquet", "/**/*.parquet"):
        with pytest.raises(sg.DataError, match=f"/t is a {name} table"):
            expand_paths(top + path)


@pytest.mark.parametrize("compression", ["uncompressed", "zlib", "snappy", "zstd"])
def test_orc_is_refused_by_name(tmp_path, compression):
    pyarrow.orc.write_table(rows(range(999)), tmp_path / "a", compression=compression)
    with pytest.raises(sg.DataError, match="is an ORC file"):
        sg.infer_features(tmp_path)


def test_unfinished_work_is_never_matched(folder_of):
    good = ["_jobs/out/_k=1/b.parquet", "_jobs/out/day=1/a.parquet"]
    bad = [
        "_temporary/0/day=1/c.parquet",
        "day=1/.staging/d.parquet",
        "day=1/e.parquet._COPYING_",
        "_SUCCESS",
    ]
    top = folder_of(dict.fromkeys([*good, *(f"_jobs/out/{name}" for name in bad)], "x"))
    for pattern in ("", "/", "/*", "/**", "/**/*.parquet", "/*/*", "/**/*"):
        assert expand_paths(f"{top}/_jobs/out{pattern}") == [f"{top}/{name}" for name in good]
    assert expand_paths(f"{top}/_j*/out/_temporary/**/*.parquet") == [f"{top}/_jobs/out/{bad[0]}"]


def test_a_spark_stream_has_only_its_committed_files(folder_of):
    def log(*numbers):
        paths = (f"s3a://elsewhere/out/day=1/part-{number}.csv" for number in numbers)
        return "\n".join(["v1", *(json.dumps({"path": path, "action": "add"}) for path in paths)])

    logs = {"8": log(0), "9.compact": log(1, 2), "10": log(4), ".11.tmp": log(5)}
    files = {f"out/day=1/part-{number}.csv": "x" for number in range(6)}
    top = folder_of(files | {f"out/_spark_metadata/{name}": text for name, text in logs.items()})
    for path in ("", "/out", "/out/day=1", "/out/*/*.csv"):
        assert expand_paths(top + path) == [f"{top}/out/day=1/part-{number}.csv" for number in (1, 2, 4)]
    with pytest.raises(sg.DataError, match=r"part-3\.csv was never committed"):
        expand_paths(f"{top}/out/day=1/part-3.csv")


def test_a_databricks_folder_has_only_its_committed_files(folder_of):
    old, current, unfinished = (f"part-00000-tid-{write}-a-c000.csv" for write in (1, 2, 3))
    files = dict.fromkeys([old, current, unfinished, "_started_1", "_started_2", "_started_3"], "")
    files["_committed_1"] = json.dumps({"added": [old], "removed": []})
    files["_committed_2"] = json.dumps({"added": [current], "removed": [old]})
    top = folder_of(files)
    assert expand_paths(top) == expand_paths(f"{top}/*.csv") == [f"{top}/{current}"]
    with pytest.raises(sg.DataError, match="_committed_3 is damaged"):
        expand_paths(folder_of({"_committed_3": '{"added": ['}))
