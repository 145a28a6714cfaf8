"""Jobs with a model of the user's, and the choices that any job has."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml
from sklearn import metrics

import slotgraph as sg
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.run.program import make_optimizer
from slotgraph.jobs.settings.optimizers import Pace
from slotgraph.jobs.settings.schema import Settings
from tests.slotgraph.jobs.test_jobs import clicks
from tests.slotgraph.test_cli import invoke
from tests.support import launched, started, state

EXAMPLE = Path(__file__).parents[3] / "examples/fibinet.py"
SOURCE = """import slotgraph as sg

def mine(inputs, *, dim: int = 4, activation=sg.nn.relu):
    x = sg.concat([*sg.models.embed(inputs, dim), *inputs.dense])
    return sg.models.head(sg.nn.fc(activation(sg.nn.fc(x, 8)), inputs.task.width), inputs)
"""


def mine(inputs, *, dim: int = 4):
    x = sg.concat([*sg.models.embed(inputs, dim), *inputs.dense])
    return sg.models.head(sg.nn.fc(x, inputs.task.width, name="last"), inputs)


def table(size=600):
    return clicks(size).drop(columns=["buy", "history"])


def weights(folder):
    program = sg.load_inference_model(folder / "model")[0]
    return {each.name: program.scope.get(each.name) for each in program.all_parameters()}


def test_fibinet_goes_through_a_whole_job(tmp_path, monkeypatch):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    monkeypatch.chdir(tmp_path)
    (rows := table(4000)).to_csv("clicks.csv", index=False)
    shutil.copy(EXAMPLE, "mine.py")
    job = [
        "train",
        "--model",
        f"{tmp_path}/mine.py:fibinet",
        "--loss",
        "focal",
        "--train",
        f"{tmp_path}/clicks.csv",
        "--batch-size",
        "32",
    ]
    command = [sys.executable, "-m", "slotgraph", *job]
    saving = ["--checkpoint-every", "20", "--out"]
    with subprocess.Popen([*command, *saving, "killed"], stderr=subprocess.DEVNULL) as process:
        while not list(Path("killed").glob("checkpoints/0*/manifest.json")) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "resuming from" in invoke(*job, *saving, "killed").stderr
    invoke(*job, "--out", "run")
    launched("--nproc", 2, "--", *command, "--out", tmp_path / "two")
    Path("mine.py").unlink()

    def scores(model):
        return np.loadtxt(invoke("predict", model, "clicks.csv").stdout.splitlines())

    found = scores("run/model")
    np.testing.assert_array_equal(scores("killed/model"), found)
    np.testing.assert_allclose(scores("two/model"), found, atol=5e-3)
    shown = json.loads(invoke("eval", "run/model", "clicks.csv", "--json", "--report", "report.html").stdout)
    assert (
        shown["auc"] == pytest.approx(metrics.roc_auc_score(rows.click, found), abs=1e-3)
        and shown["auc"] > 0.85
    )
    assert "fibinet" in Path("report.html").read_text()
    invoke("export", "run/model", "--to", "int8", "--out", "int8")
    np.testing.assert_allclose(scores("int8"), found, atol=0.02)
    invoke("export", "run/model", "--to", "onnx", "--out", "m.onnx")
    (exported,) = onnxruntime.InferenceSession("m.onnx").run(None, sg.Encoder("m.onnx").encode(rows))
    np.testing.assert_allclose(exported.ravel(), found, atol=1e-5)


def test_a_resume_follows_the_program_and_not_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("first.py").write_text(SOURCE)
    job = {"train": table(), "out": "run"}
    sg.train(job, model={"name": "first.py:mine", "dim": 3}, epochs=1)
    resolved = yaml.safe_load(Path("run/resolved.yaml").read_text())
    assert resolved["model"] == {"name": f"{tmp_path}/first.py:mine", "dim": 3}
    Path("moved_model.py").write_text("# The same.\n" + SOURCE)
    assert len(sg.train(job, model={"name": "moved_model:mine", "dim": 3}, epochs=2).epochs) == 2
    Path("first.py").write_text(SOURCE.replace("relu", "tanh"))
    with pytest.raises(sg.ProgramError, match=r"(?s)another program.*tanh"):
        sg.train(job, model={"name": "first.py:mine", "dim": 3}, epochs=3)


def own_loss(inputs):
    score = sg.nn.sigmoid(sg.nn.fc(sg.concat(sg.models.embed(inputs, 2)), 1))
    return sg.models.Outputs({"click": score}, inputs.mean(sg.nn.log_loss(score, inputs.task.label)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "absent.py:f"}, "absent.py does not exist"),
        ({"model": "absent_module:f"}, "there is no module 'absent_module'"),
        ({"model": f"{EXAMPLE}:fibinett"}, "did you mean 'fibinet'"),
        ({"model": {"name": mine, "dims": 3}}, "did you mean 'dim'"),
        ({"model": {"name": mine, "dim": "wide"}}, "model.dim: Input should be a valid integer"),
        ({"model": lambda inputs, *, depth: None}, "needs the option 'depth'"),
        ({"model": lambda inputs: inputs.dense[0]}, "must return sg.models.Outputs"),
        (
            {"model": lambda inputs: sg.nn.fc(inputs.fields[0].ids, 1)},
            r"(?s)needs float32.*in the model, at .*test_own",
        ),
        (
            {"model": lambda inputs: sg.models.head(sg.models.embed(inputs, 2)[0], inputs)},
            r"needs a last layer of \[batch, 1\]",
        ),
        ({"model": own_loss, "loss": "focal"}, "`loss` has no effect"),
        ({"model": "lr", "loss": "focall"}, "did you mean 'focal'"),
        ({"model": "lr", "loss": "poisson", "label": {"name": "click", "positive": 1}}, "holds counts"),
        ({"model": "lr", "schedule": "cosine"}, "either `epochs` or `steps`"),
        ({"model": "lr", "schedule": "constant", "rate_growth": 2}, "not both"),
        ({"model": "fm", "categorical": "item", "pretrained": {"iten": "v.vec"}}, "did you mean 'item'"),
    ],
)
def test_mistakes(tmp_path, settings, message):
    with pytest.raises(sg.SlotgraphError, match=message):
        sg.train(train=table(50), out=tmp_path / "run", **settings)


def levels(size=3000):
    rng = np.random.default_rng(0)
    return (
        rng,
        pd.DataFrame({"site": np.char.add("s", (level := rng.integers(3, size=size)).astype(str))}),
        level,
    )


FITTING = {"epochs": 6, "optimizer": {"learning_rate": 0.3}}
SITES = {"site": ["s0", "s1", "s2"]}


@pytest.mark.parametrize("loss", ["focal", {"name": "focal", "alpha": 0.25, "gamma": 0.5}])
def test_a_focal_models_scores_are_still_rates(tmp_path, loss):
    rng, rows, level = levels()
    rows["click"] = rng.random(len(rows)) < np.array([0.03, 0.3, 0.9])[level]
    run = sg.train(model=mine, train=rows, loss=loss, out=tmp_path, **FITTING)
    np.testing.assert_allclose(run.predict(SITES)["click"], rows.groupby("site").click.mean(), rtol=0.2)


def test_huber_resists_outliers_and_poisson_gives_means(tmp_path):
    rng, rows, level = levels()
    rows["y"] = rng.poisson(np.array([1, 5, 40])[level])
    run = sg.train(model="lr", train=rows, loss="poisson", out=tmp_path / "a", **FITTING | {"epochs": 20})
    np.testing.assert_allclose(run.predict(SITES)["y"], rows.groupby("site").y.mean(), rtol=0.1)
    rows["y"] = 100 * level + 1000 * (rng.random(len(rows)) < 0.05)
    run = sg.train(
        model="lr", train=rows, loss={"name": "huber", "delta": 0.05}, out=tmp_path / "b", **FITTING
    )
    np.testing.assert_allclose(run.predict(SITES)["y"], [0, 100, 200], atol=15)  # the means are 50 higher


@pytest.mark.parametrize("model", ["deepfm", mine])
def test_several_classes(tmp_path, model):
    rng, rows, level = levels(900)
    names = np.array(["view", "buy", "cart"])
    rows["action"] = names[np.where(rng.random(len(rows)) < 0.8, level, (level + 1) % 3)]
    rows.to_csv(file := tmp_path / "rows.csv", index=False)
    job = {"model": model, "train": file, "label": "action", "loss": "softmax", "out": tmp_path / "run"}
    run = sg.train(job, valid_fraction=0.2, epochs=3, optimizer={"learning_rate": 0.1})
    chances, order = run.predict(rows)["action"], sorted(names)
    assert run.evaluate(rows) == pytest.approx(
        {
            "log_loss": metrics.log_loss(rows.action, chances, labels=order),
            "accuracy": metrics.accuracy_score(rows.action, np.take(order, chances.argmax(1))),
        },
        rel=1e-4,
    )
    assert run.valid["accuracy"] > 0.7
    assert "chances of buy, cart, view" in invoke("predict", tmp_path / "run/model", file).stderr
    invoke("eval", tmp_path / "run/model", file, "--report", tmp_path / "report.html")
    with pytest.raises(sg.DataError, match="'like' is not one of the label's 3 `classes`"):
        run.evaluate(rows.assign(action="like"))


def test_a_pairwise_loss_compares_within_groups(tmp_path):
    """The best site is shown to the users who click least, so only pairs of one user put it first."""
    rng, user = np.random.default_rng(0), np.arange(4000) // 8
    is_best = rng.random(4000) < np.where(user % 2, 0.9, 0.1)
    click = rng.random(4000) < np.where(user % 2, 0.05, 0.7) + 0.2 * is_best
    rows = pd.DataFrame({"user": user, "site": np.where(is_best, "best", "other"), "click": click})
    for name, roles, sign in (("within", {"group": "user"}, 1), ("across", {"ignore": "user"}, -1)):
        run = sg.train(model="lr", train=rows, loss="pairwise", out=tmp_path / name, **roles)
        best, other = run.predict({"site": ["best", "other"]})["click"]
        assert np.sign(best - other) == sign
    assert run.evaluate(rows).keys() == {"auc"}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ({"name": "linear", "epochs": 2, "end": 0.2}, [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ({"name": "cosine", "steps": 2, "warmup_steps": 2}, [0, 0.5, 1, 0.5, 0, 0]),
        ({"name": "exponential", "gamma": 0.5, "epochs": 1, "staircase": True}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
    ],
)
def test_a_schedule_counts_from_the_runs_first_step(program, schedule, rates):
    job = Settings.of(
        {"model": "lr", "train": "t", "optimizer": {"name": "sgd", "learning_rate": 1}, "schedule": schedule}
    )
    make_optimizer(job, Pace(2, first_step=50)).minimize(-sg.sum(sg.create_parameter([1], attr="w")))
    executor, values = started(), [0]
    sg.global_scope().set("clock_0", [50, 0])
    for _ in rates:
        executor.run(program)
        values.append(state()["w"][0])
    np.testing.assert_allclose(np.diff(values), rates, atol=1e-6)


def test_tables_and_layers_have_their_own_optimizers(tmp_path):
    still, job = {"name": "sgd", "learning_rate": 0}, {"model": mine, "train": table(), "calibrate": False}
    first = weights(sg.train(job, epochs=0, out=tmp_path / "first").folder)
    for section, moved in (("optimizer", "factors"), ("table_optimizer", "last")):
        now = weights(
            sg.train(job | {"table_optimizer": "adam", section: still}, out=tmp_path / section).folder
        )
        assert {name.partition(".")[0] for name in now if (now[name] != first[name]).any()} == {moved}


@pytest.mark.parametrize(
    ("file", "encoding", "frozen"),
    [("v.vec", "vocabulary", True), ("v.csv", "hash", True), ("v.parquet", "vocabulary", False)],
)
def test_pretrained_vectors_are_keyed_by_raw_value(tmp_path, file, encoding, frozen):
    """Values that training never saw are scored by their vectors."""
    rng, file = np.random.default_rng(0), tmp_path / file
    words, vectors = np.char.add("é", np.arange(60).astype(str)), rng.normal(size=(60, 3)).astype(np.float32)
    if file.suffix == ".vec":
        file.write_text(
            "60 3\n"
            + "".join(f"{w} {' '.join(map(str, v))} \r\n" for w, v in zip(words, vectors, strict=True))
        )
    elif file.suffix == ".csv":
        pd.DataFrame(vectors, words, list("abc")).to_csv(file, index_label="word")
    else:
        pd.DataFrame({"word": words, "vector": list(vectors)}).to_parquet(file)
    seen = rng.integers(40, size=2000)
    rows = pd.DataFrame({"word": words[seen], "click": vectors[seen, 0] > 0})
    job = {
        "model": mine,
        "train": rows,
        "overrides": {"word": {"encoding": encoding}},
        "out": tmp_path / "run",
    }
    job |= {"pretrained": {"word": {"file": file, "frozen": frozen}}, "optimizer": {"learning_rate": 0.1}}
    sg.train(job)
    run = sg.train(job, epochs=4)
    assert metrics.roc_auc_score(vectors[40:, 0] > 0, run.predict({"word": words[40:]})["click"]) > 0.9
    ids = sg.Predictor(run.folder, batch_sizes=[1]).encode({"word": words})["word"].ravel()
    held = sg.load_inference_model(run.folder / "model")[0].scope.table("factors.word").read(ids)
    np.testing.assert_array_equal(held[40:], vectors[40:])
    assert np.array_equal(held, vectors) == frozen


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2\nb 1\n", r"v.vec:2: 'b' needs 2"),
        ("a 1 x\n", r"v.vec:1: .*'x'"),
        ("", "no vectors"),
        ("q 1 2\n", "none of"),
    ],
)
def test_bad_vectors_are_named(tmp_path, text, message):
    (tmp_path / "v.vec").write_text(text)
    with pytest.raises((sg.DataError, JobError), match=message):
        sg.train(model="fm", train=table(), pretrained={"item": tmp_path / "v.vec"}, out=tmp_path / "run")


def test_a_program_built_by_hand_serves_raw_rows(program, tmp_path, caplog):
    rows = table().assign(item=lambda rows: 7 - rows.item)[["item", "click"]]
    fitted = sg.fit_features(sg.infer_features(rows), rows)
    item, click = sg.data("item", [-1, 1], "int64"), sg.data("click", [-1, 1])
    score = sg.nn.sigmoid(sg.nn.embedding(item, [fitted.outputs[0].rows, 1]))
    sg.optimizer.Adagrad(1.0).minimize(sg.mean(sg.nn.log_loss(score, click)))
    executor, dataset = started(), sg.InMemoryDataset()
    dataset.init(batch_size=64, features=fitted)
    dataset.load_into_memory(rows)
    executor.train_from_dataset(program, dataset)
    sg.save_inference_model(tmp_path / "raw", [item], [score], executor, features=fitted)
    found = sg.Predictor(tmp_path / "raw", batch_sizes=[64]).predict(rows)[score.name]
    rows.to_csv(tmp_path / "rows.csv", index=False)
    shown = json.loads(invoke("eval", tmp_path / "raw", tmp_path / "rows.csv", "--json").stdout)
    assert (
        shown["auc"] == pytest.approx(metrics.roc_auc_score(rows.click, found), abs=1e-4)
        and shown["auc"] > 0.8
    )

    sg.save_inference_model(tmp_path / "bare", [item], [score], executor)
    assert "will not read raw rows" in caplog.text
    bare = sg.Predictor(tmp_path / "bare", batch_sizes=[64])
    for row in ({"item": "shoe"}, {"item": 12345}, {"product": 1}):
        with pytest.raises(sg.DataError, match="cannot read raw rows"):
            bare.predict([row])
    np.testing.assert_array_equal(bare.predict(fitted.transform(rows))[score.name], found)
    assert "score wrongly" not in caplog.text
    bare.predict([{"item": 3}])
    assert "score wrongly" in caplog.text
    more = sg.fit_features(fitted.spec, pd.concat([rows, rows.assign(item=rows.item + 8)]))
    with pytest.raises(sg.ProgramError, match="the features that it was trained with"):
        sg.save_inference_model(tmp_path / "other", [item], [score], executor, features=more)
