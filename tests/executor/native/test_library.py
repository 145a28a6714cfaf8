"""A native export, from C, Java and Go."""

import ctypes
import datetime
import decimal
import json
import os
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import slotgraph as sg
from slotgraph.executor import native
from slotgraph.models import ctr, simnet
from tests.executor.native.library import Model, Refused, Rows, typed
from tests.executor.serving.support import randomised, saved, trained_answers
from tests.executor.serving.test_scores import bundled
from tests.support import FIXTURES, flip_a_bit

JNA = os.environ.get("JNA", "/usr/share/java/jna.jar")
FEATURES = [
    *(
        {"name": name, "kind": "categorical", "min_count": 1}
        for name in ("user", "item", "colour", "shop.city")
    ),
    {"name": "price", "kind": "numeric", "log": True},
    {"name": "tags", "kind": "sequence", "min_count": 1},
    {"name": "title", "kind": "text", "min_count": 1},
    {"name": "when", "kind": "time", "timezone": "Europe/Paris", "min_count": 1},
    {"name": "pair", "kind": "cross", "columns": ["user", "colour"], "min_count": 1},
]


def some_rows(count=40):
    rng = np.random.default_rng(0)
    return [
        {
            "id": f"row\t{at}",
            "user": int(rng.integers(5)),
            "item": rng.choice(["a", "b", "é", "a long name of an item"]).item(),
            "price": round(rng.uniform(0, 50), 2),
            "tags": rng.choice(["x", "y", "日本"], rng.integers(3)).tolist(),
            "when": f"2024-03-3{at % 2}T{at % 24:02}:30:00Z",
            "shop": {"city": rng.choice(["Köln", "Lyon"]).item()},
            "click": at % 2,
        }
        for at in range(count)
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    items = {"item": ["a", "b", "é"], "colour": list("rgr"), "title": ["Crème BRÛLÉE", "東京 tower", ""]}
    pd.DataFrame(items).to_csv(folder / "items.csv", index=False)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some_rows()))
    job = {
        "model": {"name": "deepfm", "dim": 8, "hidden": [8]},
        "label": "click",
        "id": "id",
        "features": FEATURES,
    }
    job |= {
        "join": [{"file": str(folder / "items.csv"), "key": "item"}],
        "epochs": 2,
        "optimizer": {"name": "adam", "learning_rate": 0.1},
    }
    sg.train(**job, train=folder / "rows.jsonl", out=folder / "run")
    sg.export_inference_model(folder / "run", folder / "native", to="native")
    return folder


@pytest.fixture(scope="module")
def model(run):
    return Model(run / "native")


@pytest.fixture(scope="module")
def expected(run):
    """From the reference's features and XLA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLOTGRAPH_NATIVE", "0")
        predictor = sg.Predictor(run / "run", batch_sizes=[64])

    def scores(rows):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLOTGRAPH_NATIVE", "0")
            return predictor.predict(rows)["click"]

    return scores


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_json_columns_and_arrow_give_the_same_scores(model, expected):
    rows = some_rows()
    scores, frame = expected(rows), pd.json_normalize(rows)
    assert np.ptp(scores) > 0.01
    assert_close(model.score(rows), scores)
    assert_close(model.score(rows[3]), scores[3:4])
    assert model.score([]).shape == (0, 1)
    texts = {name: frame[name].str.encode("utf-8").tolist() for name in ("item", "when", "shop.city")}
    tags = [tag.encode() for row in rows for tag in row["tags"]], np.cumsum([0, *frame.tags.map(len)]), None
    numbers = {"USER": frame.user.to_numpy(), "price": frame.price.to_numpy(np.float32)}
    assert_close(model.score(typed(40, **texts, **numbers, tags=tags)), scores)
    some = frame.user.to_numpy(np.uint64), None, (frame.user == 1).to_numpy()
    lacking = [row | {"user": None if row["user"] == 1 else row["user"], "price": None} for row in rows]
    assert_close(model.score(typed(40, **texts, user=some, price=None, tags=tags)), expected(lacking))
    batch = pa.RecordBatch.from_pylist(rows)
    assert_close(model.score(batch[7:]), scores[7:])
    others = {
        "when": pa.array(pd.to_datetime(frame.when), pa.timestamp("ms", "Asia/Tokyo")),
        "price": pa.array([decimal.Decimal(str(each)) for each in frame.price], pa.decimal128(9, 4)),
        "item": batch["item"].cast(pa.string_view()),
        "user": batch["user"].dictionary_encode(),
    }
    assert_close(
        model.score(pa.record_batch({name: batch[name] for name in batch.schema.names} | others)), scores
    )
    days = [row | {"when": datetime.date(2024, 2, 29), "shop": None} for row in rows[:3]] + rows[:1]
    days[-1] = days[-1] | {"when": datetime.date(1969, 7, 20)}
    assert_close(model.score(pa.RecordBatch.from_pylist(days)), expected(days))


def test_a_rows_score_depends_on_that_row_alone(model, expected):
    changes = [{"tags": "x y"}, {"tags": ["x", "y"]}, {"tags": None}, {"colour": "g"}, {"title": "tower"}]
    changes += [{"item": "e\u0301"}, {"user": 2.0}, {"user": "2"}, {"price": "1,234.5"}, {"colour": ["g"]}]
    rows = [some_rows()[0] | change for change in changes]
    assert_close(model.score(rows), np.vstack([expected([row]) for row in rows]))
    assert model.score(rows * 30)[-10:].tolist() == [model.score(row)[0].tolist() for row in rows]


def test_ranking_gives_the_scores_of_the_joined_rows(model, expected):
    rng, rows = np.random.default_rng(0), some_rows(200)
    for _ in range(20):
        context = {name: value for name, value in rows[0].items() if rng.random() < 0.5}
        candidates = [{name: row[name] for name in row.keys() - context.keys()} for row in rows]
        candidates[5] |= {name: rows[5][name] for name in context if rng.random() < 0.3}
        assert_close(model.rank(context, candidates), expected([context | each for each in candidates]))


@pytest.mark.parametrize(
    ("rows", "status", "message"),
    [
        ([{"user": 1}] * 5 + [{"price": "dear"}], 1, "row 5: column 'price': 'dear' is not a number"),
        ([{"user": 1}, {"when": "soon"}], 1, "row 1: column 'when': 'soon' is not a time"),
        ([{"user": [1, 2]}], 1, "row 0: column 'user' has several values"),
        ([{"user": 2.0**60}], 1, "column 'user'.* may have rounded"),
        ([{"user": {"a": 1}}], 1, "column 'user' holds an object"),
        ([{"user": 1, "prize": 3}], 1, "row 0: it has no column 'price'; did you mean 'prize'"),
        ([{"nothing": 1}], 1, "nor any other that the model reads"),
        ([3], 1, "row 0: it is not a JSON object"),
        (b'{"user": ', 1, "the JSON cannot be read at byte"),
        (b'{"user": "\xff"}', 1, "the JSON cannot be read at byte"),
        ([{"tags": "x " * 1_000_001}], 3, "column 'tags' has more items than the limit"),
        (typed(1, user=np.zeros(1)), 1, "the table has no column"),
        (pa.record_batch({"user": [b"\x00"]}), 1, "column 'user' has the Arrow format 'z'"),
        (Rows(), 4, "exactly one of"),
        (None, 4, "the rows is null"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_column_and_the_cause(model, rows, status, message):
    with pytest.raises(Refused, match=message) as refusal:
        model.score(rows)
    assert refusal.value.status == status


def test_other_bad_calls(model, run):
    with pytest.raises(Refused, match="the context: column 'price'"):
        model.rank({"price": "dear"}, [{"user": 1}] * 2)
    with pytest.raises(Refused, match="the context must be one row"):
        model.rank([], [{"user": 1}])
    with pytest.raises(Refused, match="row 1: column 'item' is not UTF-8"):
        model.rank({"user": 1}, typed(2, item=[b"a", b"\xe9"]))
    with pytest.raises(Refused, match="no counters or histories"):
        model.observe([{"user": 1}])
    with pytest.raises(Refused, match="the model is null"):
        model.call("describe", ctypes.c_void_p())
    with pytest.raises(Refused, match="a flag is unknown"):
        Model(run / "native", 2)


def test_the_program_prints_what_predict_prints(run, cli):
    def score(text):
        command = [run / "native/bin/slotgraph-score", run / "native"]
        return subprocess.run(command, input=text, capture_output=True, text=True, env={})

    rows = (run / "rows.jsonl").read_text()
    assert (
        score("\ufeff" + rows.replace("\n", "\r\n\n")).stdout
        == cli("predict", run / "run", run / "rows.jsonl").stdout
    )
    examples = score((run / "native/examples/rows.jsonl").read_text()).stdout
    assert examples == (run / "native/examples/scores.tsv").read_text() and examples.count("\n") == 4
    done = score(rows + '{"price": "dear"}\n')
    assert done.returncode == 1 and done.stdout.count("\n") == 40 and "line 41: column 'price'" in done.stderr
    needed = subprocess.check_output(["readelf", "-d", run / "native/lib/libslotgraph.so"], text=True)
    assert all(
        re.match(r"ld-|lib(c|m|stdc\+\+|gcc_s|pthread)\.", each)
        for each in re.findall(r"NEEDED.*\[(.*)\]", needed)
    )


def test_every_bundled_model_from_c_java_and_go(tmp_path):
    """The commands are those of the export's own README."""
    folders, scores = [], []
    for name in [*ctr.MODELS, *simnet.MODELS]:
        with sg.program_guard(program := sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
            outputs, feed = bundled(name)
            saved(program, outputs, randomised(), tmp_path / name)
            scores.append(np.hstack(list(trained_answers(program, feed, outputs).values())))
        folders.append(tmp_path / f"{name}.native")
        sg.export_inference_model(tmp_path / name, folders[-1], to="native")
    rows = [{name: column[at] for name, column in feed.items()} for at in range(11)]
    text = "".join(json.dumps(row, default=lambda each: each.tolist()) + "\n" for row in rows)
    (tmp_path / "rows.jsonl").write_text(text)
    readme = (folders[0] / "README.md").read_text()
    commands = [line for line in readme.partition("```sh")[2].partition("```")[0].splitlines() if line]
    every, lacking = " ".join(map(str, folders)), []
    for command, tool in zip(commands, ("sh", "cc", "javac", "go"), strict=True):
        if not shutil.which(tool) or (tool == "javac" and not Path(JNA).exists()):
            lacking.append(tool)
            continue
        build, _, last = command.rpartition(" && ") if tool != "go" else ("", "", command)
        last = last.replace("examples/rows.jsonl", str(tmp_path / "rows.jsonl"))
        if tool in ("sh", "cc"):
            last = f"for each in {every}; do {last.replace(' . ', ' $each ')}; done"
        script = f"{build or ':'} && " + re.sub(r" \.\.?(?=[ )])", lambda _: f" {every}", last)
        variables = os.environ | {
            "BUILD": str(tmp_path),
            "JNA": JNA,
            "GOPROXY": "off",
            "GOFLAGS": "-buildvcs=false",
        }
        lines = subprocess.check_output(script, shell=True, cwd=folders[0], env=variables, text=True)
        assert_close(np.array(lines.split(), float), np.concatenate(scores, None))
    if lacking:
        pytest.skip(f"this machine lacks {lacking}")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_deltas_at_each_precision_while_other_threads_score(precision, tmp_path):
    ids = sg.data("ids", [-1, 1], "uint64")
    vectors = sg.nn.sparse_embedding(ids, 6, param_attr="grown") + sg.nn.embedding(ids % 5, [5, 6])
    score, rng, rows, days = (
        sg.nn.fc(vectors, 2),
        np.random.default_rng(0),
        [{"ids": 2**63 + at} for at in range(9)],
        [],
    )
    for day in range(4):
        with sg.scope_guard(sg.Scope()):
            executor, held = randomised(day // 2), [row["ids"] for row in rows[day : day + 5]]
            sg.global_scope().table("grown").write(
                held, [[id % 7] * 6 for id in held[:-1]] + [rng.normal(size=6)]
            )
            sg.save_inference_model(tmp_path / "full", [ids], [score], executor)
        sg.export_inference_model(tmp_path / "full", tmp_path / f"{day}", to=precision)
        base = tmp_path / f"{day - 1}" if day else None
        sg.export_inference_model(tmp_path / f"{day}", tmp_path / f"native-{day}", to="native", base=base)
        program, _, (fetch,) = sg.load_inference_model(tmp_path / f"{day}")
        days.append(sg.Executor().run(program, {"ids": [row["ids"] for row in rows]}, [fetch])[0])
    model = Model(tmp_path / "native-0")
    with ThreadPoolExecutor(3) as pool:
        for day in (1, 2, 3):
            found = [pool.submit(model.score, rows) for _ in range(60)]
            model.update(tmp_path / f"native-{day}")
            assert all(
                any(np.allclose(each.result(), own, atol=1e-5) for own in days[day - 1 : day + 1])
                for each in found
            )
            assert_close(model.score(rows), days[day])
    with pytest.raises(Refused, match="a delta for another base"):
        model.update(tmp_path / "native-2")
    with pytest.raises(Refused, match="only has a meaning after its base"):
        Model(tmp_path / "native-1", library=tmp_path / "native-0/lib/libslotgraph.so")
    assert_close(model.score(rows), days[3])
    assert not (tmp_path / "native-1/lib").exists()
    model.update(tmp_path / "native-0")
    assert_close(model.score(rows), days[0])


def test_a_damaged_or_later_model_is_refused_and_an_open_one_is_private(run, tmp_path):
    library, file, row = run / "native/lib/libslotgraph.so", tmp_path / "model.slotgraph", some_rows(1)
    file.write_bytes(content := (run / "native/model.slotgraph").read_bytes())
    before = (model := Model(tmp_path, library=library)).score(row)
    assert_close(Model(file, 1, library).score(row), before)
    for damage, message in [
        (lambda: flip_a_bit(file), "does not match its checksum"),
        (lambda: file.write_bytes(content[:-64]), "has the wrong size"),
        (lambda: file.write_bytes(content[:16] + struct.pack("<Q", 2) + content[24:]), "has version 2"),
        (lambda: file.write_bytes(b"{}" * 99), "not a native model"),
        (file.unlink, "No such file"),
    ]:
        damage()
        with pytest.raises(Refused, match=message) as refusal:
            Model(tmp_path, library=library)
        assert refusal.value.status == 2 and model.score(row).tolist() == before.tolist()


def test_what_it_cannot_run_is_refused_with_the_users_line(program, tmp_path, cli):
    x = sg.data("x", [-1, 3])
    for fetch in (sg.nn.jax_op(lambda own: jnp.sort(own, 1), x), sg.mean(sg.nn.fc(x, 1))):
        saved(program, [fetch], randomised(), tmp_path / "model")
        done = cli("export", tmp_path / "model", "--to", "native", "--out", tmp_path / "native", fails=True)
        assert (
            re.search(r"(?s)native scorer.*test_library.py", done.stderr)
            and not (tmp_path / "native").exists()
        )


def test_the_first_stored_native_model_opens():
    folder, library = (
        FIXTURES / "native-1",
        Path(native.core().__file__).parent / "library/lib/libslotgraph.so",
    )
    model, stored = Model(folder, library=library), json.loads((folder / "expected.json").read_text())
    assert_close(model.score(stored["rows"]), stored["scores"])
    model.observe(stored["events"])
    assert_close(model.score(stored["rows"]), stored["after_events"])
    model.update(folder / "delta.slotgraph")
    assert_close(model.score(stored["rows"]), stored["after_delta"])
