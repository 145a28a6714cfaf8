"""Promotes a run's model: it goes live only if it passes the gate."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.checkpoint.series import Series
from slotgraph.executor.data.files import streams
from slotgraph.executor.data.rows import is_table
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.saving import export_inference_model
from slotgraph.executor.system.credentials import redacted
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.graph.errors import SlotgraphError, StorageError, check_count
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.promotion.gate import Gate
from slotgraph.jobs.promotion.shelf import Shelf
from slotgraph.jobs.run.folder import CHECKPOINTS, MODEL, REFIT
from slotgraph.jobs.settings.values import as_texts
from slotgraph.jobs.source import identities
from slotgraph.jobs.tasks.choice import load_model

USUAL_KEEP = 3


class Promotion(NamedTuple):
    """What `promote` did."""

    action: str  # "promoted", "forced", "refused", "unchanged" or "undone"
    live: str | None  # the digest of the model that is live now
    reasons: Sequence[str] = ()  # to refuse the new one
    metrics: Mapping[str, Mapping[str, Any]] = {}  # each one's `live` and `new` values, and their gap
    examples: int = 0
    is_delta: bool = False


def _trained_on(run: Path, files: Sequence[str]) -> list[str]:
    """Returns those of the files that the run trained on, under any name, as far as its checkpoints tell."""
    run, known = run.parent if run.name == MODEL else run, []
    for folder in (run / CHECKPOINTS, run / REFIT / CHECKPOINTS):
        with contextlib.suppress(StorageError):
            loop = Series(folder).newest(lambda checkpoint: checkpoint.data.get("loop")) or {}
            known += [each[1:] for each in loop.get("state", {}).get("files", ())]
    return [each[0] for each in identities(files) if each[1:] in known]


def promote(
    run: Any = None,
    *,
    to: PathLike,
    on: Any = None,
    by: str | Sequence[str] = (),
    metrics: str | Sequence[str] = (),
    joins: Mapping[str, Any] | None = None,
    force: bool = False,
    keep: int = USUAL_KEEP,
    undo: bool = False,
    **reading: Any,
) -> Promotion:
    """Makes a run's model the live one in the folder `to`, unless the labelled rows `on` speak against it.

    If it refuses, nothing changes, and the result's `action` is "refused". `force` publishes it anyway.
    With `undo` and no run, it goes back to the model before. `joins` gives newer side tables by their keys,
    which are stored with the model. `reading` may give the files' `format` and `pipe_command`.
    """
    shelf = Shelf(as_path(to))
    if undo:
        if (
            run
            or on is not None
            or by
            or metrics
            or joins
            or force
            or keep != USUAL_KEEP
            or any(reading.values())
        ):
            raise JobError("--undo goes back to the model before, so it takes only --to")
        shelf.undo()
        return Promotion("undone", shelf.record.kept[-1].model)
    if run is None or on is None:
        raise JobError("name the run to promote, and with --on, labelled rows that it did not train on")
    check_count("keep", keep, 2, JobError)
    run, files = as_path(getattr(run, "folder", run)), [] if is_table(on) else as_texts(on)
    if stream := streams.stream_among(files):
        raise JobError(f"both models read the rows, so --on cannot read {streams.name_of(stream)}")
    with tempfile.TemporaryDirectory() as scratch:
        # The gate tests this copy, so that what goes live is what was tested.
        whole = Path(scratch, "whole")
        export_inference_model(
            run, whole, to=Artifact.open(run, copy=False, verify=False).precision, joins=joins
        )
        identity, live = Artifact.open(whole, copy=False, verify=False).identity, shelf.live
        if live and live.model == identity:
            return Promotion("unchanged", identity)
        gate = Gate(
            load_model(whole), None, {"data": files or on, **reading}, as_texts(metrics), as_texts(by)
        )
        if seen := _trained_on(run, files):
            gate.reasons.append(f"it trained on {seen[0]}, which flatters it; give --on later rows")
        try:
            gate.live = load_model(shelf.paths(live)) if live else None
            gate.run()
        except SlotgraphError as error:
            if not force:
                raise
            gate.reasons.append(f"it could not be tested: {redacted(str(error))}")
        found = Promotion("refused", live.model if live else None, gate.reasons, gate.measured, gate.examples)
        if gate.reasons and not force:
            return found
        entry = {"run": redacted(str(run)), "on": list(map(redacted, files)), "examples": gate.examples}
        is_delta = shelf.publish(
            whole, keep, entry | {"metrics": gate.measured, "forced_despite": gate.reasons}
        )
    return found._replace(action="forced" if gate.reasons else "promoted", live=identity, is_delta=is_delta)
