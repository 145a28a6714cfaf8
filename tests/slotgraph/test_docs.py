import functools
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import slotgraph as sg
from slotgraph.cli.serving import serve as serve_command
from slotgraph.jobs.scoring.measures import MEASURES
from slotgraph.jobs.settings.model_sources import MODELS
from slotgraph.jobs.settings.optimizers import SCHEDULES
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.settings.sections import plain_defaults
from slotgraph.models.heads import LOSSES
from tests.server.support import serving
from tests.slotgraph.jobs.test_counters import day
from tests.slotgraph.jobs.test_jobs import clicks, texts
from tests.slotgraph.jobs.test_recommending import START, catalogue, impressions
from tests.slotgraph.test_cli import invoke

ROOT = Path(__file__).parents[2]
TUTORIAL = "docs/tutorial.md"  # whose commands have a test of their own, as those of live.md do
PAGES = sorted(
    {"README.md", *(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))} - {TUTORIAL, "docs/live.md"}
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    readers = [block for block in blocks(page, "python") if "run_from_stdin" in block]
    Path("logs").mkdir()
    given = {
        "reader.py": "".join(readers),
        "logs/day_1": "3 9\t1\n4\t0\n",
        "train.csv": "id,site,click\na,b,1\nc,d,0\n",
    }
    for name, content in given.items():
        Path(name).write_text(content)
    exec("\n".join(block for block in blocks(page, "python") if block not in readers), {})


def set_the_scene(page):
    """The files that a page's commands name."""
    Path("logs").mkdir()
    for name in ("clicks.csv", "test.csv", "today.csv", "logs/monday", "logs/tuesday"):
        clicks().drop(columns=["buy", "history"]).to_csv(name, index=False)
    Path("job.yaml").write_text("{model: lr, train: clicks.csv, epochs: 1, out: run}")
    if page in ("docs/training.md", TUTORIAL):
        keys = {"user": "user_id:token", "item": "item_id:token", "click": "rating:float"}
        ratings = clicks()[list(keys)].assign(click=lambda rows: 2 + 2 * rows.click).rename(columns=keys)
        ratings["timestamp:float"] = 880_000_000 + 20_000 * ratings.index
        for name in ("log.tsv", "later.tsv"):
            ratings.to_csv(name, sep="\t", index=False)
        ratings.drop(columns="rating:float").to_csv("user-item-time.tsv", sep="\t", index=False)
        for side, kind in (("user", "gender"), ("item", "class")):
            rows = "".join(f"{key}\tkind{key % 3}\n" for key in range(9))
            Path(f"ml-100k.{side}").write_text(f"{side}_id:token\t{kind}:token\n{rows}")
    if page == "docs/pipelines.md":
        Path("train.py").write_text(f"import slotgraph\nslotgraph.fleet.init()\n{blocks(page, 'python')[0]}")
    if page == "docs/time.md":
        for number, name in enumerate(["monday", "tuesday", "wednesday"]):
            day(number, 200).to_csv(f"logs/{name}", index=False)
    if page == "docs/retrieval.md":
        tables = {"events": impressions(0, START)[:2000], "later": impressions(1, START + 20_000)[:300]}
        tables |= {"items": catalogue(range(60)), "items-today": catalogue(range(20, 100))}
        for name, table in (tables | {"users": tables["later"][["user", "time"]][:5]}).items():
            table.drop(columns=["tags", "version", "since"], errors="ignore").to_csv(
                f"{name}.csv", index=False
            )
    if page == "docs/models.md":
        sg.train(model="simnet-bow", train=texts(), group="group", out="run")
        texts()[["title"]].to_csv("catalogue.csv", index=False)


def commands(page, *, serving):
    return "".join(block for block in blocks(page, "sh") if ("slotgraph serve" in block) == serving)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page, serving=True)])
def test_a_csv_is_served_in_three_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_the_scene(page)
    train, serve, curl = (shlex.split(line) for line in commands(page, serving=True).splitlines())
    invoke(*train[1:])
    assert_serves(serve, curl)


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_the_scene(TUTORIAL)
    Path("movies.yaml").write_text(*blocks(TUTORIAL, "yaml"))
    for line in (
        commands(TUTORIAL, serving=False).replace("--trials 10", "--trials 1 --epochs 1").splitlines()
    ):
        invoke(*shlex.split(line)[1:])
    assert "gender" in Path("report.html").read_text()
    assert_serves(*map(shlex.split, commands(TUTORIAL, serving=True).splitlines()))


def assert_serves(serve, curl):
    with serving(*serve[2:-1]) as server:
        address = [each.replace(":8000", f":{server.port}") for each in curl]
        answer = json.loads(subprocess.check_output([*address, "--noproxy", "*", "--fail"]))
    body, predictor = json.loads(curl[-1]), sg.Predictor(serve[2], batch_sizes=[8])
    if "rows" in body:
        assert answer["scores"]["click"] == pytest.approx(predictor.predict(body["rows"])["click"][0])
    else:
        assert answer["scores"] == pytest.approx(predictor.rank(**body)[1])


def test_the_containers_command_is_one_that_serve_takes():
    image = dict(
        line.split(" ", 1) for line in (ROOT / "deploy/Dockerfile").read_text().splitlines() if " " in line
    )
    pod = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for more in (json.loads(image["CMD"]), container["args"]):
        given = serve_command.make_context("serve", json.loads(image["ENTRYPOINT"])[2:] + more).params
        assert given["port"] == container["ports"][0]["containerPort"]
        assert str(given["folder"]) == container["volumeMounts"][0]["mountPath"]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page, serving=False)])
def test_a_pages_commands_run(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    set_the_scene(page)
    for line in commands(page, serving=False).replace("\\\n", "").splitlines():
        command, _, output = line.partition(" > ")
        program, *arguments = shlex.split(command, comments=True)
        if program == "make":  # one runs these tests, and test_install.py does what the other does
            subprocess.run([program, "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
            continue
        assert program == "slotgraph"
        if arguments[0] == "launch":  # it would find the run of the line before finished
            shutil.rmtree("run", ignore_errors=True)
        printed = (cli if arguments[0] == "launch" else invoke)(*arguments).stdout
        assert not output or len(printed.splitlines()) in (len(clicks()), len(texts()))
    made = dict.fromkeys(["docs/training.md", "docs/time.md"], "runs/tuesday/model")
    made["docs/pipelines.md"] = "trace.json.1"
    if page != "docs/devices.md":  # which has only targets of make
        assert Path(made.get(page, "run/model")).exists()


def test_the_job_file_and_the_feature_spec_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    for name in (1, 2):
        clicks().drop(columns=["buy", "history"]).to_csv(f"logs/day_{name}", sep=";", index=False)
    assert sg.train(yaml.safe_load(*blocks("docs/settings.md", "yaml")), epochs=1).valid.keys() >= {
        "auc",
        "copc",
    }
    others = {"impressions": 2, "request_id": "a", "site": "b", "hour": 3, "title": "c d", "position": 4}
    spec = yaml.safe_load(*blocks("docs/features.md", "yaml"))
    fitted = sg.fit_features(spec, clicks().assign(**others, shown="2026-03-01T08:00Z"))
    names = {each["name"] for each in spec["features"]} - {"shown"} | {"shown_hour", "shown_weekday"}
    assert {each.name for each in fitted.outputs} >= names


def test_the_reference_lists_exactly_the_public_names():
    sections = re.findall(
        r"^## `(\S+)`\n(.*?)(?=^## )", (ROOT / "docs/reference.md").read_text(), re.S | re.M
    )
    assert len(sections) == 7
    for name, table in sections:
        module, listed = importlib.import_module(name), re.findall(r"`(\w+)`", table)
        assert sorted(listed) == sorted(module.__all__)
        assert all(hasattr(module, each) for each in listed)


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)]
            if not (target.exists() and anchor in anchors):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_renames_from_paddle_exist():
    names = re.findall(r"`sg\.([\w.]+)`", (ROOT / "docs/paddle.md").read_text())
    assert len(names) > 30
    assert all(callable(functools.reduce(getattr, name.split("."), sg)) for name in names)


def test_every_job_key_and_model_is_documented():
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("settings", "models", "retrieval"))
    options = [key for name in MODELS for key in plain_defaults(MODELS[name], given=1)]
    names = {*Settings.model_fields, *MODELS, *MEASURES, *LOSSES, *SCHEDULES, *options} - {"name"}
    assert [name for name in names if f"`{name}`" not in page] == []


def test_reader_scripts_and_declarations_do_not_import_jax():
    script = """
import sys
from slotgraph import MultiSlotDataGenerator, fleet
assert "numpy" not in sys.modules
import slotgraph as sg
sg.optimizer.Adam().minimize(sg.mean(sg.nn.fc(sg.data("x", [-1, 2]), 1)))
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
