"""A column means the same whatever its file, its neighbours and its type."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.formats import parquet
from slotgraph.executor.data.formats.format import Request
from tests.executor.data.support import examples, read, write


def raw(path, format=None):
    chunks = RawSource(path, format, None).rows(Request(everything=True))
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
    kinds = {each.name: each.kind for each in sg.infer_features(path).features}
    assert kinds == {"base score": "numeric", "u": "sequence", "base": "sequence"}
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
    monkeypatch.setattr(parquet, "_MAX_JOB_ROWS", 2)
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
