"""Jobs that order a group's rows: grades, the listwise loss, positions, and the files that they come in."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, ndcg_score

import slotgraph as sg
from tests.slotgraph.test_cli import invoke
from tests.support import started


def test_a_pairs_weight_is_the_change_in_ndcg_if_it_swapped():
    rng = np.random.default_rng(0)
    scores, labels, groups = (
        rng.normal(size=20).astype("float32"),
        rng.integers(4, size=20),
        rng.integers(3, size=20),
    )
    score, label, group = (
        sg.data(name, [-1, 1], dtype) for name, dtype in (("s", "float32"), ("y", "float32"), ("g", "int64"))
    )
    losses = sg.nn.lambda_rank_loss(score, label, group=group)
    (found,) = started().run(
        feed={"s": scores, "y": labels.astype("float32"), "g": groups}, fetch_list=[losses]
    )
    expected = np.zeros(20)
    for better, worse in np.argwhere((groups[:, None] == groups) & (labels[:, None] > labels)):
        swapped, own = scores.copy(), groups == groups[better]
        swapped[[better, worse]] = scores[[worse, better]]
        change = ndcg_score([labels[own]], [swapped[own]]) - ndcg_score([labels[own]], [scores[own]])
        expected[better] += abs(change) * np.logaddexp(0, scores[worse] - scores[better])
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5)


def graded(groups=60):
    grades = np.random.default_rng(0).integers(4, size=6 * groups)
    return grades, [f"1:{grade / 3:.2f} 2:0.5" for grade in grades]


@pytest.mark.parametrize("loss", ["pairwise", "listwise"])
def test_grades_train_alike_with_qid_and_with_a_query_file(loss, tmp_path):
    grades, values = graded()
    (tmp_path / "parts").mkdir()
    (tmp_path / "qid.svm").write_text(
        "".join(f"{grades[at]} qid:{at // 6} {own}\n" for at, own in enumerate(values))
    )
    for name, rows in (("a", range(120)), ("b", range(120, 360))):
        (tmp_path / "parts" / name).write_text("".join(f"{grades[at]} {values[at]}\n" for at in rows))
        (tmp_path / f"parts/{name}.query").write_text("6\r\n" * (len(rows) // 6))
    run = sg.train(model="lr", loss=loss, train=tmp_path / "parts", epochs=3, out=tmp_path / "run")
    assert run.evaluate(tmp_path / "parts") == pytest.approx(run.evaluate(tmp_path / "qid.svm"))
    assert run.evaluate(tmp_path / "parts")["ndcg"] == pytest.approx(1)
    for sizes, message in (
        ("6\n" * 19, "add up to 114, but .* has 120 lines"),
        ("6\n" * 21, "add up to 126"),
        ("6\nsix", "a.query:2"),
    ):
        (tmp_path / "parts/a.query").write_text(sizes)
        with pytest.raises(sg.DataError, match=message):
            run.evaluate(tmp_path / "parts/a")


def test_scattered_groups_train_as_well_as_grouped_ones(tmp_path):
    rng = np.random.default_rng(0)
    grades = rng.integers(10, size=3000)
    rows = pd.DataFrame(
        {
            "q": np.arange(3000) // 10,
            "f": [f"f{each}" for each in grades],
            "click": (rng.random(3000) < grades / 12) * 1,
        }
    )
    job = {"model": "lr", "loss": "listwise", "group": "q", "epochs": 2}
    runs = [
        sg.train(job, train=own, out=tmp_path / name)
        for name, own in (("a", rows), ("b", rows.sample(frac=1, random_state=0)))
    ]
    grouped, scattered = (run.predict(rows)["click"] for run in runs)
    np.testing.assert_allclose(grouped, scattered, atol=0.05 * np.ptp(grouped))
    with pytest.raises(sg.SlotgraphError, match="name its column with --group"):
        sg.train(job | {"group": None}, train=rows, out=tmp_path / "c")


def test_the_effect_of_a_position_is_learned_apart_and_left_out(tmp_path):
    rng, size = np.random.default_rng(0), 30_000
    appeal, item = np.linspace(1, -1, 20), rng.integers(20, size=size)
    position = np.clip(item // 5 + rng.integers(-1, 2, size=size), 0, 3)  # better items are shown higher
    rows = pd.DataFrame({"item": [f"i{each}" for each in item], "slot": position + 1})
    rows["click"] = (rng.logistic(size=size) < appeal[item] - 0.6 * position) * 1
    rows[:24_000].to_csv(tmp_path / "train.csv", index=False)
    (valid := rows[24_000:]).to_csv(tmp_path / "valid.csv", index=False)
    files = ["--train", tmp_path / "train.csv", "--valid", tmp_path / "valid.csv"]
    done = invoke("train", "--model", "fm", *files, "--position", "slot", "--out", tmp_path / "run")
    assert "warning" not in done.stderr
    items = [{"item": f"i{each}"} for each in range(20)]
    predictor = sg.Predictor(tmp_path / "run")
    scores = predictor.predict(items)["click"].ravel()
    assert np.abs(scores - 1 / (1 + np.exp(-appeal))).mean() < 0.04
    np.testing.assert_array_equal(
        predictor.predict([each | {"slot": 4} for each in items])["click"].ravel(), scores
    )
    found = json.loads(
        invoke("eval", tmp_path / "run", tmp_path / "valid.csv", "--by", "slot", "--json").stdout
    )
    truth = 1 / (1 + np.exp(0.6 * position - appeal[item]))[24_000:]
    assert found["log_loss"] == pytest.approx(log_loss(valid.click, truth), abs=0.004)
    segments = found["segments"].values()
    assert sum(each["examples"] * each["log_loss"] for each in segments) / len(valid) == pytest.approx(
        found["log_loss"]
    )
    assert len(segments) == 4 and all(0.85 < each["copc"] < 1.15 for each in segments)


@pytest.mark.parametrize("model", ["lr", "deepfm"])
def test_a_short_log_learns_the_top_position_in_full(model):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"item": rng.choice(list("abcdef"), 8000), "slot": rng.integers(1, 9, 8000)})
    rows["click"] = (rng.logistic(size=8000) < 0.35 * (1 - rows.slot)) * 1
    run = sg.train(model=model, train=rows, position="slot")
    assert run.predict(rows[["item"]])["click"].mean() == pytest.approx(
        rows.click[rows.slot == 1].mean(), abs=0.025
    )


def test_each_shown_item_of_a_line_is_an_example(tmp_path):
    lines = [
        f"{at}\tU{at % 9}\t11/13/2019 {1 + at % 11}:05:58 PM\t{'N1 N2' * (at % 3 > 0)}\t"
        f"N{at % 5}-1 N{5 + at % 7}-0 N{12 + at % 3}-0\n"
        for at in range(300)
    ]
    (tmp_path / "behaviors.tsv").write_text("".join(lines))
    run = sg.train(model="lr", train=tmp_path / "behaviors.tsv", epochs=2, out=tmp_path / "run")
    assert run.epochs[0]["examples"] == 900 and run.evaluate(tmp_path / "behaviors.tsv")["user_auc"] == 1
    (tmp_path / "test.tsv").write_text("7\tU1\t11/14/2019 9:05:58 AM\t\tN6 N3\n")
    (low, first), (high, second) = (
        line.split("\t")[::-1]
        for line in invoke("predict", tmp_path / "run", tmp_path / "test.tsv").stdout.splitlines()
    )
    assert (first, second) == ("7:N6", "7:N3") and float(low) < float(high)
