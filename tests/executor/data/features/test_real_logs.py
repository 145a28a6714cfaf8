"""Kinds of columns, records, containers and labels that are easy to misread."""

import datetime
import decimal
import json
import unicodedata
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.fitted import FittedFeatures
from tests.executor.data.support import examples, read, write

RAW = {"encoding": "hash"}  # the keys themselves, so that nothing hides among the unknown values


def kinds(data, **options):
    spec = sg.infer_features(data, **options)
    return {each.name: getattr(each, "part", each.kind) for each in spec.features}


def fitted(data, *features, **spec):
    return sg.fit_features({"features": list(features), **spec}, data)


def column(features, table, name="x"):
    return examples([features.transform(table).columns])[name]


def test_whole_numbers_are_codes_amounts_or_both():
    rng, size = np.random.default_rng(0), 20_000
    shop = rng.integers(3000, size=size)
    ranked = rng.zipf(1.3, size) % 5000  # ids that were numbered by their frequency
    table = {
        "scattered": rng.choice(10**6, 3000, replace=False)[shop],
        "dense": shop,
        "visits": rng.lognormal(3, 1.5, size).astype(int),
        "ranked": ranked,
        "cents": 100 * rng.integers(3000, size=size) + rng.choice([0, 50, 99], size),
        "click": (rng.random(size) < rng.choice([0.1, 0.9], 5000)[ranked]) * 1,
    }
    both = {
        f"{name}{end}": kind
        for name in ("dense", "ranked", "cents")
        for end, kind in (("", "numeric"), ("_id", "categorical"))
    }
    assert kinds(table) == {"scattered": "categorical", "visits": "numeric"} | both
    stated = kinds(table, categorical=["dense", "Visits"], numeric=["scattered", "ranked", "cents"])
    assert stated == {
        "scattered": "numeric",
        "dense": "categorical",
        "visits": "categorical",
        "ranked": "numeric",
        "cents": "numeric",
    }
    with pytest.raises(sg.DataError, match="did you mean 'dense'"):
        kinds(table, categorical="dence")


@pytest.mark.parametrize("separator", "|^;,")
def test_a_few_lists_among_single_items(separator):
    items = [f"i{n % 40}" for n in range(2000)]
    items[700] = separator.join(["i3", "i9", "i1"])
    (feature,) = sg.infer_features({"x": items}, label=[]).features
    assert (feature.kind, feature.separator) == ("sequence", separator)
    items[700] = f"Smith{separator} John"
    assert kinds({"x": items}, label=[]) == {"x": "categorical"}


def test_weighted_tags(either_parser):
    table = {"x": ["a:0.5|b:2", "b:0.25", None, "c:1e-1|a:3"] * 5}
    features = sg.fit_features(sg.infer_features(table, label=[]), table)
    assert features.outputs[0].rows == 2 + 3
    assert column(features, {"x": ["b:0.5|a"]}, "x_weight") == [[0.5, 1]]
    assert column(features, {"x": ["b:0.5|a"]}) == [[3, 2]]
    assert kinds({"x": ["12:30", "07:45"] * 9}, label=[]) == {"x": "categorical"}


def test_infinities_and_marks_for_missing_numbers(either_parser):
    table = {"x": [f"{n / 7:.2f}" for n in range(200)] + ["inf", "-Infinity", "-", "?"]}
    features = sg.fit_features(sg.infer_features(table, label=[]), table)
    (low,), (high,), *odd = column(features, {"x": ["0", "28", "inf", "-inf", float("inf"), "-", " ? "]})
    assert (low, odd) == (1, [[high], [1], [high], [0], [0]])
    table["x"] += ["n.a.", "-999"]
    with pytest.raises(sg.DataError, match=r"row 204: column 'x': 'n.a.' .*--missing"):
        sg.fit_features(sg.infer_features(table, label=[]), table)
    features = sg.fit_features(sg.infer_features(table, label=[], missing=["n.a.", -999]), table)
    assert column(features, {"x": ["n.a.", -999.0, -998]}) == [[0], [0], [1]]


def test_large_weights_get_a_logarithm(tmp_path):
    path = write(tmp_path / "a", "".join(f"{n % 2} {n % 2}:1 9:{900_000_000 + n}\n" for n in range(20)))
    weights = read(path, features=sg.fit_features(sg.infer_features(path), path))["features_weight"]
    assert weights[0] == pytest.approx([np.log(2), np.log(9e8)])


def test_large_numbers_keep_their_precision(either_parser):
    table = {"x": np.arange(600) + 1_700_000_000}
    for options, count in (({"standardize": True}, 600), ({"buckets": 16}, 16)):
        assert (
            len(np.unique(column(fitted(table, {"name": "x", "kind": "numeric", **options}), table))) == count
        )


def scored(tmp_path, text, *names, **options):
    """The cells of each record, as they are when it is scored."""
    spec = {"features": [{"name": name, "kind": "numeric"} for name in names], "labels": ["click"]}
    features = FittedFeatures(sg.infer_features({"a": [0.5]}, label=[]).of(spec), {}).for_prediction()
    found = read(write(tmp_path / "a.csv", text), features=features, **options)
    return [[value for (value,) in row] for row in zip(*found.values(), strict=True)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("u,v\n1,2\n,\n\n3,4\n", [[1, 2], [0, 0], [3, 4]]),
        ('u;v\r\n"";""\r\n3;4\r\n', [[0, 0], [3, 4]]),
        ("u,v\n1,2\nu,v\n3,4\n\ufeffu,v\n5,6\n", [[1, 2], [3, 4], [5, 6]]),
        ('"u","v"\n1,2\n"u","v"\n3,4\n', [[1, 2], [3, 4]]),
        ('u,note,v\n1,"two\nlines",2\n3,,4\n', [[1, 2], [3, 4]]),
        ("u::v\n1::2\n3::\n", [[1, 2], [3, 0]]),
        ('{"u": 1, "v": 2}\n{}\n\n{"v": "4"}', [[1, 2], [0, 0], [0, 4]]),
    ],
)
def test_each_record_is_scored_once(either_parser, tiny_chunks, tmp_path, text, expected):
    assert scored(tmp_path, text, "u", "v") == expected


def test_a_blank_line_is_a_record_of_one_column(tiny_chunks, tmp_path):
    assert scored(tmp_path, "u\n" + "1\n\n\n" * 80 + '""\n2\n\n\n', "u") == [[1], [0], [0]] * 80 + [[0], [2]]


def test_records_that_would_shift_are_refused(tmp_path):
    text = 'u\ttitle\tv\n1\t"Big sale\t2\n3\tplain\t4\n5\tmonitor 24"\t6\n'
    with pytest.raises(sg.DataError, match=r"a.csv:2: a quote joins this line to the next 2.*`quoted`"):
        scored(tmp_path, text, "u", "v")
    assert len(scored(tmp_path, text, "u", "v", format={"name": "csv", "quoted": False})) == 3
    assert scored(tmp_path, text, "u", "v", format={"name": "csv", "quoted": True}) == [[1, 6]]
    with pytest.raises(sg.DataError, match=r"a.csv:3: the header comes again.* another order"):
        scored(tmp_path, "u,v\n1,2\nv,u\n4,3\n", "u", "v")
    with pytest.raises(sg.DataError, match=r"b.csv:2: too many columns.*a list .* needs quotes"):
        sg.infer_features(write(tmp_path / "b.csv", "uid,hist,click\n" + "13,[1,7],1\n13,[1,7,24],0\n" * 3))


def test_headers_of_numbers_and_files_without_one(tmp_path):
    assert list(kinds(write(tmp_path / "a", "click,buy,101,205\n" + "1,0,7,31\n0,1,8,44\n" * 5))) == [
        "buy",
        "101",
        "205",
    ]
    assert list(kinds(write(tmp_path / "b", "0,1,2\n5,6,7\n"), label=[])) == ["0", "1", "2"]
    path = write(tmp_path / "c", "".join(f"{n}::{n % 3}::{n % 2}\n" for n in range(1, 41)))
    assert (
        read(path, features=sg.fit_features(sg.infer_features(path, label="c2"), path))["c2"]
        == [[1], [0]] * 20
    )


def test_partition_keys_are_columns(either_parser, tmp_path):
    root = tmp_path / "run=7"
    for site in ("a%20b", "c", "__HIVE_DEFAULT_PARTITION__"):
        write(root / f"csv/site={site}/day=2024-03-07/part-0", "click,x\n" + "0,p\n1,q\n" * 20_000)
    frame = pd.DataFrame({"site": ["a b", "c"], "day": "2024-03-07", "click": [0, 1], "x": "p"})
    frame.to_parquet(root / "parquet", partition_cols=["site", "day"])
    for folder in ("csv", "parquet", "csv/*/*/part-0"):
        assert kinds(root / folder).keys() - {"day_weekday"} == {"x", "site"}
    assert "day_weekday" in kinds(root / "csv")
    features = fitted(frame, {"name": "site", "kind": "categorical", **RAW}, labels=["click"])
    keys = column(features, [{"site": each, "click": 0} for each in (None, "a b", "c")], "site")
    # The three files have the same content, and so they must not share their cached examples.
    assert read(root / "csv", features=features, batch_size=9999)["site"][::40_000] == keys
    assert read(root / "parquet", features=features)["site"] == keys[1:]


def test_unusual_arrow_types(either_parser, tmp_path, caplog):
    ids = [uuid.UUID(int=n) for n in (1, 2)]
    table = {
        "user": [{"age": 30, "home": {"city": "a"}}, None],
        "tags": pa.array([[("x", 0.5)], None], pa.map_(pa.string(), pa.float32())),
        "attributes": pa.array([[("os", "ios")], []], pa.map_(pa.string(), pa.string())),
        "views": [[{"item": 7}, {"item": 8}], []],
        "device": pa.array([each.bytes for each in ids], pa.uuid()),
        "hash": [b"\xff\x01", b"ok"],
        "seen": pa.array([[1, 2], [3]], pa.list_view(pa.int32())),
        "price": [decimal.Decimal("1.50"), None],
        "grid": [[[1]], [[2]]],
        "click": [0, 1],
    }
    pq.write_table(pa.table(table), path := tmp_path / "a.parquet")
    spec = sg.infer_features(path).to_json()
    assert "the column 'grid' is left out" in caplog.text
    spec["features"] = [each | (RAW if "encoding" in each else {}) for each in spec["features"]]
    features = sg.fit_features(spec, path)
    plain = {
        "user.age": [30, None],
        "user.home.city": ["a", None],
        "tags": ["x", ""],
        "tags_value": [[0.5], []],
    }
    plain |= {"attributes": ["os=ios", ""], "views.item": ["7 8", ""], "device": list(map(str, ids))}
    plain |= {"hash": [b"\xff\x01", "ok"], "seen": ["1 2", "3"], "price": [1.5, None], "click": [0, 1]}
    assert read(path, features=features) == examples([features.transform(plain).columns])
    assert [each.name for each in features.spec.features] == [
        name for name in plain if name not in ("tags_value", "click")
    ]
    caplog.clear()
    sg.infer_features(path, ignore=["grid"])
    assert not caplog.text


def random_frame(rng, size=60):
    def some(values):
        return [values[at] for at in rng.integers(len(values), size=size)]

    start = datetime.datetime(2024, 3, 7)
    times = [start + datetime.timedelta(seconds=int(each)) for each in rng.integers(10**6, size=size)]
    times = some([times, [each.replace(hour=0, minute=0, second=0) for each in times]])[0]
    return pd.DataFrame(
        {
            "click": some([True, False]),
            "user": np.array(some([1, 2**53 + 1, 2**64 - 1]), np.uint64),
            "code": some([5, 17, None]),
            "city": some(["Zürich", "São Paulo", 'the "Big", Apple', "東京", None, "007"]),
            "price": np.array(some([0.7, 0.1, 1e-7, 123456.7, np.nan, np.inf]), np.float32),
            "stamp": rng.integers(1000, size=size) + 1_700_000_000_000,
            "when": pd.to_datetime(times).tz_localize(some([None, "UTC", "Asia/Kolkata"])[0]),
            "tags": [some(["a", "b c", "é"])[: rng.integers(4)] for _ in range(size)],
            "title": some(["Crème brûlée, for two", "a\nb", None]),
        }
    )


@pytest.mark.parametrize("seed", range(6))
def test_every_container_gives_the_same_features(either_parser, tmp_path, seed):
    frame = random_frame(np.random.default_rng(seed))
    kinds = {
        "user": "categorical",
        "code": "categorical",
        "city": "categorical",
        "tags": "sequence",
        "title": "text",
    }
    features = [{"name": name, "kind": kind, **RAW} for name, kind in kinds.items()]
    features += [{"name": name, "kind": "numeric", "buckets": 8} for name in ("price", "stamp")]
    features += [
        {"name": "when", "kind": "time", **RAW},
        {"name": "stamp", "kind": "time", "parts": ["minute"], **RAW},
    ]
    features += [{"name": "moment", "column": "when", "kind": "categorical", **RAW}]
    spec = {"labels": ["click"], "features": features}
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "a.tsv", index=False, sep="\t", float_format="%s")
    frame.to_parquet(tmp_path / "a.parquet")
    decomposed = unicodedata.normalize("NFD", (tmp_path / "a.csv").read_text()).replace("o P", "o\xa0P")
    write(tmp_path / "mac.csv", decomposed)
    rows = frame.assign(price=frame["price"].astype(str).astype(float)).astype(object).to_dict("records")
    write(
        tmp_path / "a.jsonl", "".join(json.dumps(row, default=pd.Timestamp.isoformat) + "\n" for row in rows)
    )
    expected = sg.fit_features(spec, frame)
    values = examples([expected.transform(frame).columns])
    assert examples([expected.transform(rows).columns]) == values
    assert values["when_hour"] == [[hour] for hour in pd.to_datetime(frame["when"], utc=True).dt.hour]
    for path in tmp_path.iterdir():
        features = sg.fit_features(spec, path)
        np.testing.assert_equal(features.to_state()[1], expected.to_state()[1])
        assert read(path, features=features) == values, path
        assert sg.infer_features(path).features == sg.infer_features(frame).features, path


def test_the_first_version_keeps_its_keys(either_parser):
    cells = {"x": ["é", "e\u0301", "2024-03-07", "2024-03-07 00:00:00", "a b", "a\xa0b"]}
    old, new = (
        fitted(cells, {"name": "x", "kind": "categorical", **RAW}, version=version) for version in (1, 2)
    )
    document, arrays = old.to_state()
    assert (
        document["version"] == 1 and "version" not in document["spec"] and new.to_state()[0]["version"] == 2
    )
    assert [
        len(np.unique(column(each, cells))) for each in (FittedFeatures.from_state(document, arrays), new)
    ] == [6, 3]


@pytest.mark.parametrize(
    ("values", "positive", "expected"),
    [
        (["yes", "No", " Y", "n"], None, [1, 0, 1, 0]),
        (["yes", "no"], "Yes", [1, 0]),
        (["Buy", "view", "buy"], "buy", [1, 0, 1]),
        ([5, 3, 4.0], [4, "5"], [1, 0, 1]),
        (["5", "3.5", "4"], ">=4", [1, 0, 1]),
        ([5, 3, 4, 1], [">4", "<3"], [1, 0, 0, 1]),
        ([">50K", "<=50K"], ">50K", [1, 0]),
        ([">50", "<=50"], ">50", [1, 0]),
    ],
)
def test_labels(either_parser, values, positive, expected):
    table = {"y": values, "x": [1] * len(values)}
    features = fitted(table, {"name": "x", "kind": "numeric"}, labels=[{"name": "y", "positive": positive}])
    assert column(features, table, "y") == [[each] for each in expected]


def test_labels_that_match_nothing_are_listed():
    table, x = {"y": ["sold", "kept", "kept"], "x": [1] * 3}, {"name": "x", "kind": "numeric"}
    with pytest.raises(sg.DataError, match=r"0 in every.*'bought'.*'kept' \(2\), 'sold' \(1\)"):
        fitted(table, x, labels=[{"name": "y", "positive": "bought"}])
    with pytest.raises(sg.DataError, match="row 0: column 'y': 'sold' is not a number"):
        fitted(table, x, labels=[{"name": "y", "positive": ">=4"}])


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_parts_of_times_are_pandas_own(either_parser, zone):
    seconds = np.random.default_rng(0).integers(10**8, 4 * 10**9, 300)
    times = pd.to_datetime(seconds, unit="s", utc=True)
    local, parts = times.tz_convert(zone or "UTC"), ["minute", "hour", "weekday", "day", "month", "year"]
    features = fitted({"x": seconds}, {"name": "x", "kind": "time", "parts": parts, "timezone": zone, **RAW})
    for cells in (
        seconds,
        seconds * 1000,
        [each.isoformat() for each in times.tz_convert("Asia/Tokyo")],
        pa.array(times),
    ):
        found = features.transform({"x": cells}).columns
        assert {part: found[f"x_{part}"].ravel().tolist() for part in parts} == {
            part: getattr(local, part.replace("weekday", "day_of_week")).tolist() for part in parts
        }


def test_stated_time_formats(either_parser):
    table = {"hour": [14102123, 14102200, 9010105]}
    with pytest.raises(sg.DataError, match=r"row 0: column 'hour': '14102123' is not a time.*--time-format"):
        sg.fit_features(sg.infer_features(table, label=[], time="hour"), table)
    features = fitted(table, {"name": "hour", "kind": "time", "format": "YYMMDDHH", **RAW})
    assert [column(features, table, f"hour_{part}") for part in ("hour", "weekday")] == [
        [[23], [0], [5]],
        [[1], [2], [3]],
    ]
    with pytest.raises(sg.DataError, match="could be Unix seconds or YYYYMMDDHH"):
        sg.infer_features({"hour": [2024030723]}, label=[], time="hour")
    with pytest.raises(sg.DataError, match="'soon' is not one of s, ms"):
        fitted(table, {"name": "hour", "kind": "time", "format": "soon"})


def test_local_dates_are_times_where_they_can_be_read_one_way(caplog):
    assert kinds({"x": ["3/26/2024 9:15", "3/2/2024 17:00"]}, label=[]) == {
        "x_hour": "hour",
        "x_weekday": "weekday",
    }
    assert kinds({"x": ["07 Mar 2024", None]}, label=[]) == {"x_weekday": "weekday"} and not caplog.text
    assert kinds({"x": ["03/04/2024", "05/04/2024"]}, label=[]) == {"x": "categorical"}
    assert "could be %d/%m/%Y or %m/%d/%Y" in caplog.text


def test_grouped_amounts_with_decimal_commas(tmp_path):
    assert kinds(write(tmp_path / "a", "click;x\n1;2 776,75\n0;12,5\n")) == {"x": "numeric"}
    with pytest.raises(sg.DataError, match="one JSON array; save it as JSON Lines"):
        kinds(write(tmp_path / "b", '[\n  {\n    "x": 1\n  }\n]'))


def test_crosses_of_features_and_lists(either_parser):
    table = {"price": np.arange(40.0), "tags": ["a b", "b", "", "a"] * 10, "site": list("pq") * 20}
    price, tags = {"name": "price", "kind": "numeric", "buckets": 2}, {"name": "tags", "kind": "sequence"}
    cross = {"name": "x", "kind": "cross", "columns": ["site"], "features": ["price", "tags"]}
    found, meanings = column(fitted(table, cross, price, tags), table), {}
    for ids, (amount, text, site) in zip(found, zip(*table.values(), strict=True), strict=True):
        for id, tag in zip(ids, text.split(), strict=True):
            assert meanings.setdefault(id, (amount >= 20, tag, site)) == (amount >= 20, tag, site)
    assert len(set(meanings.values())) == len(meanings) == 8
    with pytest.raises(sg.DataError, match="crosses 'tags', which is no feature"):
        fitted(table, cross, price)
