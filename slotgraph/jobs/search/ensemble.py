"""Joins several models of one job into one program, whose scores are the average of theirs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.writing import write_artifact
from slotgraph.executor.tables.rows import ArrayRows
from slotgraph.graph import builder as sg
from slotgraph.graph.ir import Op
from slotgraph.graph.program import Program, program_guard
from slotgraph.models.inputs import CALIBRATION, calibrated

_EPSILON = 1e-7


def _names(member: Artifact, number: int) -> dict[str, str]:
    """Returns new names for a member's values. The first keeps its weights', so `init_from` finds them."""
    kept = {op.output for op in member.graph.of_kind("feed", *([] if number else ["parameter", "table"]))}
    return {
        name: name if name in kept and not name.startswith(CALIBRATION) else f"member_{number}.{name}"
        for name in member.graph.types
    }


def write_ensemble(folders: Sequence[Path], out: Path) -> None:
    """The models must have the same features and outputs. The ensemble takes the first one's notes."""
    members = [Artifact.open(folder) for folder in folders]
    ops, arrays, scores = dict[tuple[str, ...], Op](), dict(members[0].arrays), []
    for number, member in enumerate(members):
        names = _names(member, number)
        for op in member.graph.ops:
            inputs, outputs = (tuple(names[name] for name in side) for side in (op.inputs, op.outputs))
            ops.setdefault(outputs, replace(op, inputs=inputs, outputs=outputs))
        for name, rows in member.arrays.items():
            if (owner := name if name in names else name.rpartition("@")[0]) in names:
                arrays[names[owner] + name.removeprefix(owner)] = rows
        scores.append([names[name] for name in member.fetches])
    program = Program.from_graph(replace(members[0].graph, ops=tuple(ops.values()), results=()))
    results = []
    with program_guard(program, Program()):
        for name, *own in zip(members[0].output_names, *scores, strict=True):
            mean = sum(map(program.var, own[1:]), program.var(own[0])) / len(own)
            if CALIBRATION + name in members[0].arrays:  # so that it can be calibrated again, as a whole
                chance = sg.clip(mean, _EPSILON**4, 1 - _EPSILON)
                mean = calibrated(sg.log(chance) - sg.log1p(-chance), name)
                arrays[CALIBRATION + name] = ArrayRows(np.array([1, 0], np.float32))
            results.append(mean.name)
    graph = replace(program.graph, results=tuple(results))
    write_artifact(
        out, graph, [op.output for op in graph.of_kind("feed")], arrays, members[0].data, precision="fp32"
    )
