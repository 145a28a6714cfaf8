"""Real processes, stopped by signals. soak.py does the same at length."""

import signal

import pytest

from tests.executor.checkpoint import soak, soak_job


@pytest.mark.parametrize("kind", ["pipe", "growing"])
def test_a_few_seeded_kills(kind, tmp_path):
    assert soak.soak(kind, 2, 1, tmp_path)["kills"] == 2


def test_sigterm_and_ctrl_c_save_and_repeat_no_step(tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    data.mkdir()
    soak_job.write_files(data)
    expected, _ = soak.attempt("loader", data, tmp_path / "reference")
    first, terminated = soak.attempt("loader", data, out, 10, number=signal.SIGTERM)
    assert (terminated, soak.committed_steps(out)) == (128 + signal.SIGTERM, len(first))
    second, interrupted = soak.attempt("loader", data, out, 60, number=signal.SIGINT)
    assert interrupted != 0
    assert first + second + soak.attempt("loader", data, out)[0] == expected
    soak.check_final(out, tmp_path / "reference")
