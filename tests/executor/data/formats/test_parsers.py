"""Property tests of the native line parsers: against what was written, and against their references."""

import random
import re

import numpy as np
import pytest

from slotgraph.executor.data.columns import Block, Ragged
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.formats import multislot, tagged
from slotgraph.executor.data.formats.format import Format
from slotgraph.executor.data.records import TEXT, Layout
from slotgraph.graph.errors import DataError
from tests.executor.data.support import examples, read, var, write

NOISE = [*" \t\r\n:#-+.e019", "", "x", "nan", "1e39", "true", "qid:", str(2**64), str(2**63), "0" * 25]


def damaged(rng, text):
    characters = list(text)
    for _ in range(len(characters) // 60):
        characters[rng.randrange(len(characters))] = rng.choice(NOISE)
    return "".join(characters).encode()


def random_value(rng, kind):
    if kind == "float32":
        return float(np.float32(rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30)))
    return {"int64": rng.randint(-(2**63), 2**63 - 1) >> rng.randrange(64), "bool": rng.randint(0, 1)}.get(
        kind, rng.getrandbits(64) >> rng.choice([0, rng.randrange(64)])
    )


def random_multislot(rng, kinds):
    slots = [
        multislot.SlotType(f"s{i}", rng.choice(kinds), (rng.choice([1, 1, 2]),), rng.random() < 0.7)
        for i in range(rng.randint(1, 5))
    ]
    rows = [
        [
            [random_value(rng, s.kind) for _ in range(s.width * (rng.randint(0, 3) if s.ragged else 1))]
            for s in slots
        ]
        for _ in range(40)
    ]
    text = "".join(" ".join(" ".join(map(str, [len(v), *v])) for v in row) + "\n" for row in rows)
    return slots, rows, text


@pytest.mark.parametrize("seed", range(20))
def test_multislot_reads_back_what_was_written(tmp_path, tiny_chunks, either_parser, seed):
    slots, rows, text = random_multislot(random.Random(seed), ["uint64", "int64", "bool", "float32"])
    variables = [var(slot.name, slot.kind, slot.width, slot.ragged) for slot in slots]
    found = read(write(tmp_path / "a", text), use_var=variables, thread_num=1 + seed % 3)
    assert found == {slot.name: [row[i] for row in rows] for i, slot in enumerate(slots)}


def both_ways(monkeypatch, parse):
    native = parse()
    monkeypatch.setenv("SLOTGRAPH_NATIVE", "0")
    return native, parse()


@pytest.mark.parametrize("seed", range(60))
def test_native_multislot_matches_the_reference_on_damaged_text(core, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "MAX_EXAMPLE_VALUES", 9)
    slots, _, text = random_multislot(rng, ["uint64", "int64", "bool", "float32", "text"])
    data, allowed = damaged(rng, text), rng.choice([0, 3, 99, 99])

    def parse():
        parser = multislot.Slots(Format("multislot"), slots, allowed)
        try:
            packed, bad = parser.parse(data, 1, "f:")
        except DataError as error:
            return str(error)
        rows = np.arange(packed.size)[::-1]
        block = parser.layout.unpack(packed, rows)
        columns = examples([block.columns]) if block.size else {}
        for slot in slots:
            if slot.kind == "text" and block.size:
                columns[slot.name] = [re.split("[ \t\r]+", text) for (text,) in columns[slot.name]]
        return columns, bad, [block.where(row) for row in rows]

    native, reference = both_ways(monkeypatch, parse)
    assert native == reference


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("layout", ["slot:id", "id:slot", "libsvm", "libffm", "weighted", "vw"])
def test_native_tagged_lines_match_the_reference_on_damaged_text(core, monkeypatch, layout, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "MAX_EXAMPLE_VALUES", 6)
    monkeypatch.setattr(tagged, "MAX_SLOTS", 11)
    format = Format("slot", order=layout) if ":" in layout else Format(layout)
    format = Format("libsvm", weighted=True) if layout == "weighted" else format
    lines = []
    for _ in range(40):
        parts = 3 if layout == "libffm" else 2
        tokens = [":".join(str(rng.randrange(10)) for _ in range(parts)) for _ in range(rng.randint(0, 6))]
        if layout == "vw":
            tokens = [
                rng.choice([token, token, "w", "|", "|a", "x|b:0.1", "||c", "k:v", ":2", "k:NaN"])
                for token in tokens
            ]
            tokens = [
                rng.choice(
                    ["1 |", "0 2 'id |a", "1 id|", "|", "1 2 3 |", "1 2 3 t|", "1 2 t |", "1 2 3 4 |"]
                ),
                *tokens,
            ]
        bare = format.order or layout == "vw" or (format.weighted and rng.random() < 0.5)
        lines.append(" ".join(tokens if bare else ["1", *tokens]))
    data, allowed = damaged(rng, "\n".join(lines)), rng.choice([0, 99, 99])

    def parse():
        rows = tagged.parse(data, 1, format, "f:", allowed)
        columns = [(name, column.to_pylist()) for name, column in rows.columns.items()]
        return columns, rows.weights, rows.bad, [rows.origin.where(row) for row in range(rows.size)]

    native, reference = both_ways(monkeypatch, parse)
    assert native == reference


@pytest.mark.parametrize("seed", range(5))
def test_records_hold_any_block(either_parser, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 254, 255, 70_000], 6, p=[0.3, 0.3, 0.15, 0.15, 0.1])
    columns = {
        "ids": Ragged.from_lengths(rng.integers(0, 2**64, (lengths.sum(), 1), np.uint64), lengths),
        "flag": rng.random((6, 1)) < 0.5,
        "name": np.array(["", "é", "x" * 300, "a b", "0", "北"], TEXT),
        "matrix": rng.random((6, 2, 3), np.float32),
    }
    block, rows = Block(columns, 6), rng.integers(0, 6, 9)
    layout = Layout.like(block)
    assert examples([layout.unpack(layout.pack(block), rows).columns]) == examples([block.take(rows).columns])
