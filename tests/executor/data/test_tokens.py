import random

import numpy as np
import pytest

from slotgraph.executor.data import tokens
from slotgraph.executor.data.formats.lines import pack_strings
from slotgraph.executor.data.id_map import new_id_map


def keys(*cells):
    return tokens.cell_keys(*pack_strings([cell.encode() for cell in cells]))[0].tolist()


def documented_hash(text):
    """docs/features.md, in plain integers."""
    x = 0xCBF29CE484222325
    for byte in text.encode():
        x = (x ^ byte) * 0x100000001B3 % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_keys_never_change(either_parser):
    golden = {"68fd1e64": 10693166406241229657, "click": 6676876805461912137, "-1.5": 14862218268155415364}
    assert keys(*golden) == list(golden.values())
    canonical = {"a": "a", " 北京 ": "北京", "-1": "-1e+0", "0.250": "25e-2", str(2**64): f"{2**64}e+0"}
    assert keys(*canonical) == [documented_hash(text) for text in canonical.values()]


def test_spellings_of_a_value_share_its_key(either_parser):
    assert keys("5", "5.0", " 5 ", "+5", "005", "0.5e1", "5e+0") == [5] * 7
    assert keys("0", "-0.0", "False", "TRUE", str(2**64 - 1), "1e+19") == [0, 0, 0, 1, 2**64 - 1, 10**19]
    assert len(set(keys("0.00001", "1e-05", "1.0E-5"))) == 1


def test_hexadecimal_ids_that_look_like_numbers_stay_apart(either_parser):
    assert len(set(keys("00001e03", "00001000", "0e123456", "0e654321", "0000e123", "00000000"))) == 6


@pytest.mark.parametrize("seed", range(5))
def test_native_cells_match_the_reference(core, seed):
    rng = random.Random(seed)
    parts = [*"0001599.+-eE x", "true", "NA", "nan", "e38", "e-46", "3.4028235", "1844674407370955161", "é"]
    cells = ["".join(rng.choices(parts, k=rng.randint(0, 6))).encode() for _ in range(4000)]
    cells += [repr(rng.uniform(-1, 1) * 10 ** rng.randint(-40, 40)).encode() for _ in range(1000)]
    for native, reference in [(core.cell_keys, tokens.cell_key), (core.cell_numbers, tokens.cell_number)]:
        values, statuses = native(*pack_strings(cells))
        assert list(zip(values.tolist(), statuses.tolist(), strict=True)) == list(map(reference, cells))


def test_id_map_numbers_keys_like_a_list(either_parser):
    rng = np.random.default_rng(0)
    edges = np.array([0, 2**32, 2**63, 2**64 - 1], np.uint64)
    pool = np.concatenate(
        [edges, rng.integers(0, 2**64, 300, np.uint64), np.arange(1, 300, dtype=np.uint64) << 40]
    )
    id_map, seen = new_id_map(), []
    for size in [0, 1, 7, 100, 5000]:
        asked = rng.choice(pool, size)
        assert id_map.find(asked).tolist() == [seen.index(k) if k in seen else -1 for k in asked.tolist()]
        seen = list(dict.fromkeys(seen + asked.tolist()))
        assert id_map.insert(asked).tolist() == [seen.index(key) for key in asked.tolist()]
        assert (id_map.keys().tolist(), len(id_map)) == (seen, len(seen))
    assert set(edges.tolist()) <= set(seen)
