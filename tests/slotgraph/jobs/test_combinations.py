"""Every combination of task, source, validation, workers and command works, or is refused with the reason."""

import sys

import pytest

from tests.slotgraph.jobs import combinations_job
from tests.support import launched


@pytest.mark.parametrize(("workers", "flags"), [(1, []), (2, []), (2, ["--sync-every=2"])])
def test_each_combination_works_or_is_refused_at_once(workers, flags, tmp_path):
    combinations_job.write_logs(tmp_path)
    done = launched(
        "--nproc", workers, "--", sys.executable, "-m", combinations_job.__name__, tmp_path, *flags
    )
    assert "every combination passed" in done.stdout
