"""What three workers run to check that sharing the parsing of files changes nothing: `python -m … FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import slotgraph as sg
from slotgraph import fleet
from slotgraph.executor.data.features.fit import counting, sampling
from slotgraph.executor.data.features.fit.fitting import fit_on, prepare
from slotgraph.executor.data.features.plan import cache
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.workers.sharing import SharedSource
from slotgraph.executor.distributed.process_group import ALONE, current_workers

SPEC = {
    "features": [
        {"name": "item", "kind": "categorical", "min_count": 2},
        {"name": "words", "kind": "sequence", "table": "item", "min_count": 2},
        {"name": "price", "kind": "numeric", "standardize": True},
    ],
    "labels": ["click"],
    "id": "note",
}


def write_files(folder):
    rng, lines = np.random.default_rng(0), ["note,item,words,price,click"]
    for row in range(900):
        words = " ".join(f"i{each}" for each in rng.zipf(1.2, rng.integers(4)))
        lines.append(f'"a\n{row}",i{rng.zipf(1.2)},{words},{rng.normal():.3f},{int(row == 700)}')
    Path(folder, "log.csv").write_text("\n".join(lines) + "\n")
    Path(folder, "bad.csv").write_text("\n".join([*lines[:500], "x,y", *lines[500:800], "z", *lines[800:]]))
    table = pyarrow.csv.read_csv(
        Path(folder, "log.csv"), parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True)
    )
    pyarrow.parquet.write_table(table, Path(folder, "log.parquet"), row_group_size=200)
    Path(folder, "slots").write_text(
        "".join(f"2 {row} {2**63 + row if row == 3 else 0}\n" for row in range(700))
    )


def described(batch):
    columns = {name: batch[name].tolist() for name in batch}
    return (
        columns,
        [batch.block.where(batch.start + row) for row in range(batch.size)],
        batch.cursor["examples"],
    )


def check_same_batches(files, feeds=(), **options):
    def read(workers, cursor=None, **how):
        (dataset := sg.QueueDataset()).init(32, feeds, **options)
        dataset.set_filelist(files)
        return list(SharedSource(dataset, workers, **how).batches(cursor)), dataset.summary

    (expected, summary), workers = read(ALONE), current_workers()
    whole, theirs = read(workers)
    assert list(map(described, whole)) == list(map(described, expected)) and theirs == summary
    shares, _ = read(workers, expected[6].cursor, whole_batches=False)
    assert list(map(described, shares)) == [described(each.own_share()) for each in whole[7:]]


def main(folder):
    chunks.CHUNK_BYTES, cache.LEAST_FILE_BYTES = 600, 0
    sampling.SAMPLE_ROWS, counting.MOST_KEYS, counting._MERGED_KEYS = 100, 60, 50
    log, parsed, check = Path(folder, "log.csv"), [], chunks._checked
    prepared = prepare(FeatureSpec.of(SPEC), source := RawSource(log, "csv", None))
    expected = fit_on(prepared, source, workers=ALONE)
    chunks._checked = lambda *arguments: (parsed.append(len(arguments[1])), check(*arguments))[1]
    shared = fit_on(prepared, source, workers=current_workers())
    assert 0.25 < sum(parsed) / log.stat().st_size < 0.42
    assert shared.features.digest == expected.features.digest and not shared.one_class
    assert sorted(shared.waiting["item"].tolist()) == sorted(expected.waiting["item"].tolist())

    features = shared.features
    check_same_batches([log, Path(folder, "bad.csv")], features=features, max_bad_lines=2, shuffle_buffer=300)
    check_same_batches(Path(folder, "log.parquet"), features=features, rows=(50, 800), thread_num=2)
    check_same_batches(log, [sg.data("price", [-1, 1])], format="csv")
    check_same_batches(
        Path(folder, "slots"), [sg.data("ids", [-1, 1], "int64", lod_level=1)], shuffle_buffer=99
    )
    (dataset := sg.QueueDataset()).init(32, features=features)
    dataset.set_filelist(Path(folder, "bad.csv"))
    with pytest.raises(sg.DataError, match=r"bad.csv:1000: too few columns"):
        list(SharedSource(dataset, current_workers()).batches())


if __name__ == "__main__":
    fleet.init()
    main(sys.argv[1])
