"""The evaluation report: one page that needs no script, no network and no other file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slotgraph.executor.system.credentials import redacted
from slotgraph.executor.system.locations import write_file
from slotgraph.executor.training.reports import PassResult
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.scoring.report import analysis, page
from slotgraph.jobs.scoring.segments import Segment


def every_metric(model: Model, first: Mapping[str, measures.Column]) -> tuple[str, ...]:
    """Returns these metrics, and then all the others that suit the model."""
    grouped = bool(model.features.spec.group)
    suited = [
        metric
        for metric in measures.MEASURES
        if any(measures.suits(metric, target, grouped) for target in model.targets)
    ]
    return tuple(dict.fromkeys([*(column.metric for column in first.values()), *suited]))


def write_report(
    path: Path,
    model: Model,
    files: Sequence[str],
    result: PassResult,
    metrics: Sequence[str],
    reading: Mapping[str, Any],
    by: str | None = None,
    segments: Sequence[Segment] = (),
) -> None:
    """Writes the page. `result` holds these metrics on all of the files."""
    sample = model.in_memory(files, rows=(0, analysis.SAMPLE_ROWS), **reading)
    findings = analysis.analyse(model, sample, model.columns(metrics), result, files, reading)
    files = list(map(redacted, files))
    text = page.render(
        model.notes, files, result.examples, sample.get_memory_data_size(), findings, by, segments
    )
    write_file(path, text.encode(errors="replace"))


def write_retrieval_report(
    path: Path,
    model: Model,
    files: Sequence[str],
    examples: int,
    ours: dict[str, float],
    popular: dict[str, float],
) -> None:
    files = list(map(redacted, files))
    write_file(
        path, page.render_retrieval(model.notes, files, examples, ours, popular).encode(errors="replace")
    )
