"""The public data sets of the quality table, as jobs. Whatever needs preparing goes to a scratch folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

LONGEST_HISTORY = 50
CENSUS_MARITAL_STATUS, CENSUS_INCOME = 7, 41


@dataclass(frozen=True)
class Problem:
    """A job's settings, and its test data."""

    job: dict[str, Any]  # all but the model, the seed and the folder
    test: Path


def _stored(folder: Path, name: str, table: pa.Table) -> Path:
    pyarrow.parquet.write_table(table, folder / f"{name}.parquet")
    return folder / f"{name}.parquet"


def criteo(data: Path, scratch: Path) -> Problem:
    job = {"format": "criteo", "train": sorted(data.glob("criteo/train-*")), "valid_fraction": 0.1}
    return Problem(job, data / "criteo/valid.tsv")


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
