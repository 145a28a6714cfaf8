"""The native scorer reads every cell that the reference reads, and in the same way."""

import itertools
import json
import sys
import unicodedata
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.features.plan.reference import Extractor
from tests.executor.data.features.random_tables import ODD, PYTHON, PYTHON_ODD, pick, random_case
from tests.executor.data.support import plain

CHARACTERS = [each for each in map(chr, range(128, sys.maxunicode)) if unicodedata.category(each)[0] != "C"]
CHARACTERS += ["\ufeff", "\u200b", "\xad"]


@pytest.fixture
def agree(monkeypatch):
    """Checks that the native core reads a table by itself as the reference does, or that both refuse it."""

    def outcome(spec, table):
        try:
            block = sg.fit_features(spec, table).transform(table)
        except sg.DataError:
            return None
        return {name: plain(each) for name, each in block.columns.items()}

    def check(spec, table):
        with monkeypatch.context() as patch:
            patch.setenv("SLOTGRAPH_NATIVE", "0")
            expected = outcome(spec, table)
        with monkeypatch.context() as patch:
            if expected:
                patch.setattr(Extractor, "__call__", lambda *_: pytest.fail(f"{spec} fell back on {table}"))
            found = outcome(spec, table)
        for name, rows in (expected or {}).items():
            assert [cell for cell, a, b in zip(table["x"], found[name], rows, strict=True) if a != b][
                :9
            ] == []
        assert found == expected, (spec, table)
        return bool(expected)

    return check


def feature(kind, version=3, **options):
    hashed = {} if kind == "numeric" else {"encoding": "hash"}
    return {
        "features": [{"name": "x", "kind": kind, **hashed, **options}],
        "version": version,
        "notations": {} if version == 3 else None,
    }


@pytest.mark.parametrize(("kind", "version"), [("categorical", 3), ("text", 3), ("text", 1)])
def test_every_character_and_random_runs_of_them(agree, kind, version):
    rng = np.random.default_rng(0)
    tricky = [each for each in CHARACTERS if unicodedata.combining(each) or unicodedata.decomposition(each)]
    pool = [
        *rng.choice(tricky, 200),
        *"aeAΣ\u03c3 İ5ก\u0e31\u0301\u0323\u3099か日\u1100\u1161\u11a8\xa0\u200b" * 9,
    ]
    texts = [f"a{each}b" for each in CHARACTERS[:: 1 if version == 3 else 7]]
    assert agree(feature(kind, version), {"x": texts + ["".join(rng.choice(pool, 6)) for _ in range(5000)]})


def test_numbers_with_separators_and_in_other_scripts(agree):
    cells = ["1,234.5", "1 234.5", "1\xa0234.5", "1'234'567.25", "−3", "１２", "1,234", "12,34.5", "0,123.5"]  # noqa: RUF001
    cells += [" +1,000.0 ", "–", "—", "1234,567.0", "ＮＡ", "\xa05\u202f", "½", "1,234.", "-Inf"]  # noqa: RUF001
    assert 9 < sum(agree(feature("numeric", buckets=[0, 2000]), {"x": [each]}) for each in cells) < len(cells)


def test_random_printed_lists(agree):
    rng, parts = np.random.default_rng(0), [*"ab ,,'\"\\|é\x1f\v", "e\u0301", "\xa0"]
    for separator, ends in itertools.product([" ", "|"], ["", "[]", "{}", "()"]):
        cells = [ends[:1] + "".join(rng.choice(parts, rng.integers(9))) + ends[1:] for _ in range(2000)]
        assert agree(feature("sequence", separator=separator), {"x": cells})


@pytest.mark.parametrize(
    "zone", ["Europe/Paris", "America/Boa_Vista", "Australia/Lord_Howe", "Asia/Gaza", "UTC"]
)
def test_time_zones(agree, zone):
    rng = np.random.default_rng(0)
    seconds = [*rng.integers(-5e9, 2.4e11, 2000), *rng.integers(0, 2e9, 4000), *range(1711846790, 1711846810)]
    spec = feature("time", parts=["minute", "hour", "day"], format="s", timezone=zone)
    assert agree(spec, {"x": [*map(str, seconds), "2024-03-31 02:30", "9999-12-31T23:59-11:00"]})


@pytest.mark.parametrize(
    "pattern",
    [
        "%d/%b/%Y:%H:%M:%S %z",
        "%A, %B %d %Y %I:%M %p",
        "%Y%j %H%M",
        "YYMMDDHH",
        "%m/%d/%y %H:%M:%S.%f %Z",
        "%a%%%d%m",
    ],
)
def test_time_patterns(agree, pattern):
    rng, accepted = np.random.default_rng(0), 0
    spec = feature("time", parts=["minute", "hour", "day", "month", "year"], format=pattern)
    for _ in range(60):
        time = datetime(1995, 1, 1, tzinfo=UTC) + timedelta(seconds=rng.uniform(0, 1e9))
        text = time.strftime("%y%m%d%H" if "YY" in pattern else pattern)
        at = rng.integers(len(text))
        changes = [text, text.upper(), text.replace("0", "", 1), text[:at] + text[at + 1 :], text + ".0"]
        changes += [text.replace(" ", "  "), text.replace("+0000", "-03:30"), time.isoformat()]
        accepted += agree(spec, {"x": [pick(rng, changes)]})
    assert 20 < accepted < 60


def test_labels_in_any_script_and_of_classes(agree):
    cells = ["SÍ", "sí", "ΝΑΙΣ", "no", "None", "<=50"]
    for label in ({"positive": ["Sí", "ναις", "None"]}, {"kind": "class"}):
        assert agree(
            feature("categorical") | {"labels": [{"name": "y", "column": "x", **label}]}, {"x": cells}
        )


def test_random_programs_on_awkward_cells(exported, monkeypatch):
    scored = refused = 0
    for seed in range(25):
        rng = np.random.default_rng(seed)
        spec, table = random_case(rng, typed=seed % 2)
        spec |= {"labels": [], "weight": None, "group": None, "id": None}
        rows = json.loads(
            json.dumps([dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)])
        )[:30]
        try:
            features = sg.fit_features(spec, rows[:2])
        except sg.DataError:
            continue
        with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
            folder, model = exported(features)
        rows += [
            rows[0] | {pick(rng, list(table)): pick(rng, pool)} for pool in (ODD, PYTHON, PYTHON_ODD) * 8
        ]
        with monkeypatch.context() as patch:
            patch.setenv("SLOTGRAPH_NATIVE", "0")
            predictor, good, scores = sg.Predictor(folder, batch_sizes=[1]), [], []
            for row in rows:
                try:
                    scores.append(values_of(next(iter(predictor.predict([row]).values())))[0])
                    good.append(row)
                except sg.DataError:
                    refused += 1
                    with pytest.raises(Exception, match=r"row 0: .*(column|score)"):
                        model.score([row])
        np.testing.assert_allclose(
            model.score(good), np.reshape(scores, (-1, 1)), atol=1e-5, err_msg=str(spec)
        )
        scored += len(good)
    assert scored > 400 and refused > 20
