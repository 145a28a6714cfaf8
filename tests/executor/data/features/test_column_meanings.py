"""A column means the same whatever its file, its neighbours and its type."""

import datetime
import hashlib
import json
from pathlib import Path

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.infer import first_rows
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.formats import parquet
from slotgraph.executor.data.formats.format import ReadOptions
from tests.executor.data.support import examples, read, write


def raw(path, format=None):
    chunks = RawSource(path, format, None).rows(ReadOptions(everything=True))
    return [row for chunk in chunks for row in pa.table(chunk.columns).to_pylist()]


def test_vowpal_wabbits_text_values_base_scores_and_unnamed_features(either_parser, tmp_path):
    text = "1 2 0.25 'a |u:2 city:paris city:rome:west age:3 |base :0.5 :7 x\n-1 1 -3 b|u city\n1 |u :z\n"
    rows = raw(path := write(tmp_path / "a", text))
    assert {name: [row[name] for row in rows] for name in rows[0]} == {
        "tag": [["a"], ["b"], []],
        "label": [["1"], ["-1"], ["1"]],
        "weight": [["2"], ["1"], ["1"]],
        "base score": [["0.25"], ["-3"], []],
        "u": [["city:paris", "city:rome:west", "age"], ["city"], [":z"]],
        "u_value": [["1", "1", "6"], ["1"], ["1"]],
        "base": [["0", "1", "x"], [], []],
        "base_value": [["0.5", "7", "1"], [], []],
    }
    assert kinds(path) == {"base score": "numeric", "u": "sequence", "base": "sequence"}
    for line in ("1 |u x:1,5", "1 |u x:NaN", "1 |u x:", "1 1 tag |u x", "1 1 1 1 |u x"):
        with pytest.raises(sg.DataError, match=r"b:1: '.*' (is not|follows)"):
            raw(write(tmp_path / "b", line), "vw")


@pytest.mark.parametrize(
    ("format", "lines"),
    [
        ("vw", ["1 |a x |A x", "0 |a x", "1 |A x", "0 |Tag x |Weight x |Label x"]),
        ("slot", ["label:1 a_b:5 A_B:5", "label:0 a_b:5", "label:1 A_B:5"]),
        (
            "jsonl",
            [json.dumps({"label": len(keys) % 2, **dict.fromkeys(keys, "x")}) for keys in ("aA", "a", "A")],
        ),
    ],
)
def test_names_that_differ_in_case_are_not_confused(either_parser, tmp_path, format, lines):
    path = write(tmp_path / "all", "\n".join(lines * 3))
    features = sg.fit_features(sg.infer_features(path, format=format), path)
    for reading in (features, features.for_prediction()):
        together = read(path, features=reading)
        for number, line in enumerate(lines):
            alone = read(write(tmp_path / "one", line), features=reading)
            assert alone == {name: [values[number]] for name, values in together.items()}
            if format == "jsonl":
                assert examples([reading.transform([json.loads(line)]).columns]) == alone


def test_int96_times_have_every_year_and_their_nanoseconds(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_CHUNK_ROWS", 2)
    times = [datetime.datetime(year, 12, 31) for year in (9999, 2024, 1, 2263, 1676)] + [None]
    columns = {
        "at": times,
        "all": [[each] for each in times],
        "user": [{"at": each, "n": 1} for each in times],
    }
    columns["fine"] = pa.array(range(6), pa.timestamp("ns"))
    pq.write_table(pa.table(columns), path := tmp_path / "a", 4, use_deprecated_int96_timestamps=True)
    for number, (time, row) in enumerate(zip(times, raw(path), strict=True)):
        found = [
            text and datetime.datetime.fromisoformat(text)
            for text in (row["at"], *row["all"], row["user.at"])
        ]
        assert found == [time] * 3
        assert row["fine"] == f"1970-01-01 00:00:00.{number:09}"
    year = {"name": "at", "kind": "time", "part": "year", "encoding": "hash"}
    found = read(path, features=sg.fit_features({"features": [year]}, path))["at"]
    assert found[:5] == [[time.year] for time in times[:5]]
    last = {"at": ["9999-12-31 23:59:59.999999", "9999-12-31T23:00:00-05:00", "0001-01-01T00:00:00+02:00"]}
    in_tokyo = sg.fit_features({"features": [year | {"timezone": "Asia/Tokyo"}]}, last)
    assert examples([in_tokyo.transform(last).columns]) == {"at": [[9999], [9999], [1]]}


def kinds(data):
    return {each.name: each.kind for each in sg.infer_features(data).features}


def save(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (frame.to_parquet if path.suffix == ".parquet" else frame.to_csv)(path, index=False)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_column_that_only_some_files_have_is_missing_in_the_others(
    either_parser, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(first_rows, "SAMPLE_ROWS", 50)
    rng = np.random.default_rng(0)
    whole = pd.DataFrame({"click": rng.integers(2, size=300), "site": rng.choice(["a", "b"], 300)})
    whole = whole.assign(old=whole.site + "x", coupon=whole.site + "y", price=rng.random(300).round(3))
    whole["tags"] = [
        ["p", "q"][: 1 + n % 2] if suffix == "parquet" else "p|q"[: 1 + n % 2 * 2] for n in range(300)
    ]
    days = [
        whole[:100][["click", "site", "old"]],
        whole[100:200][["site", "click"]],
        whole[200:].drop(columns="old"),
    ]
    for number, day in enumerate(days):
        save(day, tmp_path / f"days/{number}.{suffix}")
    save(pd.concat(days), one := tmp_path / f"one.{suffix}")
    expected = dict.fromkeys(["site", "old", "coupon"], "categorical") | {
        "price": "numeric",
        "tags": "sequence",
    }
    assert kinds(tmp_path / "days") == expected
    features = sg.fit_features(sg.infer_features(tmp_path / "days"), tmp_path / "days")
    found = read(one, features=features)
    assert read(tmp_path / "days", features=features) == found
    assert read(tmp_path / f"days/1.{suffix}", features=features) == {k: v[100:200] for k, v in found.items()}
    by_hand = {"features": [{"name": "coupon", "kind": "categorical"}], "labels": ["click"]}
    assert (
        read(tmp_path / "days", features=sg.fit_features(by_hand, tmp_path / "days"))["coupon"]
        == found["coupon"]
    )
    # A column that training always had is still needed, whatever the files beside this one have.
    save(days[0].drop(columns="site"), tmp_path / f"days/3.{suffix}")
    with pytest.raises(sg.DataError, match=rf"3\.{suffix} has no column 'site'"):
        read(tmp_path / "days", features=features.for_prediction())


def test_later_fields_partition_keys_and_table_columns_are_features(tmp_path, monkeypatch):
    monkeypatch.setattr(first_rows, "SAMPLE_ROWS", 10)
    first = pd.DataFrame({"click": [0, 1] * 10, "user": [{"os": "a"}] * 20})
    later = first.assign(user=[{"os": "a", "spent": n / 7} for n in range(20)])
    save(first, tmp_path / "files/day1/a.parquet")
    save(later, tmp_path / "files/day2/site=b/a.parquet")
    expected = {"user.os": "categorical", "user.spent": "numeric"}
    assert kinds(tmp_path / "files") == expected | {"site": "categorical"}
    for frame in (first, later):
        deltalake.write_deltalake(tmp_path / "table", frame, mode="append", schema_mode="merge")
    assert kinds(tmp_path / "table") == expected


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("sample_rows", [500, 20_000])
def test_a_partition_column_has_the_kind_that_it_has_in_a_file(tmp_path, monkeypatch, suffix, sample_rows):
    monkeypatch.setattr(first_rows, "SAMPLE_ROWS", sample_rows)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"click": rng.integers(2, size=900), "x": "p"})
    frame = frame.assign(region=rng.integers(1, 7, 900), discount=rng.choice([0, 0.5], 900))
    for (region, discount), part in frame.groupby(["region", "discount"]):
        save(part[["click", "x"]], tmp_path / f"discount={discount}/region={region}/a.{suffix}")
    assert kinds(tmp_path) == kinds(frame) and kinds(frame)["region"] == "categorical"


def test_a_joined_table_keeps_its_partition_columns(tmp_path):
    for number, brand in enumerate("ab"):
        save(pd.DataFrame({"ad": [number], "size": "s"}), tmp_path / f"brand={brand}/a.parquet")
    log = pd.DataFrame({"click": [0, 1], "ad": [0, 1]})
    spec = sg.infer_features(log, joins=[{"key": "ad", "file": str(tmp_path)}])
    assert [each.name for each in spec.features] == ["ad", "size", "brand"]


BYTES = [
    b"\xff",
    b"ff",
    b"\\xff",
    "ÿ".encode(),
    "\ufffd".encode(),
    b"\xfe",
    b"\x80\x00",
    b"8000",
    b"\0 ",
    b"\0\t",
]


def keys(data, version=3, kind="categorical"):
    spec = {"features": [{"name": "id", "kind": kind, "encoding": "hash"}], "version": version}
    features = sg.fit_features(spec, data)
    found = (
        read(data, features=features)
        if isinstance(data, Path)
        else examples([features.transform(data).columns])
    )
    return [key for row in found["id"] for key in row]


def test_bytes_that_are_not_text_equal_no_text(either_parser, tmp_path):
    expected = keys({"id": BYTES})
    assert len(set(expected)) == len(BYTES)
    assert keys({"id": ["ff", "8000"]}) == [expected[1], expected[7]]
    assert [key for value in BYTES for key in keys({"id": [value]})] == expected
    assert keys({"id": [*BYTES, 5]})[:-1] == keys({"id": [BYTES]}, kind="sequence") == expected
    binary = pa.array(BYTES)
    for column in (binary, binary.dictionary_encode(), binary.view(pa.string())):
        pq.write_table(pa.table({"id": column}), tmp_path / "a")
        assert keys(tmp_path / "a") == expected
    maps = pa.array([[("k", value) for value in BYTES]], pa.map_(pa.string(), pa.binary()))
    assert len(set(keys({"id": maps}, kind="sequence"))) == len(BYTES)
    assert keys({"id": maps}, 2, "sequence")[0] == keys({"id": ["k=ff"]}, 2)[0]


@pytest.mark.parametrize("version", [1, 2])
def test_stored_models_keep_the_keys_of_bytes(version):
    assert keys({"id": [b"\xff", b"\x80\x00", b"ok", b"\0 "]}, version) == keys(
        {"id": ["ff", "8000", "ok", "\0"]}, version
    )


def test_binary_ids_are_features_join_keys_and_example_ids(tmp_path):
    hashes = [hashlib.md5(b"%d" % n).digest() for n in range(4)]
    ids = pa.array(hashes * 5, pa.binary(16))
    pq.write_table(pa.table({"click": [0, 1] * 10, "ad": ids, "view": ids}), log := tmp_path / "log")
    pq.write_table(pa.table({"ad": hashes, "brand": list("abcd")}), tmp_path / "ads")
    spec = sg.infer_features(log, id="view", joins=[{"key": "ad", "file": str(tmp_path / "ads")}])
    found = read(log, features=sg.fit_features(spec, log))
    assert [len({key for (key,) in found[name]}) for name in ("ad", "brand")] == [4, 4]
    assert found["view"][:4] == [[each.hex()] for each in hashes]
