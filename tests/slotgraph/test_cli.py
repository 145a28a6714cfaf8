import itertools
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

from slotgraph.bench.workloads import WORKLOADS, Workload
from slotgraph.cli import slotgraph
from slotgraph.executor.runtime.runner import Runner
from slotgraph.graph.errors import SlotgraphError
from slotgraph.jobs.settings.files import given_settings
from tests.slotgraph.jobs.support import checked


def invoke(*arguments):
    """In this process, which is quicker."""
    done = CliRunner().invoke(slotgraph, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    folder, rng, size = tmp_path_factory.mktemp("clicks"), np.random.default_rng(0), 3000
    frame = pd.DataFrame(
        {
            "row": [f"r{row}" for row in range(size)],
            "[/site]": rng.integers(20, size=size),
            "price": rng.random(size),
        }
    )
    frame["clicked"] = (rng.logistic(size=size) < frame["[/site]"] % 2 * 3 - 3 * frame["price"]).astype(int)
    for name, rows in {"a": frame[:1200], "b": frame[1200:2400], "valid": frame[2400:]}.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.mark.parametrize("model", ["lr", "wide-deep"])
def test_train_eval_predict_and_inspect_agree(model, clicks, tmp_path):
    valid = pd.read_csv(clicks / "valid.csv")
    files = ["--train", clicks / "a.csv", clicks / "b.csv", "--valid", clicks / "valid.csv"]
    trained = invoke(
        "train",
        "--model",
        model,
        *files,
        "--id",
        "row",
        "--out",
        tmp_path,
        "--epochs",
        3,
        "--batch-size",
        32,
        "--json",
    )
    (line,) = trained.stdout.splitlines()
    summary = json.loads(line)
    assert summary.keys() == {"examples", "steps", "examples_per_second", "valid"}
    assert (summary["examples"], summary["steps"]) == (3 * 2400, 3 * 75)
    assert summary["valid"]["auc"] > 0.75
    assert "[/site]" in trained.stderr

    unlabelled = valid[["price", "row", "[/site]"]].assign(row=["=1+1", "a\tb", *valid["row"][2:]])
    unlabelled.to_csv(tmp_path / "new.csv", index=False)
    predicted = invoke("predict", tmp_path / "model", tmp_path / "new.csv")
    ids, scores = zip(*(line.split("\t") for line in predicted.stdout.splitlines()), strict=True)
    assert list(ids) == ["=1+1", "a\\tb", *valid["row"][2:]]
    assert "0.0% of their ids were unseen" in predicted.stderr
    scores = np.array(scores, float)
    expected = {
        "auc": roc_auc_score(valid["clicked"], scores),
        "log_loss": log_loss(valid["clicked"], scores),
    }
    assert summary["valid"] == pytest.approx(expected, abs=1e-5)
    evaluated = json.loads(invoke("eval", tmp_path / "model", clicks / "valid.csv", "--json").stdout)
    assert evaluated == pytest.approx({"examples": 600, **expected}, abs=1e-5)

    before, after, parameters, _, _, memory = re.split(
        r"^== .*\n", invoke("inspect", tmp_path / "model").stdout, flags=re.M
    )[2:]
    assert " = embedding(" in before and " = embedding(" not in after and " = lookup(" in after
    assert "linear.[/site]" in parameters and "total per device" in memory


def test_a_job_file_with_a_validation_fraction_keeps_the_best_epoch(clicks, tmp_path):
    job = {
        "model": {"name": "deepfm", "hidden": [8]},
        "train": str(clicks / "a.csv"),
        "valid_fraction": 0.25,
        "id": "row",
        "metrics": ["auc"],
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    done = invoke(
        "train", tmp_path / "job.yaml", "--out", tmp_path, "--set", "optimizer.learning_rate=0.3", "--json"
    )
    summary, history = (
        json.loads(done.stdout),
        [float(auc) for auc in re.findall(r"valid: auc (\S+)", done.stderr)],
    )
    assert summary["examples"] == 900 * len(history)
    assert history[-4] == max(history) == round(summary["valid"]["auc"], 4)
    last = pd.read_csv(clicks / "a.csv")[900:]
    last.to_csv(tmp_path / "last.csv", index=False)
    assert (
        json.loads(invoke("eval", tmp_path, tmp_path / "last.csv", "--json").stdout)["auc"]
        == summary["valid"]["auc"]
    )
    inputs = 33 + 2 * len(yaml.safe_load((tmp_path / "resolved.yaml").read_text())["target_means"])
    assert re.search(
        rf"deep_0.w +parameter +\[{inputs}, 8\].*adam", invoke("inspect", tmp_path / "job.yaml").stdout
    )


@pytest.mark.parametrize(
    ("flags", "assignment", "message"),
    [
        ({"model": "deepmf"}, "seed=1", "did you mean 'deepfm'"),
        ({}, "epoch=1", "no option 'epoch'; did you mean 'epochs'"),
        ({}, "model.dims=4", "no option 'dims'; did you mean 'dim'"),
        ({}, "model.dim=wide", "model.dim: Input should be a valid integer"),
        ({}, "optimizer.lr=1", "no option 'lr'; its options are learning_rate"),
        ({"batch_size": 0}, "seed=1", "batch_size: Input should be greater than 0"),
        ({"train": ()}, "seed=1", "no 'train'; give it in the job file, or with --train"),
        ({"valid": ("v",), "valid_fraction": 0.1}, "seed=1", "not both"),
        ({}, "seed", "KEY=VALUE"),
        ({}, "seed=!!python/object/apply:print [1]", "not valid YAML"),
    ],
)
def test_mistakes_in_a_job(flags, assignment, message):
    with pytest.raises(SlotgraphError, match=re.escape(message)):
        checked(given_settings(None, {"model": "fm", "train": ("t",)} | flags, [assignment]))


def test_a_users_mistake_is_one_message(cli, tmp_path):
    (tmp_path / "bad.csv").write_text("click,site\n1,a\n0,b\nz,c\n")
    done = cli(
        "train", "--model", "fm", "--train", tmp_path / "bad.csv", "--out", tmp_path / "run", fails=True
    )
    assert done.stdout == ""
    assert re.search(r"^Error: .*bad.csv:4.*'click'.*'z'", done.stderr, re.M)
    assert "is not an inference model" in cli("predict", tmp_path, tmp_path / "bad.csv", fails=True).stderr


def test_a_second_run_finds_its_steps_in_the_compilation_cache(cli, clicks, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    arguments = ["train", "--model", "fm", "--train", clicks / "a.csv", "--id", "row", "--out"]
    first, second = (cli(*arguments, tmp_path / name).stderr for name in ("first", "second"))
    assert "cache hit for 'jit_window'" in second and "cache hit for 'jit_window'" not in first


def test_bench(monkeypatch):
    for name, workload in WORKLOADS.items():
        monkeypatch.setitem(WORKLOADS, name, Workload(workload.loss, 8, 100))
    results = json.loads(invoke("bench", "--rounds", 1, "--json").stdout)
    assert list(results) == ["ctr-128", "ctr-1024", "fm", "deepfm", "simnet"]
    assert all(result["examples_per_second"] > 0 for result in results.values())


def test_deepfm_on_criteo(cli, real_data, tmp_path):
    train, valid = sorted(real_data.glob("criteo/train-*")), real_data / "criteo/valid.tsv"
    done = cli(
        "train",
        "--model",
        "deepfm",
        "--format",
        "criteo",
        "--train",
        *train,
        "--valid",
        valid,
        "--out",
        tmp_path,
        "--json",
    )
    auc = json.loads(done.stdout)["valid"]["auc"]
    assert auc >= 0.75
    scores = np.array(cli("predict", tmp_path / "model", valid).stdout.split(), float)
    assert roc_auc_score(np.loadtxt(valid, usecols=0), scores) == pytest.approx(auc, abs=1e-6)


def test_avazu_keeps_its_ids(real_data, tmp_path):
    file = real_data / "avazu/avazu_10k.csv"
    invoke(
        "train",
        "--model",
        "deepfm",
        "--format",
        "csv",
        "--label",
        "click",
        "--id",
        "id",
        "--train",
        file,
        "--out",
        tmp_path,
    )
    ids, scores = zip(
        *(line.split("\t") for line in invoke("predict", tmp_path / "model", file).stdout.splitlines()),
        strict=True,
    )
    frame = pd.read_csv(file, dtype={"id": str})
    assert list(ids) == frame["id"].tolist()
    assert roc_auc_score(frame["click"], np.array(scores, float)) > 0.7


def test_bow_on_wikiqa(real_data, tmp_path):
    train, dev, test = (real_data / f"wikiqa/{name}.tsv" for name in ("train", "dev", "test"))
    frame = pd.read_csv(test, sep="\t", names=["group", "query", "title", "label"], quoting=3)

    def mean_average_precision(name, *more):
        files = ["--train", train, "--valid", dev, "--out", tmp_path / name]
        invoke("train", "--model", "simnet-bow", "--format", "pairs", *files, *more)
        frame["score"] = np.array(invoke("predict", tmp_path / name / "model", test).stdout.split(), float)
        return np.mean(
            [average_precision_score(rows["label"], rows["score"]) for _, rows in frame.groupby("group")]
        )

    trained = mean_average_precision("trained")
    assert trained >= 0.57
    assert trained > mean_average_precision("untrained", "--epochs", 0)
    assert json.loads(invoke("eval", tmp_path / "trained", test, "--json").stdout)["map"] == pytest.approx(
        trained, abs=0.003
    )


def weights(folder):
    return {path.name: path.read_bytes() for path in (folder / "model").glob("*.npy")}


@pytest.mark.parametrize("model", ["deepfm", "simnet-bow"])
def test_the_same_command_resumes_and_more_epochs_continue(model, clicks, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    texts = (" ".join(f"w{word}" for word in rng.integers(50, size=4)) for _ in itertools.count())
    (tmp_path / "pairs.tsv").write_text(
        "".join(f"{row // 3}\t{next(texts)}\t{next(texts)}\t{int(row % 3 == 0)}\n" for row in range(900))
    )
    data = (
        ["--train", clicks / "a.csv", "--id", "row", "--set", "model.dropout=0.2"]
        if model == "deepfm"
        else ["--train", tmp_path / "pairs.tsv", "--format", "pairs"]
    )
    command = [
        "train",
        "--model",
        model,
        *data,
        "--batch-size",
        64,
        "--checkpoint-every",
        4,
        "--json",
        "--out",
    ]
    whole = json.loads(invoke(*command, tmp_path / "whole", "--epochs", 3).stdout)
    launch = Runner.launch

    def failing_from_step_14(runner, *window):
        return launch(runner, *window) if runner.state.global_step.array[0] < 14 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "launch", failing_from_step_14)
        invoke(*command, tmp_path / "broken", "--epochs", 2)
    assert "resuming from" in invoke(*command, tmp_path / "broken", "--epochs", 2).stderr
    resumed = json.loads(invoke(*command, tmp_path / "broken", "--epochs", 3).stdout)
    assert (resumed["examples"], resumed["steps"]) == (whole["examples"], whole["steps"])
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole") != {}
    with pytest.raises(SlotgraphError, match="seed was 0, and is 1"):
        invoke(*command, tmp_path / "broken", "--seed", 1)


def test_init_from_carries_rows_over_by_value(tmp_path):
    def day(name, sites, **more):
        clicks = [int(site in ("good", "new")) for site in sites]
        pd.DataFrame({"click": clicks, "site": sites, **more}).to_csv(tmp_path / name, index=False)
        return ["train", "--model", "lr", "--batch-size", 4, "--train", tmp_path / name, "--out"]

    def scores(run):
        return [
            float(line) for line in invoke("predict", tmp_path / run, tmp_path / "ask.csv").stdout.split()
        ]

    (tmp_path / "ask.csv").write_text("site,hour\ngood,\nbad,\nnew,\nnever,\n")
    invoke(*day("monday.csv", ["good", "bad", "bad"] * 200), tmp_path / "monday")
    tuesday = day("tuesday.csv", ["new", "other", "new", "good"] * 50, hour=["am", "pm"] * 100)
    with pytest.raises(SlotgraphError, match="has finished, on other files"):
        invoke(*day("again.csv", ["good", "bad"] * 9), tmp_path / "monday")
    report = invoke(
        *tuesday, tmp_path / "unchanged", "--init-from", tmp_path / "monday", "--epochs", 0
    ).stderr
    assert "given new rows: linear.site" in report and "initialised: linear.hour" in report
    assert scores("unchanged") == scores("monday")
    invoke(*tuesday, tmp_path / "tuesday", "--init-from", tmp_path / "monday")
    good, bad, new, never = scores("tuesday")
    assert min(good, new) > never > bad


def test_init_from_warns_of_a_side_table_that_is_left_out(tmp_path):
    (log := tmp_path / "log.csv").write_text("click,site,hour\n" + "1,a,am\n0,b,am\n0,a,pm\n1,b,pm\n" * 20)
    (sites := tmp_path / "sites.csv").write_text("site,kind\na,news\nb,shop\n")
    command, join = (
        ["train", "--model", "lr", "--epochs", 1, "--train", log],
        ["--join", sites, "--join-key", "site"],
    )
    invoke(*command, *join, "--out", tmp_path / "monday")
    command += ["--init-from", tmp_path / "monday", "--ignore", "hour"]
    joined = invoke(*command, *join, "--out", tmp_path / "joined").stderr
    assert "@" not in joined and "learned from" not in joined
    alone = invoke(*command, "--out", tmp_path / "alone").stderr
    assert "learned from 'kind', and this one will not; to keep a side table" in alone


def test_a_run_that_stopped_early_says_how_to_go_on(clicks, tmp_path):
    flipped = pd.read_csv(clicks / "valid.csv").assign(clicked=lambda rows: 1 - rows["clicked"])
    flipped.to_csv(valid := tmp_path / "flipped.csv", index=False)
    command = ["train", "--model", "lr", "--id", "row", "--train", clicks / "a.csv", "--valid", valid]
    command += ["--out", tmp_path / "run", "--json"]

    def run(*more):
        done = invoke(*command, "--epochs", *more)
        return json.loads(done.stdout)["steps"], "raise `patience` too" in done.stderr

    steps, _ = run(9)
    assert (run(9), run(20)) == ((steps, False), (steps, True))
    assert run(20, "--set", "patience=5") > (steps, True)


def auc_of(*arguments):
    document = json.loads(invoke(*arguments, "--json").stdout)
    return document.get("valid", document)["auc"]


def test_init_from_does_not_mind_the_order_of_columns(clicks, tmp_path):
    pd.read_csv(clicks / "a.csv").iloc[:, ::-1].to_csv(tmp_path / "reversed.csv", index=False)
    command = ["train", "--model", "deepfm", "--id", "row", "--valid", clicks / "valid.csv", "--train"]
    first = auc_of(*command, clicks / "a.csv", "--epochs", 2, "--out", tmp_path / "first")
    for source, out in (("first", "second"), ("second", "third")):
        more = ["--epochs", 0, "--init-from", tmp_path / source, "--out", tmp_path / out]
        assert auc_of(*command, tmp_path / "reversed.csv", *more) == pytest.approx(first, abs=1e-6)


def test_the_best_epoch_follows_changes_in_validation(clicks, tmp_path):
    flipped = pd.read_csv(clicks / "valid.csv").assign(clicked=lambda rows: 1 - rows["clicked"])
    flipped.to_csv(tmp_path / "flipped.csv", index=False)
    run = tmp_path / "run"
    command = [
        "train",
        "--model",
        "lr",
        "--id",
        "row",
        "--train",
        clicks / "a.csv",
        "--set",
        "patience=9",
        "--out",
    ]
    assert auc_of(*command, run, "--valid", clicks / "a.csv", "--epochs", 2) > 0.7
    for epochs in (2, 4):
        done = invoke(*command, run, "--valid", tmp_path / "flipped.csv", "--epochs", epochs, "--json")
        kept = json.loads(done.stdout)["valid"]["auc"]
        assert kept == auc_of("eval", run, tmp_path / "flipped.csv") < 0.3
        assert all(round(kept, 4) >= float(each) for each in re.findall(r"valid: auc (\S+)", done.stderr))
    assert "the model of epoch 5" in invoke(*command, run, "--epochs", 5).stderr
    invoke(*command, tmp_path / "copy", "--init-from", run, "--epochs", 0)
    assert weights(tmp_path / "copy") == weights(run)


def test_a_damaged_best_checkpoint_costs_nothing_else(clicks, tmp_path):
    run = tmp_path / "run"
    command = ["train", "--model", "deepfm", "--id", "row", "--train", clicks / "a.csv", "--out"]
    options = ["--valid", clicks / "valid.csv", "--set", "optimizer.learning_rate=0.3"]
    invoke(*command, run, *options)
    saved = weights(run)
    for folder in list(run.glob("checkpoints/0*")):
        if folder != max(run.glob("checkpoints/0*")):
            shutil.rmtree(folder / "part-00000")
    with pytest.raises(SlotgraphError, match="is left as it is"):
        invoke(*command, run, *options)
    assert "passing over" in invoke(*command, tmp_path / "next", "--init-from", run, "--epochs", 0).stderr
    assert weights(tmp_path / "next") == weights(run) == saved
    shutil.rmtree(run / "model")
    assert "passing over the best" in invoke(*command, run, *options).stderr


def test_a_stored_pipe_command_is_mentioned_but_never_run(clicks, tmp_path):
    command = f"touch {tmp_path}/ran; cat"
    arguments = [
        "train",
        "--model",
        "lr",
        "--id",
        "row",
        "--train",
        clicks / "a.csv",
        "--pipe-command",
        command,
    ]
    with pytest.raises(SlotgraphError, match="unless --format"):
        invoke(*arguments, "--out", tmp_path / "run")
    invoke(*arguments, "--format", "csv", "--out", tmp_path / "run")
    (tmp_path / "ran").unlink()
    with pytest.raises(SlotgraphError, match="give --pipe-command"):
        invoke("predict", tmp_path / "run", clicks / "valid.csv")
    assert invoke("predict", tmp_path / "run", clicks / "valid.csv", "--pipe-command", "cat").stdout
    assert not (tmp_path / "ran").exists()


def test_scoring_imports_no_jax(clicks, tmp_path):
    invoke(
        "train",
        "--model",
        "lr",
        "--train",
        clicks / "a.csv",
        "--label",
        "clicked",
        "--epochs",
        1,
        "--out",
        tmp_path,
    )
    script = """
import sys
from slotgraph.cli import slotgraph
for command in ("predict", "eval"):
    slotgraph([command, *sys.argv[1:]], standalone_mode=False)
sys.exit("jax" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model", clicks / "valid.csv"], check=True)
