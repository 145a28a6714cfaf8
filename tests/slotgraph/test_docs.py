import functools
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import slotgraph as sg
from slotgraph.jobs.config import MODELS, Job
from slotgraph.jobs.measures import MEASURES

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize("page", ["README.md", "docs/cli.md", "docs/programs.md", "docs/checkpoints.md"])
def test_a_pages_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert blocks(page, "python")
    exec("\n".join(blocks(page, "python")), {})


def test_the_reference_lists_exactly_the_public_names():
    sections = re.findall(
        r"^## `(\S+)`\n(.*?)(?=^## )", (ROOT / "docs/reference.md").read_text(), re.S | re.M
    )
    assert len(sections) == 6
    for name, table in sections:
        module, listed = importlib.import_module(name), re.findall(r"`(\w+)`", table)
        assert sorted(listed) == sorted(module.__all__)
        assert all(hasattr(module, each) for each in listed)


def test_the_renames_from_paddle_exist():
    names = re.findall(r"`sg\.([\w.]+)`", (ROOT / "docs/paddle.md").read_text())
    assert len(names) > 30
    assert all(callable(functools.reduce(getattr, name.split("."), sg)) for name in names)


def test_every_job_key_and_model_is_documented():
    page = (ROOT / "docs/cli.md").read_text() + (ROOT / "docs/models.md").read_text()
    options = [key for name in MODELS for key in Job.of({"model": name, "train": "t"}).model]
    names = {*Job.model_fields, *MODELS, *MEASURES, *options} - {"name"}
    assert [name for name in names if f"`{name}`" not in page] == []
    assert Job.of(yaml.safe_load(blocks("docs/cli.md", "yaml")[0])).model["dim"] == 32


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
