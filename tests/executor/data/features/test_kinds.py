"""What kind of feature a column is taken for."""

import json

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.infer import first_rows
from tests.executor.data.support import examples, read, write


def kinds(data, **options):
    spec = sg.infer_features(data, **options)
    return {each.name: getattr(each, "part", each.kind) for each in spec.features}


def test_repeated_amounts_are_numbers_and_ids_are_not():
    rng, size = np.random.default_rng(0), 16_000
    item, model = rng.integers(800, size=size), rng.integers(60, size=size)
    views = np.round(rng.lognormal(7, 1.5, 800))[item]
    horsepower = rng.choice(np.arange(50, 400), 60, replace=False)[model]
    codes = {
        "shop": rng.choice(10**6, 800)[item],
        "items": item,
        "model": model,
        "region": rng.permutation(40)[rng.zipf(1.5, size) % 40],
    }
    amounts = {
        "power": horsepower,
        "retries": np.minimum(rng.geometric(0.3, size) - 1, 20),
        "num_photos": rng.integers(30, size=size),
        "episodes": rng.choice([*range(1, 28), 52, 104, 366], size),
    }
    click = rng.logistic(size=size) < np.log1p(views) - 7 + (horsepower - 225) / 100
    found = kinds({"seen": views, **codes, **amounts, "click": click})
    assert {name: found[name] for name in codes} == dict.fromkeys(codes, "categorical")
    assert {found[name] for name in ("seen", *amounts)} == {"numeric"}
    assert kinds({"seen": views, "click": rng.logistic(size=size) < np.log1p(views) - 7}) == {
        "seen": "numeric"
    }


@pytest.mark.parametrize("word", ["Unknown", "to be announced"])
def test_a_word_among_counts_is_a_missing_number(either_parser, word):
    counts = np.random.default_rng(0).lognormal(3, 1.5, 2000).astype(int).astype(str).tolist()
    table = {"x": counts + [word] * 20, "state": ["done"] * 2000 + [word] * 20}
    features = sg.fit_features(sg.infer_features(table, label=[]), table)
    found = examples([features.transform({"x": [word, "0"], "state": [word, None]}).columns])
    assert (found["x"], found["state"]) == ([[0], [1]], [[3], [0]])


def test_lists_of_phrases_are_lists_and_prose_is_text():
    rng = np.random.default_rng(0)
    genres = [
        "Slice of Life",
        "Sci-Fi",
        "Martial Arts",
        *(f"Genre{letter}" for letter in "abcdefghijklmnopq"),
    ]
    words = [first + second for first in "abcdefghij" for second in ("an", "et", "ol")]

    def cells(make):
        return [make() for _ in range(600)]

    table = {
        "genre": cells(lambda: ", ".join(rng.choice(genres, rng.integers(1, 6), replace=False))),
        "cast": cells(lambda: "; ".join(rng.choice(genres, 4, replace=False))),
        "review": cells(lambda: ", ".join(" ".join(rng.choice(words, 4)) for _ in range(3))),
        "seen": cells(lambda: "{" + ",".join(rng.choice(list("012345"), 3, replace=False)) + "}"),
        "pairs": cells(lambda: str(tuple(rng.choice(words, 2).tolist()))),
        "device": cells(lambda: f"{{A1-{rng.integers(9)}}}"),
        "source": cells(lambda: rng.choice(["(direct)", "(not set)"])),
    }
    features = sg.fit_features(sg.infer_features(table, label=[]), table)
    rows = {each.name: each.rows - 2 for each in features.outputs if each.name != "review"}
    assert rows == {"genre": 20, "cast": 20, "seen": 6, "pairs": 30, "device": 9, "source": 2}
    assert kinds(table, label=[])["review"] == "text"


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %-H:%M",
        "%Y/%-m/%-d %-H:%M:%S",
        "%Y-%m-%d %-I:%M %p",
        "%Y.%m.%d %H:%M",
        "%Y%m%d%H%M",
        "%Y%m%d%H%M%S",
    ],
)
def test_times_are_found_however_they_are_printed(pattern):
    times = pd.date_range("2024-03-01 06:03", periods=50, freq="7h")
    table = {"shown": [time.strftime(pattern) for time in times]}
    spec = sg.infer_features(table, label=[]).to_json()
    spec["features"] = [each | {"encoding": "hash", "min_count": 2} for each in spec["features"]]
    found = sg.fit_features(spec, table).transform(table).columns
    assert found["shown_hour"].ravel().tolist() == times.hour.tolist()
    assert found["shown_weekday"].ravel().tolist() == times.day_of_week.tolist()


def test_eight_digits_are_a_date_only_under_such_a_name():
    days = [20240301, 20240302] * 5
    assert kinds({"date": days, "shop": days}, label=[]) == {"date_weekday": "weekday", "shop": "categorical"}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", None])
def test_columns_that_start_late_get_their_kinds(monkeypatch, tmp_path, suffix):
    monkeypatch.setattr(first_rows, "SAMPLE_ROWS", 100)
    monkeypatch.setattr("slotgraph.executor.data.files.chunks.CHUNK_BYTES", 2000)
    late = [
        {
            "site": "a",
            "coupon": f"c{row % 2}",
            "price": row / 7,
            "tags": f"t{row % 3}|t{row % 5}",
            "click": row % 2,
        }
        for row in range(60)
    ]
    rows = [{"site": "b", "click": row % 2} for row in range(900)] + late
    data = frame = pd.DataFrame(rows)
    if suffix == "jsonl":
        data = [
            write(
                tmp_path / f"{start}.jsonl",
                "".join(json.dumps(row) + "\n" for row in rows[start : start + 480]),
            )
            for start in (0, 480)
        ]
    elif suffix:
        getattr(frame, f"to_{suffix}")(data := tmp_path / f"a.{suffix}", index=False)
    assert kinds(data) == {
        "site": "categorical",
        "coupon": "categorical",
        "price": "numeric",
        "tags": "sequence",
    }
    if suffix:
        features = sg.fit_features(sg.infer_features(data), data)
        assert read(data, features=features)["coupon"][-62:] == [[0]] * 2 + [[2], [3]] * 30


def test_keys_without_end_are_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(first_rows, "MOST_LATE_COLUMNS", 50)
    for day in range(3):
        write(tmp_path / f"{day}.jsonl", "".join(f'{{"click": 1, "k{day}_{row}": 1}}\n' for row in range(30)))
    with pytest.raises(sg.DataError, match=r"2.jsonl:1: .* over 50 new keys"):
        kinds(tmp_path)
