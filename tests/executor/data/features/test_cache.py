"""The data cache changes nothing but how often a file is parsed."""

import gzip
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.plan import cache
from slotgraph.executor.data.features.plan.compiled import FeaturePlan
from slotgraph.executor.data.features.plan.extraction import ExtractionPlan
from slotgraph.executor.data.files import cache_folder, chunks
from slotgraph.executor.system.locks import locked
from tests.executor.data.support import dataset, examples, write

SPEC = {
    "labels": ["click"],
    "id": "id",
    "features": [
        {"name": "site", "kind": "categorical", "encoding": "hash", "rows": 1000},
        {"name": "price", "kind": "numeric"},
        {"name": "tags", "kind": "sequence", "encoding": "hash"},
    ],
}
LINES = [f"r{n},{n % 2},s{n % 17},{n / 8},{' '.join('abc'[: n % 4])}\n" for n in range(400)]
HEADER = "id,click,site,price,tags\n"


@pytest.fixture
def entries(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    monkeypatch.setattr(cache, "LEAST_FILE_BYTES", 0)
    return lambda: sorted((tmp_path / "cache/slotgraph/data").glob("*"))


@pytest.fixture
def read(entries, monkeypatch):
    """All that a pass gives, and how many chunks it parsed."""
    parsed, parse = [], ExtractionPlan.__call__
    monkeypatch.setattr(
        ExtractionPlan, "__call__", lambda self, chunk: parsed.append(1) or parse(self, chunk)
    )

    def read(path, cursor=None, repeats=False, **options):
        parsed.clear()
        data = dataset(
            path, **{"features": SPEC, "batch_size": 32, "shuffle_buffer": 64, "thread_num": 2} | options
        )
        if repeats:
            data.expect_more_passes()
        batches = list(data.batches(cursor))
        places = [(batch.block.where(batch.start), batch.cursor) for batch in batches]
        return (examples(batches), places, data.summary), len(parsed)

    return read


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "clicks.csv", HEADER + "".join(LINES))


@pytest.mark.parametrize("form", ["csv", "gz", "parquet"])
def test_cold_warm_and_off_give_the_same(form, either_parser, read, entries, monkeypatch, tmp_path):
    text = HEADER + "".join(LINES).replace("r7,1", "r7,maybe").replace("r300,", "\nr300,")
    path = write(tmp_path / "clicks", gzip.compress(text.encode()) if form == "gz" else text)
    if form == "parquet":
        pd.read_csv(path).to_parquet(path, row_group_size=30)
    monkeypatch.setenv("SLOTGRAPH_DATA_CACHE", "off")
    expected, count = read(path, max_bad_lines=1)
    assert count > 10 and not entries() and "'maybe' is not a label" in expected[2].first_skipped
    cursor = expected[1][6][1]
    resumed = {name: values[7 * 32 :] for name, values in expected[0].items()}
    monkeypatch.delenv("SLOTGRAPH_DATA_CACHE")
    assert read(path, cursor, max_bad_lines=1)[0][0] == resumed
    assert read(path, max_bad_lines=1) == (expected, count)
    assert read(path, max_bad_lines=1) == (expected, 0)
    found, count = read(path, cursor, max_bad_lines=1)
    assert (found[0], count) == (resumed, 0)
    copy = shutil.copy(path, tmp_path / "copy")
    found, count = read(copy, max_bad_lines=1)
    assert (found[0], count) == (expected[0], 0) and found[2].first_skipped.startswith(str(copy))


def test_fitting_and_every_epoch_share_one_parse(read, entries, path):
    spec = SPEC | {"features": [{"name": "site", "kind": "categorical"}]}
    assert read(path, features=sg.fit_features(spec, path))[1] == 0
    spec["features"][0]["min_count"] = 30
    assert read(path, features=sg.fit_features(spec, path).for_prediction(labels=True))[1] == 0
    assert read(path, features=sg.fit_features(spec, path).for_prediction())[1] > 0
    assert len(entries()) == 1


def test_later_passes_can_skip_encoding_too(either_parser, read, entries, path, monkeypatch):
    spec = SPEC | {
        "features": [{"name": "site", "kind": "categorical", "min_count": 24}, *SPEC["features"][1:]]
    }
    fitted, other = sg.fit_features(spec, path), sg.fit_features(spec, path, rows=(0, 100))
    expected, otherwise = (read(path, features=each)[0] for each in (fitted, other))
    assert 0 < expected[2].unseen_values < otherwise[2].unseen_values
    assert read(path, repeats=True, features=fitted) == (expected, 0)
    assert read(path, repeats=True, features=other) == (otherwise, 0)
    monkeypatch.setattr(FeaturePlan, "records", None)
    assert read(path, repeats=True, features=fitted) == (expected, 0)
    resumed = read(path, expected[1][6][1], repeats=True, features=fitted)[0][0]
    assert resumed == {name: values[7 * 32 :] for name, values in expected[0].items()}


def test_other_content_or_another_spec_is_parsed_afresh(read, path):
    read(path)
    times = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(len(HEADER) + 3)
        file.write(b"1")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert read(path, shuffle_buffer=0)[0][0]["click"][0] == [1]
    shorter = SPEC | {"features": [{"name": "tags", "kind": "sequence", "encoding": "hash", "max_length": 1}]}
    assert max(map(len, read(path, features=shorter)[0][0]["tags"])) == 1


def test_a_file_that_changes_while_it_is_read_leaves_no_wrong_entry(read, entries, path):
    batches = dataset(path, features=SPEC, shuffle_buffer=3).batches()
    next(batches)
    with open(path, "r+") as file:
        file.write(HEADER + "".join(LINES).replace(",0,", ",1,"))
    with pytest.raises(sg.DataError, match="changed while it was being read"):
        list(batches)
    write(entries()[0].parents[3] / "clicks.csv", HEADER + "".join(LINES))
    assert read(path, shuffle_buffer=0)[0][0]["click"] == [[n % 2] for n in range(400)]


def test_any_damage_is_mended(read, entries, path):
    expected, rng = read(path)[0], np.random.default_rng(0)
    (entry,) = entries()
    whole = entry.read_bytes()
    for number, at in enumerate([0, 9, 17, 25, len(whole) - 1, *rng.integers(len(whole), size=30)]):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << number % 8]) + whole[at + 1 :]
        entry.write_bytes([flipped, whole[:at], whole[:at] + bytes(len(whole) - at)][number % 3])
        assert read(path)[0] == expected
        assert entry.read_bytes() == whole


def test_a_pass_that_stops_early_is_carried_on(read, path):
    read(path, rows=(0, 200), thread_num=1)
    (found, count), rest = read(path), read(path)
    assert 0 < count < 14 and rest == (found, 0) and len(found[0]["id"]) == 400


def test_no_room_no_folder_or_another_writer_only_cost_speed(read, entries, path, monkeypatch):
    expected = read(path)
    (entry,) = entries()
    entry.write_bytes(b"")
    with locked(entry):
        assert read(path) == expected and not entry.stat().st_size

    def fill_the_disk(descriptor, parts):
        os.write(descriptor, parts[0])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "writev", fill_the_disk)
    assert read(path) == read(path) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", path)
    assert read(path) == expected


def test_the_limit_holds_and_the_oldest_entries_go_first(read, entries, path, monkeypatch, tmp_path):
    days = [write(tmp_path / f"day-{day}.csv", HEADER + "".join(LINES[day:])) for day in range(3)]
    expected, count = read(days[0])
    size = entries()[0].stat().st_size
    monkeypatch.setenv("SLOTGRAPH_DATA_CACHE", str(int(2.6 * size)))
    read(days[1]), read(days[2])
    # This process still needs the first two, so the third is only partly kept.
    assert read(days[0]) == (expected, 0) and 0 < read(days[2])[1] < count
    monkeypatch.setattr(cache_folder, "_used_by_this_process", set())
    read(days[2])
    assert read(days[2])[1] == read(days[0])[1] == 0 < read(days[1])[1]
    assert sum(entry.stat().st_size for entry in entries()) <= 2.6 * size
    monkeypatch.setenv("SLOTGRAPH_DATA_CACHE", "large")
    with pytest.raises(sg.ProgramError, match=r"SLOTGRAPH_DATA_CACHE.*'large'"):
        read(path)


def test_a_command_is_run_every_time(read, entries, path):
    assert read(path, pipe_command="head -n 100", format="csv")[1] and not entries()
