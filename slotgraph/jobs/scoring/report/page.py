"""The report's layout."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

import numpy as np

from slotgraph.jobs.scoring.model import Notes
from slotgraph.jobs.scoring.report.analysis import Causes, Findings
from slotgraph.jobs.scoring.report.charts import line_chart, tag
from slotgraph.jobs.scoring.segments import Segment
from slotgraph.jobs.source import TABLE_COPY

_MOST_FILES, _MOST_SEGMENTS, _MOST_PAIRS = 5, 200, 5
_STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#1c2330, #e4e8ef); --soft: light-dark(#5a6475, #a0aabb);
  --rule: light-dark(#e1e5ec, #343b48); --accent: light-dark(#1f66c1, #6aa9ff); }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere; }
h1 { margin-bottom: 0; } h2 { margin-top: 2.2rem; border-bottom: 1px solid var(--rule); }
h3, figcaption { font-size: 1rem; font-weight: 600; margin: 1.2rem 0 .3rem; }
p, dt { color: var(--soft); margin: .2rem 0; }
dl, .charts { display: grid; gap: .6rem; grid-template-columns: repeat(auto-fill, minmax(11rem, 1fr)); }
dl div { border: 1px solid var(--rule); border-radius: 6px; padding: .3rem .7rem; }
dl div dt, dl div dd { float: none; width: auto; padding: 0; }
dt { font-size: .85rem; } dd { margin: 0; font-size: 1.3rem; font-variant-numeric: tabular-nums; }
.charts { gap: 0 1.5rem; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)); }
figure { margin: 0; } svg text { font-size: 11px; fill: var(--soft); }
.grid { stroke: var(--rule); } .guide { stroke: var(--soft); stroke-dasharray: 4 4; }
polyline { fill: none; stroke: currentColor; stroke-width: 2; } circle { fill: currentColor; }
.series0 { color: var(--accent); } .series1 { color: #d9730d; } .series2 { color: #1a9c78; }
.series3 { color: #b457c9; } .key { margin-right: 1rem; font-size: .85rem; }
.key::before { content: "\\25CF\\A0"; }
table { width: 100%; border-collapse: collapse; table-layout: fixed; font-size: .9rem; }
th { width: 30%; text-align: right; font-weight: normal; }
td { padding: 0 .6rem; font-variant-numeric: tabular-nums; } td.value { width: 5.5rem; text-align: right; }
.segments { table-layout: auto; } .segments th, .segments td { width: auto; padding: .1rem .6rem;
  text-align: right; border-bottom: 1px solid var(--rule); }
.bar { height: .7rem; border-radius: 2px; background: var(--accent); print-color-adjust: exact; }
.down { background: #d9730d; } figure th { width: 42%; } figure td.value { width: 3rem; }
"""


def _number(value: float) -> str:
    if math.isnan(value):
        return "undefined"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}" if abs(value) >= 0.01 else f"{value:.3g}"


def _bars(values: Mapping[str, float], *beside: float) -> Element:
    """Where some values are negative, their bars go left. The scale has room for those `beside`."""
    low, high, rows = min(0, *values.values(), *beside), max(0, *values.values(), *beside), []
    for name, value in values.items():
        start, width = ((each - low) / (high - low or 1) for each in (min(value, 0), abs(value) + low))
        bar = tag(
            "div",
            class_="bar" if value >= 0 else "bar down",
            style=f"margin-left: {start:.1%}; width: {width:.1%}",
        )
        cells = [tag("th", name or "(missing)"), tag("td", f"{value:.3f}", class_="value"), tag("td", [bar])]
        rows.append(tag("tr", cells))
    return tag("table", rows)


def _causes(causes: Causes) -> list[Element]:
    remark = f"The mean size of each column's Shapley value in the logit, on {causes.rows:,} rows."
    parts = [tag("h3", "Importance"), tag("p", remark), _bars(causes.importance)]
    every = [value for own in causes.effects.values() for value in own.values()]
    if effects := [
        tag("figure", [tag("figcaption", name), _bars(own, *every)]) for name, own in causes.effects.items()
    ]:
        remark = "The strong columns' mean parts, for their commonest values or their ranges."
        parts += [tag("h3", "Effects by value"), tag("p", remark), tag("div", effects, class_="charts")]
    if pairs := {f"{a} and {b}": size for (a, b), size in list(causes.pairs.items())[:_MOST_PAIRS]}:
        remark = "The mean size of what two strong columns do together, beyond what each does alone."
        parts += [tag("h3", "Strongest pairs"), tag("p", remark), _bars(pairs)]
    return parts


def _cards(metrics: Mapping[str, float]) -> Element:
    return tag(
        "dl", [tag("div", [tag("dt", name), tag("dd", _number(value))]) for name, value in metrics.items()]
    )


def _label(findings: Findings) -> list[Element]:
    charts = []
    if findings.roc is not None:
        axes = ("False positive rate", "True positive rate")
        charts.append(line_chart("ROC curve", axes, {"": findings.roc}, diagonal=True, dots=False))
    if findings.calibration is not None:
        axes = ("Mean prediction", "Mean label")
        charts.append(line_chart("Calibration", axes, {"": findings.calibration}, diagonal=True))
    parts = [
        tag("h2", f"Predicting {findings.target.label}"),
        _cards(findings.metrics),
        tag("div", charts, class_="charts"),
    ]
    return parts + (_causes(findings.causes) if findings.causes and findings.causes.importance else [])


def _segments(column: str, segments: Sequence[Segment]) -> list[Element]:
    rows = [tag("tr", [tag("th", title) for title in (column, "examples", *segments[0].metrics)])]
    for value, examples, metrics in segments[:_MOST_SEGMENTS]:
        cells = (f"{examples:,}", *map(_number, metrics.values()))
        rows.append(tag("tr", [tag("th", value or "(empty)"), *(tag("td", cell) for cell in cells)]))
    some = (
        f" These are the first {_MOST_SEGMENTS} of {len(segments):,}."
        if len(segments) > _MOST_SEGMENTS
        else ""
    )
    remark = f"A calibrated model's mean prediction is near the mean label in every segment.{some}"
    return [tag("h2", f"By {column}"), tag("p", remark), tag("table", rows, class_="segments")]


def _learning(notes: Notes) -> list[Element]:
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for record in notes.epochs:
        for side, title in (("train", "Training"), ("valid", "Validation")):
            for name, value in record[side].items():
                label, _, metric = name.rpartition("/")
                if value is not None:
                    curves.setdefault(f"{title} {metric}", {}).setdefault(label, []).append(
                        (record["epoch"], value)
                    )
    charts = [
        line_chart(
            title,
            ("Epoch", title.partition(" ")[2]),
            {label: np.array(rows) for label, rows in series.items()},
            marked_x=notes.kept_epoch,
        )
        for title, series in curves.items()
    ]
    remark = (
        f"The model is that of epoch {notes.kept_epoch}."
        if charts
        else "The model holds no record of training."
    )
    return [tag("h2", "Learning curve"), tag("p", remark), tag("div", charts, class_="charts")]


def _page(notes: Notes, files: Sequence[str], examples: int, remark: str, parts: Sequence[Element]) -> str:
    files = ["a table" if each.endswith(TABLE_COPY) else each for each in files]
    title = f"Evaluation of {notes.model or 'a model'}"
    more = f" and {len(files) - _MOST_FILES} more" if len(files) > _MOST_FILES else ""
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'",
        ),
        tag("title", title),
        tag("style", _STYLE),
    ]
    body = [
        tag("h1", title),
        tag("p", f"{examples:,} examples from {', '.join(files[:_MOST_FILES])}{more}.{remark}"),
        *parts,
        *_learning(notes),
    ]
    document = tag("html", [tag("head", head), tag("body", body)], lang="en")
    return f"<!doctype html>\n{tostring(document, encoding='unicode', method='html')}\n"


def render_run(notes: Notes, folder: str, valid: Mapping[str, float]) -> str:
    """Returns a run's metrics and curves for a notebook. Its style reaches no other cell."""
    style = (
        ".slotgraph { "
        + _STYLE.replace(":root {", "& {").replace("body {", "& {").replace("margin: 2rem auto;", "")
        + " }"
    )
    parts = [
        tag("style", style),
        tag("h3", f"{notes.model} in {folder}"),
        _cards(valid),
        *_learning(notes)[1:],
    ]
    return tostring(tag("div", parts, class_="slotgraph"), encoding="unicode", method="html")


def render_retrieval(
    notes: Notes, files: Sequence[str], examples: int, ours: Mapping[str, float], popular: Mapping[str, float]
) -> str:
    rows = [
        tag("tr", [tag("th", title) for title in ("", notes.model or "The model", "The most popular items")])
    ]
    rows += [
        tag("tr", [tag("th", name), *(tag("td", _number(each[name])) for each in (ours, popular))])
        for name in ours
    ]
    remark = (
        "Each event's item is ranked among all items"
        + ", but for those that its user has seen" * notes.exclude_seen
    )
    parts = [
        tag("h2", "Retrieving the next item"),
        tag("p", f"{remark}."),
        tag("table", rows, class_="segments"),
    ]
    return _page(notes, files, examples, "", parts)


def render(
    notes: Notes,
    files: Sequence[str],
    examples: int,
    sampled: int,
    findings: Sequence[Findings],
    by: str | None = None,
    segments: Sequence[Segment] = (),
) -> str:
    sample = f" Curves and explanations are from the first {sampled:,}." if sampled < examples else ""
    parts = [
        *(part for each in findings for part in _label(each)),
        *(_segments(by, segments) if by else ()),
    ]
    return _page(notes, files, examples, sample, parts)
