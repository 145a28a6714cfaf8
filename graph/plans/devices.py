"""Divides a cluster's devices among the stages of a pipeline.

A program without stages counts as one stage.
"""

from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import HOST, Graph
from slotgraph.graph.printer import format_op


def pipeline_length(graph: Graph, *, host_apart: bool) -> int:
    """Counts the devices that one copy of the pipeline needs.

    On CPUs, the host's stages take the last one.
    """
    devices = {op.stage.device for op in graph.ops if op.stage}
    numbered = max((device + 1 for device in devices if isinstance(device, int)), default=0)
    return max(numbered + (HOST in devices and not host_apart), 1)


def replicas(graph: Graph, devices: int, *, host_apart: bool) -> int:
    length = pipeline_length(graph, host_apart=host_apart)
    if devices % length == 0:
        return devices // length
    first = {op.stage.device: op for op in reversed(graph.ops) if op.stage and op.inputs}
    listed = "".join(f"\n  {format_op(op, full=False)}" for op in reversed(first.values()))
    raise ProgramError(
        f"the pipeline takes {length} devices, or a multiple for replicas, and the executor has {devices}. "
        f"The first op on each is{listed}"
    )
