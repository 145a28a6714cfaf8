import gzip
import json
import random
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slotgraph.executor.data.datasets.dataset import QueueDataset
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.graph.errors import DataError
from tests.executor.data.support import dataset, examples, plain, var, write

VARIABLES = [var("n"), var("ids", ragged=True)]
SIZES = [23, 0, 1, 37]
ALL = {"n": [[n] for n in range(61)], "ids": [[n * 7] * (n % 4) for n in range(61)]}


def make_files(folder, kind="plain"):
    """The examples of ALL in four files, and the options that read them."""
    files, numbers = [], iter(range(61))
    for index, size in enumerate(SIZES):
        rows = [(n, ALL["ids"][n]) for n in (next(numbers) for _ in range(size))]
        path = folder / f"part-{index}"
        if kind == "parquet":
            table = pa.table({"n": [n for n, _ in rows], "ids": [ids for _, ids in rows]})
            pq.write_table(table, path, row_group_size=9)
        elif kind == "csv":
            write(
                path, ("\ufeffn,ids\r\n" + "".join(f'{n},"{" ".join(map(str, ids))}"\r\n' for n, ids in rows))
            )
        else:
            text = "".join(" ".join(map(str, [1, n, len(ids), *ids])) + "\n" for n, ids in rows)
            write(path, {"gz": gzip.compress(text.encode()), "utf-16": text.encode("utf-16")}.get(kind, text))
        files.append(str(path))
    formats = {"csv": "csv", "parquet": "parquet", "utf-16": "multislot,encoding=utf-16"}
    options = {"format": formats.get(kind), "pipe_command": "cat -" if kind == "pipe" else None}
    return files, options | {"use_var": VARIABLES}


def contents(batches):
    return [(plain(batch["n"]), plain(batch["ids"])) for batch in batches]


@pytest.mark.parametrize("kind", [QueueDataset, InMemoryDataset])
@pytest.mark.parametrize("batch_size", [1, 5, 60, 100])
def test_batches_are_full_across_files(tmp_path, tiny_chunks, kind, batch_size):
    files, options = make_files(tmp_path)
    batches = list(dataset(files, kind, batch_size, thread_num=3, **options))
    assert [batch.size for batch in batches] == [min(batch_size, 61 - at) for at in range(0, 61, batch_size)]
    assert examples(batches) == ALL


def test_batches_share_large_blocks(tmp_path):
    files, options = make_files(tmp_path)
    assert len({id(batch.block) for batch in list(dataset(files, **options))}) == 1


@pytest.mark.parametrize("shuffle_buffer", [0, 18])
@pytest.mark.parametrize("kind", ["plain", "gz", "utf-16", "pipe", "csv", "parquet"])
def test_every_cursor_resumes_exactly_with_any_threads(tmp_path, tiny_chunks, kind, shuffle_buffer):
    files, options = make_files(tmp_path, kind)
    options |= {"batch_size": 5, "shuffle_buffer": shuffle_buffer, "seed": 3, "rows": (4, 58)}
    source = dataset(files, **options)
    source.set_epoch(2)
    batches = list(source)
    assert sorted(examples(batches)["n"]) == ALL["n"][4:58]
    for done, batch in enumerate(batches, 1):
        restarted = dataset(files, thread_num=1 + done % 4, **options)
        rest = list(restarted.batches(json.loads(json.dumps(batch.cursor))))
        assert contents(rest) == contents(batches[done:])
        if rest:
            assert contents(restarted.batches(rest[0].cursor)) == contents(batches[done + 1 :])


def test_resuming_a_plain_file_does_not_read_what_came_before(tmp_path, tiny_chunks):
    text = "".join(f"1 {n}\n" for n in range(1000))
    path = write(tmp_path / "a", text)
    cursor = list(dataset(path, batch_size=10, use_var=[var("n")]))[89].cursor
    write(tmp_path / "a", "x" * 4000 + text[4000:])
    assert examples(dataset(path, batch_size=10, use_var=[var("n")]).batches(cursor))["n"] == [
        [n] for n in range(900, 1000)
    ]


def test_a_row_range_is_the_same_on_later_passes(tmp_path, tiny_chunks):
    files, options = make_files(tmp_path)
    source = dataset(files, rows=(50, None), **options)
    assert examples(source)["n"] == examples(source)["n"] == ALL["n"][50:]


def order_of(source):
    if isinstance(source, InMemoryDataset):
        source.local_shuffle()
    return [n for (n,) in examples(source)["n"]]


@pytest.mark.parametrize(("kind", "extra"), [(QueueDataset, {"shuffle_buffer": 30}), (InMemoryDataset, {})])
def test_shuffles_depend_only_on_the_seed_and_the_pass(tmp_path, tiny_chunks, kind, extra):
    files, options = make_files(tmp_path)
    source = dataset(files, kind, **options, **extra)
    orders = [order_of(source) for _ in range(4)]
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(order) == list(range(61)) for order in orders)
    restarted = dataset(files, kind, thread_num=4, **options, **extra)
    restarted.set_epoch(3)
    assert order_of(restarted) == order_of(restarted) == orders[3]
    assert order_of(dataset(files, kind, seed=1, **options, **extra)) != orders[0]


@pytest.mark.parametrize(("kind", "extra"), [(QueueDataset, {"shuffle_buffer": 30}), (InMemoryDataset, {})])
def test_shuffled_examples_know_their_lines(tmp_path, tiny_chunks, kind, extra):
    files, options = make_files(tmp_path)
    places = [f"{file}:{line + 1}" for file, size in zip(files, SIZES, strict=True) for line in range(size)]
    source = dataset(files, kind, **options, **extra)
    order_of(source)
    for batch in source:
        assert [batch.block.where(row) for row in range(batch.start, batch.stop)] == [
            places[n] for n in batch["n"][:, 0]
        ]


def test_fingerprints_tell_other_inputs_apart(tmp_path):
    files, options = make_files(tmp_path)
    for kind in (QueueDataset, InMemoryDataset):
        first = dataset(files, kind, **options).fingerprint()
        assert (
            json.loads(json.dumps(first))
            == first
            == dataset(files, kind, thread_num=2, **options).fingerprint()
        )
        assert dataset(files, kind, seed=1, **options).fingerprint() == first | {"seed": 1}
    write(tmp_path / "part-1", "\n")
    assert dataset(files, **options).fingerprint()["files"][1] == [files[1], 1, zlib.crc32(b"\n")]


def test_instance_ids_travel_with_their_examples(tmp_path, either_parser):
    path = write(tmp_path / "a", "".join(f"1 id-{n} 1 页{n} 1 {n}\n" for n in range(9)))
    format = {"name": "multislot", "ins_id": True, "content": True}
    source = dataset(path, InMemoryDataset, use_var=[var("n")], format=format)
    source.local_shuffle()
    found = examples(source)
    assert found["ins_id"] == [[f"id-{n}"] for (n,) in found["n"]]
    assert found["content"] == [[f"页{n}"] for (n,) in found["n"]]


def test_in_memory_cursors_restore_their_own_shuffle(tmp_path, tiny_chunks):
    files, options = make_files(tmp_path)
    source = dataset(files, InMemoryDataset, 5, **options)
    source.local_shuffle()
    source.global_shuffle()
    source.slots_shuffle(["ids"])
    batches = list(source)
    restarted = dataset(files, InMemoryDataset, 5, **options)
    for done, batch in enumerate(batches, 1):
        assert contents(restarted.batches(json.loads(json.dumps(batch.cursor)))) == contents(batches[done:])


def test_slots_shuffle_moves_only_the_slots_named(tmp_path):
    files, options = make_files(tmp_path)
    source = dataset(files, InMemoryDataset, **options)
    for moved, kept in [("ids", "n"), ("n", "ids")]:
        source.slots_shuffle([moved])
        found = examples(source)
        assert found[kept] == ALL[kept] and found[moved] != ALL[moved]
        assert sorted(found[moved]) == sorted(ALL[moved])
    source.slots_shuffle([])
    assert examples(source) == ALL


def test_preloading_and_releasing(tmp_path):
    files, options = make_files(tmp_path)
    source = InMemoryDataset()
    source.init(**options)
    source.set_filelist(files)
    source.preload_into_memory(thread_num=2)
    source.wait_preload_done()
    assert source.get_memory_data_size() == 61
    source.release_memory()
    assert source.get_memory_data_size() == 0
    with pytest.raises(DataError, match="call load_into_memory"):
        list(source)
    source.set_filelist(write(tmp_path / "bad", "x\n"))
    source.preload_into_memory()
    with pytest.raises(DataError, match="bad:1"):
        source.wait_preload_done()


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pa.table])
def test_filling_from_memory(make):
    source, copy = InMemoryDataset(), InMemoryDataset()
    source.init(7, VARIABLES)
    source.load_into_memory(make(ALL))
    assert examples(source) == ALL
    source.local_shuffle()
    copy.load_into_memory(source.to_block())
    assert examples(copy) == examples(source) != ALL


def test_arrays_are_held_without_a_copy_and_fingerprinted():
    prints = []
    for ids in (np.arange(10)[:, None], np.arange(10)[::-1, None].copy()):
        source = InMemoryDataset()
        source.init(4, [var("n")])
        source.load_into_memory({"n": ids})
        assert all(batch.block.columns["n"] is ids for batch in source)
        prints.append(source.fingerprint())
    assert prints[0] != prints[1]


@pytest.mark.parametrize("seed", range(5))
def test_the_packed_store_returns_what_streaming_does(tmp_path, tiny_chunks, seed):
    rng = random.Random(seed)
    variables = [
        var("a", ragged=True),
        var("b", "float32", 2, True),
        var("c", ragged=True),
        var("d", width=2),
    ]
    lines = []
    for n in range(40):
        top = 2**64 - 1 if n == 30 else n
        slots = [
            [top] * rng.choice([0, 1, 254, 255, 700]),
            [n, 0.5] * rng.randint(0, 2),
            [-n] * rng.choice([1, 300]),
            [n, top],
        ]
        lines.append(" ".join(" ".join(map(str, [len(slot), *slot])) for slot in slots))
    path = write(tmp_path / "a", "\n".join(lines))
    source = dataset(path, InMemoryDataset, use_var=variables)
    source.local_shuffle()
    block, streamed = source.to_block(), dataset(path, batch_size=40, use_var=variables)
    restored, (expected,) = block.take(np.argsort(block.columns["d"][:, 0])), streamed
    assert examples([restored.columns]) == examples([expected])


MEASURE = """
import sys
import zlib
from tests.executor.data.support import InMemoryDataset, dataset, var

def memory(key):
    return next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key))

variables = [var(f"s{i}", ragged=True) for i in range(26)]
dataset([sys.argv[1]] * 2, InMemoryDataset, use_var=variables).release_memory()
before = memory("VmRSS")
source = dataset([sys.argv[1]] * 30, InMemoryDataset, 1024, use_var=variables)
source.local_shuffle()
assert sum(batch.size for batch in source) == 1_500_000
source.release_memory()
print(memory("VmHWM") - before, memory("VmRSS") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_in_memory_peaks_under_1_3_times_the_values_and_frees_them(tmp_path, core, pytestconfig):
    """Slots of one id are the hard case: an offset for each would double the memory."""
    path = write(tmp_path / "a", (f"1 {2**63} " * 26 + "\n") * 50_000)
    output = subprocess.check_output([sys.executable, "-c", MEASURE, path], cwd=pytestconfig.rootpath)
    peak, left = map(int, output.split())
    raw = 1_500_000 * 26 * 8
    assert peak < 1.3 * raw
    assert left < 0.15 * raw
