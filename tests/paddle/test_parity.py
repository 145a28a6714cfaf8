"""Parity with PaddlePaddle, which runs in an environment of its own. `make parity` installs it."""

import json
import os
import subprocess

import pytest

from tests.paddle.parity import PAGE, Ours, problems


@pytest.mark.skipif(not os.environ.get("PADDLE_PYTHON"), reason="PADDLE_PYTHON names no Python with Paddle")
def test_values_gradients_and_defaults_are_paddles(tmp_path):
    ours, file = Ours(), tmp_path / "answer.json"
    file.write_text(json.dumps(ours.names()))
    command = [os.environ["PADDLE_PYTHON"], "-m", "tests.paddle.parity", file]
    subprocess.run(command, check=True, cwd=PAGE.parents[1])
    assert problems(ours, json.loads(file.read_text())) == []
