"""Writes a native export: the model, the C library, its bindings, and rows to check with."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.plan.times import checked_format
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.native import example_rows
from slotgraph.executor.export.native.model import describe_features, describe_ops
from slotgraph.executor.export.native.model_file import VERSION, write_model_file
from slotgraph.executor.export.native.program import describe_table
from slotgraph.executor.export.tables import changes_since
from slotgraph.executor.native.description import described
from slotgraph.executor.system.folders import FolderFormat
from slotgraph.executor.system.locations import is_remote
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.printer import format_op
from slotgraph.graph.types import Declared

NATIVE = FolderFormat("slotgraph-native", VERSION, "a native export", VERSION)
_OTHER_DIRECTIVE = re.compile(r"%[^YymdjHIMSfpZzaAbB]")  # which times.h doesn't read


def _check(artifact: Artifact, features: FittedFeatures | None) -> None:
    for name in artifact.fetches:
        if not (type := artifact.graph.types[name]).batched or type.sequence:
            op = format_op(artifact.graph.producers[name])
            raise ProgramError(f"the native scorer gives one row of scores for each example, unlike:\n  {op}")
    times = [*features.spec.features, features.spec.time] if features else []
    for format in filter(None, (getattr(each, "format", None) for each in times)):
        if found := _OTHER_DIRECTIVE.search(checked_format(format).replace("%%", "")):
            raise ProgramError(f"the native scorer cannot read {found[0]} in the time format {format!r}")


def _document(artifact: Artifact, features: FittedFeatures | None) -> dict[str, Any]:
    document = {"identity": artifact.identity, **describe_ops(artifact)}
    feeds = [each["name"] for each in document["program"]["feeds"]]
    as_they_are = {"encoder": {"columns": feeds, "needs": [3] * len(feeds), "fields": feeds}}
    document |= describe_features(features) if features else as_they_are
    watermark = document.get("events", {}).get("watermark", -math.inf)
    widths = (artifact.graph.types[name].item_size for name in artifact.fetches)
    about = {
        "model": artifact.identity,
        "columns": features.plan.extraction.request.columns if features else feeds,
        "id": features and features.spec.id,
        "outputs": [
            {"name": name, "width": width} for name, width in zip(artifact.output_names, widths, strict=True)
        ],
        "watermark": watermark if math.isfinite(watermark) else None,
    }
    return document | {"about": json.dumps(about)}


def _as_delta(document: dict[str, Any], artifact: Artifact, base: Artifact) -> dict[str, Any]:
    earlier, tables = {each["name"] for each in describe_ops(base)["tables"]}, []
    for whole in document["tables"]:
        name = whole["name"]
        changes = changes_since(base.tables[name], artifact.tables[name]) if name in earlier else None
        tables.append(whole if changes is None else describe_table(name, artifact.tables[name], [changes]))
    return document | {"base": base.identity, "tables": tables}


def _write_examples(
    folder: Path, document: Any, artifact: Artifact, features: FittedFeatures | None, core: Any
) -> None:
    about = json.loads(document["about"])
    if features:
        rows = example_rows.raw_rows(features, about["watermark"] or -math.inf)
    else:
        rows = example_rows.feed_rows(
            [Declared(name, artifact.graph.types[name]) for name in about["columns"]]
        )
    scorer = core.Scorer(described(document), Ragged, ValueError, 2**31 - 1, 0)
    lines = {}
    for row in rows:
        flat = {
            name: np.ravel(value).tolist() if isinstance(value, list) else value
            for name, value in row.items()
        }
        if outputs := scorer.predict([flat], None):  # a user's program may refuse made-up values
            scores = np.concatenate([each.ravel() for each in outputs.values()]).astype(np.float32)
            id = f"{row[about['id']]}\t" if about["id"] else ""
            lines[json.dumps(row) + "\n"] = id + core.print_scores(scores[None]).decode()
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(lines))
    (folder / "scores.tsv").write_text("".join(lines.values()))


def write_native(artifact: Artifact, folder: Path, base: Artifact | None = None) -> None:
    """Writes the model with all that runs it or, with a `base`, only the delta that follows that."""
    if not (core := native.core()):
        raise StorageError(
            "a native export needs slotgraph's native core; install a C++ compiler and reinstall"
        )
    if is_remote(folder):
        raise StorageError(
            f"a native export goes to a local folder, unlike {folder}; copy it there afterwards"
        )
    features = artifact.features and artifact.features.for_prediction()
    _check(artifact, features)
    document = _document(artifact, features)
    with NATIVE.replacing(folder) as new:
        new.mkdir()
        if not base:
            for source in (
                Path(core.__file__).with_name("library"),
                Path(native.__file__).with_name("clients"),
            ):
                shutil.copytree(source, new, copy_function=shutil.copyfile, dirs_exist_ok=True)
            program = new / "bin/slotgraph-score"
            program.chmod((mode := program.stat().st_mode) | (mode & 0o444) >> 2)
        write_model_file(
            new / "model.slotgraph", _as_delta(document, artifact, base) if base else document, core
        )
        _write_examples(new / "examples", document, artifact, features, core)
        NATIVE.write_manifest(new, {"identity": artifact.identity})
