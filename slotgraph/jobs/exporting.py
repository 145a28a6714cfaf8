"""Writes a trained model in another form."""

from collections.abc import Mapping
from typing import Any

from slotgraph.executor.export.artifact import Chain
from slotgraph.executor.export.saving import check_apart, export_inference_model
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring import calibration
from slotgraph.jobs.scoring.vectors import write_vectors
from slotgraph.jobs.source import as_files
from slotgraph.jobs.tasks.choice import load_model


def export(
    model: Chain,
    *,
    to: str,
    out: PathLike,
    base: Chain | None = None,
    on: Any = None,
    calibrate_on: Any = None,
    joins: Mapping[str, Any] | None = None,
    id: str | None = None,
    **reading: Any,
) -> None:
    """Writes a model, with any deltas applied, in any form that `slotgraph export` takes.

    `on` has the events or texts to make vectors of, and `calibrate_on` newer labelled rows.
    """
    path, calibrates = as_path(out), calibrate_on is not None
    if to != "native" and (to == "delta") != bool(base):
        raise JobError("--to delta needs --base; of the other forms, only native takes it")
    reads = to.endswith("-vectors") and to != "item-vectors"
    if calibrates and to.endswith(("-vectors", "-tower")):
        raise JobError("--calibrate-on is for a model's probabilities, not for its vectors")
    if (
        reads != (on is not None)
        or (any(reading.values()) and not (reads or calibrates))
        or (id and (not reads or to == "user-vectors"))
    ):
        raise JobError(
            "the vectors of users, queries and titles need --on FILE; "
            "no other form takes it or --format, and only texts take --id"
        )
    if to.endswith("-vectors"):
        with as_files(on if reads else []) as files:
            if any(as_path(file).resolve() == path.resolve() for file in files):
                raise JobError(f"--out would overwrite {out}, which is one of the files to read")
            write_vectors(model, to.removesuffix("-vectors"), files, path, joins or {}, id, **reading)
    elif to.endswith("-tower"):
        check_apart(model, path)
        load_model(model, joins).tower(to.removesuffix("-tower")).save(path)
    else:
        fitted = calibration.refitted(load_model(model, joins), calibrate_on, **reading) if calibrates else {}
        export_inference_model(model, path, to=to, base=base or None, joins=joins, parameters=fitted)
