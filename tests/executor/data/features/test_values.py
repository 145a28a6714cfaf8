"""Values that the training data tells apart keep apart, and the same value is one in every container."""

import decimal
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import slotgraph as sg
from slotgraph.executor.data import tokens
from slotgraph.executor.data.events.event_log import EventLog, log_features
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer import first_rows
from slotgraph.executor.data.features.plan.reference import rules_of
from slotgraph.executor.data.features.vectors import read_vectors
from tests.executor.data.support import examples, read, write

RAW = {"encoding": "hash"}  # the keys themselves, so that nothing hides among the unknown values
X = {"name": "x", "kind": "categorical", **RAW}
SPELLINGS = [
    *("2.1", "2.10", "02.1", "7", "007", "+7", "7.", "7.00", "0.7e1", "-7", "-07"),
    *("1000", "1e3", "1E3", "1e+3", "0", "00", "-0", ".5", "0.5", "1", "true", "True", "TRUE", "false"),
    *("18446744073709551616", "018446744073709551616"),
]
NULL_WORDS = ["NA", "None", "null", "NULL", "nan", "NaN", "N/A", "\\N"]


def fitted(data, *features, **spec):
    return sg.fit_features({"features": list(features), **spec}, data)


def column(features, table, name="x"):
    return examples([features.transform(table).columns])[name]


def distinct(rows):
    return len(set(map(tuple, rows)))


def containers(folder, table):
    """The same columns as a file of each format that has nulls, and as each kind of table."""
    frame = pd.DataFrame(table)
    frame.to_parquet(folder / "a.parquet")
    frame.to_json(folder / "a.jsonl", orient="records", lines=True)
    return [folder / "a.parquet", folder / "a.jsonl", frame, pa.table(table), table, frame.to_dict("records")]


def values_in(features, data, name="x"):
    return (
        read(data, features=features)[name] if isinstance(data, str | Path) else column(features, data, name)
    )


def test_each_spelling_has_a_key_of_its_own(either_parser, tmp_path):
    table = {"x": SPELLINGS, "site": ["a"] * len(SPELLINGS)}
    pd.DataFrame(table).to_csv(tmp_path / "a.csv", index=False)
    others = [
        {"name": "list", "column": "x", "kind": "sequence", **RAW},
        {"name": "crossed", "kind": "cross", "columns": ["site", "x"], **RAW},
    ]
    features = fitted(tmp_path / "a.csv", X, *others, group="x")
    for name in ("x", "list", "crossed", "x_group"):
        expected = read(tmp_path / "a.csv", features=features)[name]
        assert distinct(expected) == len(SPELLINGS)
        assert all(values_in(features, data, name) == expected for data in containers(tmp_path, table))
    words = {"x": ["007", "7", "true", "1", "null", "nan"]}
    assert distinct(column(fitted(words, X | {"kind": "text"}), words)) == 6
    classes = fitted(table, X | {"name": "site"}, labels=[{"name": "x", "kind": "class"}])
    assert distinct(column(classes, table)) == len(SPELLINGS)


def test_the_native_keys_are_the_references(core):
    texts = ["".join(parts) for size in range(6) for parts in itertools.product("-01.e ", repeat=size)]
    texts += [*SPELLINGS, *NULL_WORDS, "18446744073709551615.0", "18446744073709551616.0", "68fd1e64"]
    offsets = np.cumsum([0, *map(len, texts)])
    keys, status = tokens.written_keys(np.frombuffer("".join(texts).encode(), np.uint8), offsets)
    assert list(zip(keys.tolist(), status.tolist(), strict=True)) == [
        tokens.written_key(text.encode()) for text in texts
    ]


def test_a_number_has_the_key_that_its_print_has(either_parser, tmp_path):
    numbers = [5.0, -3.0, 0.0, -0.0, 2.1, 1e-4, 1.5e-5, 1e-7, 123456789012.0, 1e15, 123456789012.5, np.nan]
    pd.DataFrame({"x": numbers, "other": 1}).to_csv(tmp_path / "a.csv", index=False)
    features = fitted(tmp_path / "a.csv", X)
    expected = read(tmp_path / "a.csv", features=features)["x"]
    # A list beside them sends the chunk's lines to the careful reader.
    lines = [{"x": number, "other": [1] if at else 1} for at, number in enumerate(numbers)]
    write(tmp_path / "a.jsonl", "".join(json.dumps(line).replace("2.1,", "2.10,") + "\n" for line in lines))
    for data in (tmp_path / "a.jsonl", {"x": numbers}, {"x": np.array(numbers)}):
        assert values_in(features, data) == expected
    assert column(features, {"x": [5, "-3", 0, "0"]}) == expected[:4]
    assert column(features, {"x": [decimal.Decimal("5.00"), decimal.Decimal("2.10")]}) == [[5], expected[4]]


def test_a_large_float32_is_the_number_that_it_prints_as(either_parser):
    features = fitted({"x": [1]}, {"name": "x", "kind": "numeric", "buckets": [123456790001]})
    assert column(features, {"x": np.array([1.2345679e11], np.float32)}) == [[1]]  # it holds 123456790528


def test_bytes_are_never_their_hexadecimal_digits(either_parser, tmp_path):
    table = {"x": [b"\xff", b"ff", b"\xff\xfe", b"fffe", b"\x80\x07", b"8007"]}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    features = fitted(tmp_path / "a.parquet", X)
    expected = values_in(features, tmp_path / "a.parquet")
    assert distinct(expected) == 6 and column(features, table) == expected
    assert column(features, {"x": ["ff"]}) == expected[1:2]


def test_where_there_are_nulls_text_is_text(either_parser, tmp_path):
    table = {"x": [*NULL_WORDS, None], "amount": ["NA", *"12345678"]}
    pd.DataFrame(table).to_csv(path := tmp_path / "a.csv", index=False)
    amount = {"name": "amount", "kind": "numeric", "buckets": [3]}
    for data in containers(tmp_path, table):
        features = fitted(data, X | {"encoding": "vocabulary", "min_count": 1}, amount)
        assert values_in(features, data) == [[row] for row in (*range(2, 10), 0)]
        assert values_in(features, path) == values_in(features, data)
        assert values_in(features, data, "amount")[0] == [0]
    # A CSV has no other way to say so, and then a request's NA means what the file's did.
    assert distinct(column(fitted(path, X), table)) == 1
    assert distinct(column(fitted(path, X, null_words=False), table)) == 9
    labelled = {"x": [1, 2, 3], "y": ["None", "Buy", "NA"]}
    for positive, expected in (("buy", [[0], [1], [0]]), ("None", [[1], [0], [0]])):
        assert (
            column(fitted(labelled, X, labels=[{"name": "y", "positive": positive}]), labelled, "y")
            == expected
        )


@pytest.mark.parametrize("trained", [["False", "True"], [False, True], [0, 1], ["0.0", "1.0"]])
def test_a_column_of_booleans_takes_any_spelling(either_parser, trained):
    for spec in (sg.infer_features({"x": trained * 2}, label=[]), {"features": [X]}):
        features = sg.fit_features(spec, {"x": trained * 2})
        expected = column(features, {"x": trained})
        assert distinct(expected) == 2
        for asked in ([False, True], ["FALSE", "true"], [0, 1], np.array([False, True])):
            assert column(features, {"x": asked}) == expected


def test_spellings_that_first_come_after_the_sample_keep_apart(monkeypatch, tmp_path):
    monkeypatch.setattr(first_rows, "SAMPLE_ROWS", 100)
    monkeypatch.setattr(first_rows, "ENOUGH_VALUES", 100)
    path = write(tmp_path / "a.csv", "x_id\n" + "7\n8\n" * 100 + "\n".join(SPELLINGS * 2) + "\n")
    features = sg.fit_features(sg.infer_features(path, label=[]), path)
    assert distinct(column(features, {"x_id": SPELLINGS}, "x_id")) == len(SPELLINGS)


def test_numbers_that_are_spelt_apart_are_categories_too():
    table = {"x": ["2.1", "2.10", "2.2", "007", "7"] * 9}
    features = sg.fit_features(sg.infer_features(table, label=[]), table)
    assert distinct(column(features, table, "x_id")) == 5


def test_earlier_versions_keep_their_keys(either_parser):
    table = {"x": [*SPELLINGS, *NULL_WORDS]}
    expected = [[tokens.cell_key(text.encode())[0]] for text in SPELLINGS] + [[tokens.hash_text(b"")]] * 8
    for version in (1, 2):
        stored = FittedFeatures.from_state(*fitted(table, X, version=version).to_state())
        assert column(stored, table) == expected
        assert not {"null_words", "notations"} & set(stored.to_state()[0]["spec"])
    assert (
        distinct(
            column(fitted({"x": ["{1,2}"]}, X | {"kind": "sequence"}, version=2), {"x": ["{1,2}", "1 2"]})
        )
        == 2
    )


def test_pretrained_vectors_keep_their_spellings(tmp_path):
    words = ["7", "007", "null", "true", "1"]
    path = write(tmp_path / "a.vec", "".join(f"{word} {at} 0\n" for at, word in enumerate(words)))
    features = fitted({"x": words}, X)
    keys, values = read_vectors(str(path), None, rules_of(features.spec))
    assert keys[:, None].tolist() == column(features, {"x": words}) and values[:, 0].tolist() == [*range(5)]


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("{4,2,5}", ["4", "2", "5"]),
        ('{a,"b, c","d\\"e",f g}', ["a", "b, c", 'd"e', "f g"]),
        ("{'a', \"b's\"}", ["a", "b's"]),
        ("(007, 7)", ["007", "7"]),
        ("('a',)", ["a"]),
        ("{}", []),
        ("set()", []),
        ("(not set)", ["(not set)"]),
        ("(a)|(b, c)", ["(a)", "(b, c)"]),
    ],
)
def test_lists_in_braces_and_parentheses(either_parser, cell, items):
    features = fitted({"x": [cell]}, X | {"kind": "sequence", "separator": "|"})
    assert column(features, {"x": [cell, "a|b"]}) == column(features, {"x": [items, ["a", "b"]]})


def joined(tmp_path, table, *features, **spec):
    pq.write_table(pa.table(table), tmp_path / "side.parquet")
    joins = [{"file": str(tmp_path / "side.parquet"), "key": "ad"}]
    return fitted({"ad": table["ad"]}, *features, joins=joins, **spec)


def test_join_keys_and_joined_values_keep_apart(either_parser, tmp_path):
    table = {"ad": [*SPELLINGS, *NULL_WORDS], "x": [*NULL_WORDS, *SPELLINGS]}
    features = joined(tmp_path, table, X)
    assert column(features, {"ad": table["ad"]}) == column(fitted(table, X), table)
    side = write(tmp_path / "side.csv", "ad,x\nNA,a\nb,NA\nc,\n")
    features = fitted({"ad": ["NA"]}, X, joins=[{"file": str(side), "key": "ad"}])
    assert column(features, {"ad": ["NA", "b", "c"]}) == column(fitted(table, X), {"x": ["a", None, None]})


def test_a_rows_own_value_wins_over_the_joined_tables(either_parser, tmp_path):
    side = {"ad": [1, 2], "x": ["a", "b"], "price": [1.5, 2.5], "tags": ["p|q", "r"], "seen": [[1], [2, 3]]}
    lists = ({"name": name, "kind": "sequence", "separator": "|", **RAW} for name in ("tags", "seen"))
    spec = [X, {"name": "price", "kind": "numeric"}, *lists]
    features, unjoined = joined(tmp_path, side, *spec), fitted(side, *spec)
    asked = [
        {"ad": 1, "x": "z", "price": 0.0},
        {"ad": 2, "x": None, "tags": ["s", "t"]},
        {"ad": 9, "x": "b", "seen": "4|5"},
        {"ad": 1},
    ]
    known = {row["ad"]: row for row in pa.table(side).to_pylist()}
    merged = [known.get(row["ad"], {}) | {k: v for k, v in row.items() if v is not None} for row in asked]
    path = write(tmp_path / "a.csv", "ad,X,price,tags,seen\n1,z,0,,\n2,,,s|t,\n9,b,,,4|5\n1,,,,\n")
    pd.DataFrame(asked).to_parquet(tmp_path / "a.parquet")
    for name in ("x", "price", "tags", "seen"):
        expected = column(unjoined, merged, name)
        for data in (asked, pd.DataFrame(asked), path, tmp_path / "a.parquet"):
            assert values_in(features, data, name) == expected
        assert [column(features, [row], name)[0] for row in asked] == expected
    assert column(joined(tmp_path, side, X, version=2), asked[:1]) == column(unjoined, [known[1]])


def test_times_with_short_fields(either_parser):
    cells = ["2024-03-23 6:03", "2024-3-5 16:03:07", "2024/3/15T0:00"]
    features = fitted({"x": cells}, {"name": "x", "kind": "time", "parts": ["hour", "day"], **RAW})
    assert column(features, {"x": cells}, "x_hour") == [[6], [16], [0]]
    assert column(features, {"x": cells}, "x_day") == [[23], [5], [15]]


def test_times_on_another_clock_than_trainings_are_refused(either_parser):
    local, offset, unix = "2024-03-22 20:30:00", "2024-03-22T20:30:00+01:00", 1711135800
    hour = {"name": "x", "kind": "time", "part": "hour", **RAW}
    for trained, asked in ((local, offset), (local, unix), (local, "2024-03-22 19:30Z"), (offset, local)):
        with pytest.raises(sg.DataError, match=r"row 1: column 'x'.*`timezone`"):
            column(fitted({"x": [trained]}, hour), {"x": [trained, asked]})
        advised = fitted({"x": [trained]}, hour | {"timezone": "Europe/Paris"})
        assert column(advised, {"x": [trained, asked]}) == [[20], [20]]
    with pytest.raises(sg.DataError, match=r"row 0: column 'x'.*has no offset.*`timezone`"):
        fitted({"x": [local, offset]}, hour)
    assert column(fitted({"x": [offset]}, hour), {"x": [offset, unix]}) == [[19], [19]]


def event_features(log, format=None):
    features = [
        {"name": "item", "kind": "categorical", "encoding": "raw"},
        {"name": "item_history", "kind": "sequence", "encoding": "raw"},
        {"name": "@user", "column": "user", "kind": "categorical", **RAW},
    ]
    histories = {"user": "user", "item": "item", "length": 9}
    log = log | {"item_history": [None] * len(log["user"])}
    return fitted(log, *features, histories=histories, time={"column": "time", "format": format})


@pytest.mark.parametrize(
    ("format", "time_of"),
    [
        (None, lambda step: 1_700_000_000_999_999_997 + step),
        (None, lambda step: f"1700000000.00000000{step}"),
        (None, lambda step: f"2024-03-07T10:00:00.00000000{step}Z"),
        (None, lambda step: pd.Timestamp("2024-03-07") + pd.Timedelta(step, "ns")),
        ("order", lambda step: 2**64 - 9 + step),
        ("order", lambda step: -(2**62) + step),
    ],
)
def test_events_a_nanosecond_apart_keep_their_order(either_parser, format, time_of):
    steps = [3, 0, 5, 1, 4, 2, 5]
    log = {"user": ["u"] * 7, "item": [9 - step for step in steps], "time": pd.Series(map(time_of, steps))}
    features = event_features(log, format)
    found = EventLog(features, log_features(features).transform(log))
    expected = [[9 - earlier for earlier in range(step)] for step in steps]
    assert examples(each.columns for each in found.examples(np.arange(7)))["item_history"] == expected
    assert found.is_last.tolist() == [step == 5 for step in steps]
    stored = FittedFeatures.from_state(*features.with_states(found.events.to_states()).to_state())
    first = {name: values[:1] for name, values in log.items()}
    later = EventLog(stored, log_features(stored).transform(first))
    assert examples(each.columns for each in later.examples(np.arange(1)))["item_history"] == expected[:1]
