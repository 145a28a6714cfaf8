"""The compiled features against their reference, which interprets them."""

import csv
import functools
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.features.fit import counting
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.plan import extraction
from slotgraph.executor.data.features.plan.reference import Extractor
from slotgraph.executor.data.python.typed_parts import DictRows
from slotgraph.executor.data.tokens import written_key
from slotgraph.jobs.scoring.score_text import score_lines
from tests.executor.data.features.random_tables import pick, random_case
from tests.executor.data.support import dataset, examples, plain, write

CASES = 150


@pytest.fixture
def interpreted(core, monkeypatch):
    """The chunks that went to the reference's extractor."""
    chunks, extract = [], Extractor.__call__
    monkeypatch.setattr(Extractor, "__call__", lambda self, rows: chunks.append(rows) or extract(self, rows))
    return chunks


def outcome(run):
    try:
        return run()
    except sg.DataError as error:
        return str(error)


def assert_same(found, expected, spec):
    """NumPy's logarithm may differ from the system's in its last bit."""
    logged = [each["name"] for each in spec["features"] if each.get("log")]
    logged += [f"{each['name']}_weight" for each in spec["features"] if each.get("log_weights")]
    for name in logged if isinstance(expected, dict) and isinstance(found, dict) else ():
        np.testing.assert_allclose(
            *(np.concatenate(each.pop(name)) for each in (found, expected)), rtol=1e-5, atol=1e-5
        )
    assert found == expected, spec


def compare(spec, run, interpreted, monkeypatch):
    """Whether the native core read all of it by itself."""
    interpreted.clear()
    found, alone = outcome(run), not interpreted
    with monkeypatch.context() as patch:
        patch.setenv("SLOTGRAPH_NATIVE", "0")
        assert_same(found, outcome(run), spec)
    return alone and not isinstance(found, str)


def described(features, columns):
    states = [array.tolist() for array in features.to_state()[1].values()]
    return {"states": states} | columns


def test_delimited_text(interpreted, monkeypatch, tmp_path):
    alone = 0
    for seed in range(CASES):
        rng = np.random.default_rng(seed)
        spec, table = random_case(rng, typed=False)
        format = {
            "name": "csv",
            "delimiter": pick(rng, "\t\t;,"),
            "decimal": pick(rng, "...,"),
            "header": True,
        }
        with (path := tmp_path / f"{seed}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=format["delimiter"], lineterminator=pick(rng, ["\n", "\r\n"]))
            writer.writerows([list(table), *zip(*table.values(), strict=True)])
            file.write(pick(rng, [""] * 9 + ["\n", format["delimiter"] * (len(table) - 1) + "\n", "short\n"]))
        reading, scoring = {"format": format, "max_bad_lines": pick(rng, [0, 1000])}, rng.random() < 0.3

        def run(spec=spec, path=path, reading=reading, scoring=scoring):
            features = sg.fit_features(spec, path, rows=(1, 30) if scoring else (0, None), **reading)
            data = dataset(
                path, batch_size=50, features=features.for_prediction() if scoring else features, **reading
            )
            batches = list(data)
            lines = [batch.block.where(row) for batch in batches for row in range(batch.start, batch.stop)]
            return described(features, examples(batches)) | {"lines": lines, "summary": data.summary}

        alone += compare(spec, run, interpreted, monkeypatch)
    assert alone > CASES / 3


def as_arrow(rng, table):
    def column(cells):
        array = pa.array([cells[-1], *cells], from_pandas=True)
        others = {
            pa.string(): [pa.large_string(), pa.dictionary(pa.int16(), pa.string())],
            pa.int64(): [pa.int8(), pa.uint32(), pa.uint64()],
            pa.float64(): [pa.float32()],
            pa.list_(pa.string()): [pa.large_list(pa.large_string())],
        }
        return array.cast(pick(rng, [array.type, *others.get(array.type, [])]))[1:]

    def or_text(cells):
        try:
            return column(cells)
        except (pa.ArrowException, OverflowError, TypeError):
            return column([None if cell is None else str(cell) for cell in cells])

    return pa.table({name: or_text(cells) for name, cells in table.items()})


def as_dicts(rng, table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


@pytest.mark.parametrize("container", [as_arrow, as_dicts, lambda rng, table: table])
def test_rows_in_memory(container, interpreted, monkeypatch):
    alone = 0
    for seed in range(CASES):
        rng = np.random.default_rng(seed)
        spec, table = random_case(rng, typed=True)
        rows, fitting = container(rng, table), as_arrow(rng, table)

        def run(spec=spec, rows=rows, fitting=fitting, scoring=seed % 3 == 0):
            features = sg.fit_features(spec, fitting)
            block = (features.for_prediction() if scoring else features).transform(rows)
            types = [
                (name, values_of(each).dtype, values_of(each).shape) for name, each in block.columns.items()
            ]
            return described(features, {name: plain(each) for name, each in block.columns.items()}) | {
                "types": types
            }

        alone += compare(spec, run, interpreted, monkeypatch)
    assert alone > CASES / 4


def test_ordinary_rows_never_reach_the_reference(interpreted, monkeypatch, tmp_path):
    frame = pd.DataFrame(
        {"click": [0, 1] * 20, "site": ["a", None, "b", "c"] * 10, "price": np.arange(40) / 7}
    )
    frame["tags"], frame["title"] = [str(["x", str(n % 5)]) for n in range(40)], "A short, plain title"
    frame.to_csv(tmp_path / "quoted.csv", index=False)
    frame.to_csv(tmp_path / "plain.tsv", index=False, sep="\t", decimal=",")
    frame.to_parquet(tmp_path / "typed.parquet")
    kinds = {"site": "categorical", "price": "numeric", "tags": "sequence", "title": "text"}
    spec = {"labels": ["click"], "features": [{"name": name, "kind": kind} for name, kind in kinds.items()]}
    monkeypatch.setattr(FittedFeatures, "encode_extracted", None)
    features = sg.fit_features(spec, frame)
    found = [examples(dataset(path, features=features)) for path in sorted(tmp_path.iterdir())]
    found += [examples([features.transform(rows).columns]) for rows in (frame, frame.to_dict("records"))]
    assert all(each == found[0] for each in found) and not interpreted


def test_dicts_are_read_by_their_keys_whatever_their_order_and_their_other_keys():
    rng, wanted = np.random.default_rng(0), [f"column {at}" for at in range(4)]
    for seed in range(CASES):
        given = [*wanted, "other"][: 4 + seed % 2]
        orders = (given if rng.random() < 0.7 else rng.permutation(given).tolist() for _ in range(5))
        rows = [{key: rng.random() for key in order if rng.random() < 0.98} for order in orders]
        found = DictRows(wanted).columns(rows)
        assert [(name, list(each)) for name, each in found.items()] == [
            (name, [row.get(name) for row in rows]) for name in wanted
        ]


def test_a_large_table_is_judged_as_a_whole(monkeypatch):
    monkeypatch.setattr(extraction, "_TABLE_CHUNK_CELLS", 20)
    features = sg.fit_features(
        {"labels": ["y"], "features": [{"name": "x", "kind": "numeric"}]}, {"x": [1], "y": [1]}
    )
    table = {"x": np.arange(100.0), "y": np.repeat([0, 1, 1, -1], 25)}
    with pytest.raises(sg.DataError, match="three classes"):
        features.transform(table)
    table["y"][75:], table["x"][[57, 91]] = 1, np.inf
    with pytest.raises(sg.DataError, match="row 57: column 'x'"):
        features.transform(table)
    table["x"][[57, 91]] = 57, 91
    assert features.transform(table).columns["x"].ravel().tolist() == list(range(100))


@pytest.mark.parametrize("disk", ["roomy", "full"])
@pytest.mark.parametrize("options", [{"min_count": 2}, {"min_count": 1, "max_size": 40}])
def test_vocabularies_are_exact_however_few_keys_fit_in_memory(
    either_parser, options, disk, monkeypatch, tmp_path
):
    rng, held = np.random.default_rng(0), []
    columns = [[f"v{value}" for value in rng.zipf(1.2, 3000)] for _ in range(3)]
    path = write(
        tmp_path / "a.csv", "a,b,c\n" + "".join(",".join(row) + "\n" for row in zip(*columns, strict=True))
    )
    add = counting.VocabularyCounts.add
    monkeypatch.setattr(
        counting.VocabularyCounts,
        "add",
        lambda self, e: add(self, e) or held.append(sum(self._counter.sizes())),
    )
    monkeypatch.setattr(counting, "MOST_KEYS", 200)
    monkeypatch.setattr(counting, "_MERGED_KEYS", 50)
    monkeypatch.setattr("slotgraph.executor.data.files.chunks.CHUNK_BYTES", 1000)
    if disk == "full":
        monkeypatch.setattr(counting.tempfile, "TemporaryFile", functools.partial(open, "/dev/full", "r+b"))
    features = [
        {"name": name, "kind": "categorical", "table": table, **options} for name, table in ("aa", "bs", "cs")
    ]
    fitted = sg.fit_features({"features": features}, path, thread_num=6, rows=(100, 2900))
    tables = [columns[0][100:2900], columns[1][100:2900] + columns[2][100:2900]]
    for found, values in zip(fitted.to_state()[1].values(), tables, strict=True):
        frequent = [value for value, count in Counter(values).most_common() if count >= options["min_count"]]
        assert found.tolist() == [
            written_key(value.encode())[0] for value in frequent[: options.get("max_size")]
        ]
    assert len(held) > 20 and max(held) <= 200


def test_printed_scores_are_the_shortest_that_read_back(either_parser):
    bits = np.random.default_rng(0).integers(2**32, size=4000, dtype=np.uint32).view(np.float32)
    scores = (
        np.append(bits[np.isfinite(bits)][:3000], [0, -0.0, 1, 1e-4, 0.0002, 999_999])
        .astype("f4")
        .reshape(-1, 2)
    )
    lines = score_lines([scores[:, :1], scores[:, 1:]], None).decode().splitlines()
    assert [line.split("\t") for line in lines] == scores.astype(str).tolist()
    ids = np.array(["a\tb", "é\u2028"], np.dtypes.StringDType())
    assert score_lines([scores[-2:, :1]], ids).decode() == "a\\tb\t1.0\né\u2028\t0.0002\n"
