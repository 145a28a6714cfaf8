"""The public data sets of the quality table, as jobs. Whatever needs preparing goes to a scratch folder."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from benchmarks.support.whole_job_data import read_criteo

LONGEST_HISTORY = 50
CENSUS_MARITAL_STATUS, CENSUS_INCOME = 7, 41
FLIGHTS_TEST_FROM = "2001-06-01"
MOVIELENS_TEST_FROM = 889_920_000  # 15 March 1998


@dataclass(frozen=True)
class Problem:
    """A job's settings, and its test data."""

    job: dict[str, Any]  # all but the model, the seed and the folder
    test: Path
    flat: Callable[[], tuple[pa.Table, pa.Table]] | None = None  # its training and test rows, for trees


def _stored(folder: Path, name: str, table: pa.Table) -> Path:
    pyarrow.parquet.write_table(table, folder / f"{name}.parquet")
    return folder / f"{name}.parquet"


def criteo(data: Path, scratch: Path) -> Problem:
    job = {"format": "criteo", "train": (files := sorted(data.glob("criteo/train-*")))}
    test = data / "criteo/valid.tsv"
    return Problem(job, test, lambda: (pa.concat_tables(map(read_criteo, files)), read_criteo(test)))


def _split(
    name: str, scratch: Path, rows: pd.DataFrame, label: Any, is_test: Any = None, ids: Sequence[str] = ()
) -> Problem:
    """Without `is_test`, a seeded fifth of the rows is the test. The trees get `ids` as categories."""
    is_test = np.random.default_rng(0).random(len(rows)) < 0.2 if is_test is None else is_test
    rows = rows.assign(label=label.astype("int8"))
    parts = {"train": rows[~is_test], "test": rows[is_test]}
    train, test = (_stored(scratch, f"{name}-{part}", pa.table(dict(own))) for part, own in parts.items())

    def flat(own: pd.DataFrame) -> pa.Table:
        own = own.astype(dict.fromkeys(ids, str))
        if "date" in own:
            own = own.assign(hour=own.date.dt.hour, weekday=own.date.dt.weekday).drop(columns="date")
        return pa.table(dict(own))

    return Problem({"train": train}, test, lambda: (flat(parts["train"]), flat(parts["test"])))


def flights(data: Path, scratch: Path, last: int | None = None) -> Problem:
    """Trains on the months before June, or on their `last` rows."""
    rows = pd.read_parquet(data / "flights/flights-3m.parquet")
    rows = rows[(rows.date < FLIGHTS_TEST_FROM).sum() - last :] if last else rows
    return _split("flights", scratch, rows, rows.pop("delay") > 15, rows.date >= FLIGHTS_TEST_FROM)


def talkingdata(data: Path, scratch: Path) -> Problem:
    rows = pd.read_csv(data / "talkingdata/train_sample.csv.gz").drop(columns="attributed_time")
    rows = rows.assign(date=pd.to_datetime(rows.pop("click_time"))).sort_values("date", kind="stable")
    ids = ["ip", "app", "device", "os", "channel"]
    return _split("talkingdata", scratch, rows, rows.pop("is_attributed"), rows.date >= "2017-11-09", ids)


def access(data: Path, scratch: Path) -> Problem:
    label = (rows := pd.read_csv(data / "access/train.csv.gz")).pop("ACTION")
    return _split("access", scratch, rows, label, ids=list(rows))


def anime(data: Path, scratch: Path) -> Problem:
    items = pd.read_csv(data / "anime/items.tsv.gz", sep="\t", na_values="Unknown").drop(columns="name")
    rows = pd.read_csv(data / "anime/ratings.tsv.gz", sep="\t")
    rows = rows.merge(items.rename(columns={"anime_ids": "Anime_ID"}), how="left")
    return _split("anime", scratch, rows, rows.pop("Feedback") >= 8, ids=["User_ID", "Anime_ID"])


def wikiqa(data: Path, scratch: Path) -> Problem:
    job = {"format": "pairs", "train": data / "wikiqa/train.tsv", "valid": data / "wikiqa/dev.tsv"}
    return Problem(job, data / "wikiqa/test.tsv")


def amazon(data: Path, scratch: Path) -> Problem:
    """A user's every review but the first is a positive, beside a uniform draw of the items they didn't."""
    attributes = json.loads((data / "amazon/Beauty_item2attributes.json").read_text())
    category = {int(item): own[-1] for item, own in attributes.items()}
    users = [
        list(map(int, line.split()[1:])) for line in (data / "amazon/Beauty.txt").read_text().splitlines()
    ]
    rng, items = np.random.default_rng(0), sorted(category)
    parts: dict[str, list[dict[str, Any]]] = {"train": [], "valid": [], "test": []}
    for reviewed in users:
        for at in range(1, len(reviewed)):
            while (other := items[rng.integers(len(items))]) in reviewed:
                pass
            history = reviewed[max(0, at - LONGEST_HISTORY) : at]
            past = {"history": history, "categories": [category[item] for item in history]}
            parts[{1: "test", 2: "valid"}.get(len(reviewed) - at, "train")] += [
                {"label": label, "item": item, "category": category[item], **past}
                for label, item in ((1, reviewed[at]), (0, other))
            ]
    files = {
        name: _stored(scratch, f"amazon-{name}", pa.Table.from_pylist(rows)) for name, rows in parts.items()
    }
    tables = {"items": ["item", "history"], "item_categories": ["category", "categories"]}
    return Problem({"train": files["train"], "valid": files["valid"], "tables": tables}, files["test"])


def census(data: Path, scratch: Path) -> Problem:
    with pa.input_stream(data / "census/census-income.test.gz") as file:
        table = pyarrow.csv.read_csv(file, pyarrow.csv.ReadOptions(autogenerate_column_names=True))
    income, status = f"f{CENSUS_INCOME}", f"f{CENSUS_MARITAL_STATUS}"
    labels = {
        "income": pc.match_substring(table[income], "50000+"),
        "never_married": pc.match_substring(table[status], "Never married"),
    }
    features = table.drop_columns([income, status])
    table = pa.table({**dict(zip(features.column_names, features.columns, strict=True)), **labels})
    first, second = int(0.7 * len(table)), int(0.8 * len(table))
    parts = {"train": table[:first], "valid": table[first:second], "test": table[second:]}
    files = {name: _stored(scratch, f"census-{name}", rows) for name, rows in parts.items()}
    return Problem({"train": files["train"], "valid": files["valid"], "label": list(labels)}, files["test"])


def movielens(data: Path, scratch: Path) -> Problem:
    """Joined to its users and items, with 4 and 5 as positive. The latest ratings are the test."""

    def read(name: str) -> pa.Table:
        options = pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False)
        return pyarrow.csv.read_csv(data / f"ml-100k/ml-100k.{name}", parse_options=options)

    ratings, keys = (
        read("inter").sort_by("timestamp:float"),
        {side: f"{side}_id:token" for side in ("user", "item")},
    )
    is_test = pc.greater_equal(ratings["timestamp:float"], MOVIELENS_TEST_FROM)
    train, test = ratings.filter(pc.invert(is_test)), ratings.filter(is_test)

    def flat(rows: pa.Table) -> pa.Table:
        for side, key in keys.items():
            rows = rows.join(read(side), key, use_threads=False)
        times = rows["timestamp:float"].cast(pa.timestamp("s"))
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        columns |= {key: rows[key].cast(pa.string()) for key in keys.values()}
        columns |= {"hour": pc.hour(times), "weekday": pc.day_of_week(times)}
        columns["label"] = pc.greater_equal(columns.pop("rating:float"), 4)
        return pa.table({name.partition(":")[0]: column for name, column in columns.items()})

    job = {"train": _stored(scratch, "movielens-train", train), "label": "rating:float", "positive": [4, 5]}
    job |= {
        "join": [{"file": str(data / f"ml-100k/ml-100k.{side}"), "key": key} for side, key in keys.items()]
    }
    return Problem(
        job | {"time": "timestamp:float"},
        _stored(scratch, "movielens-test", test),
        lambda: (flat(train), flat(test)),
    )


def app_usage(data: Path, scratch: Path) -> Problem:
    """Made up: each use of an app, in its context, against two apps drawn at random.

    A user keeps to a few apps, and an app to certain times and places, so the signal lies in pairs of fields.
    """
    rng, users, apps, uses = np.random.default_rng(0), 1000, 4000, 96_000
    sizes = {"daytime": 7, "weekday": 7, "place": 3, "weather": 9}

    def zipf(count: int, power: float) -> np.ndarray:
        return (weights := np.arange(1, count + 1) ** -power) / weights.sum()

    activity = rng.lognormal(0, 1.3, users)
    user = np.sort(rng.choice(users, uses, p=activity / activity.sum()))
    context = {name: rng.choice(size, uses, p=zipf(size, 0.7)) for name, size in sizes.items()}
    suits = {name: rng.normal(0, 0.5, (size, apps)) for name, size in sizes.items()}
    city = rng.choice(230, users, p=zipf(230, 1.0))
    taste, genre = (
        rng.normal(size=(230, 4))[city] + rng.normal(size=(users, 4)),
        rng.normal(0, 0.3, (4, apps)),
    )
    app = np.empty(uses, int)
    for who in np.unique(user):
        rows = np.flatnonzero(user == who)
        liking = np.log(zipf(apps, 0.95)) + taste[who] @ genre + rng.gumbel(size=apps)
        installed = np.argsort(-liking)[: 4 + round(len(rows) ** 0.75)]
        odds = np.log(zipf(len(installed), 1.1)) + sum(
            suits[name][context[name][rows]][:, installed] for name in sizes
        )
        app[rows] = installed[(odds + rng.gumbel(size=odds.shape)).argmax(1)]
    columns = {
        "user": user,
        **context,
        "weekend": context["weekday"] // 5,
        "city": city[user],
        "country": city[user] % 80,
    }
    columns = {name: np.tile(values, 3) for name, values in columns.items()}
    columns["app"] = np.append(app, rng.integers(apps, size=2 * uses))
    columns["cost"] = (columns["app"] % 9 == 8).astype(int)
    table = pa.table({name: np.char.add(name[0], values.astype(str)) for name, values in columns.items()})
    table = table.append_column("label", [np.arange(3 * uses) < uses]).take(rng.permutation(3 * uses))
    first, second = int(0.7 * len(table)), int(0.9 * len(table))
    parts = {"train": table[:first], "valid": table[first:second], "test": table[second:]}
    files = {name: _stored(scratch, f"apps-{name}", rows) for name, rows in parts.items()}
    return Problem(
        {"train": files["train"], "valid": files["valid"]},
        files["test"],
        lambda: (parts["train"], parts["test"]),
    )
