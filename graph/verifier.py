"""The rules that every graph obeys: as built, as loaded, and after the passes."""

from collections.abc import Sequence

from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.opdef import Role, expect
from slotgraph.graph.printer import format_op
from slotgraph.graph.registry import definition, infer_types

_TABLE_READERS = ("embedding", "lookup", "gradient", "optimize", "count_clicks")


def check_operands(kind: str, producers: Sequence[Op]) -> None:
    for producer in producers:
        name = producer.output
        expect(definition(producer.kind).role is not Role.REPORT, f"{name!r} can only be fetched")
        expect(
            producer.kind != "table" or kind in _TABLE_READERS,
            f"{name!r} is an embedding table, which only embedding() reads, so that its gradient is sparse",
        )
    if kind == "embedding":
        expect(producers[0].kind == "table", f"{producers[0].output!r} is not an embedding table")
    if kind == "assign":
        expect(producers[0].kind == "state", f"{producers[0].output!r} is not state")


def verify(graph: Graph) -> None:
    """Raises ProgramError, showing the op, unless the graph is well formed."""
    producers: dict[str, Op] = {}
    for op in graph.ops:
        try:
            for name in op.dependencies:
                expect(name in producers, f"{name!r} is used before it is defined")
            for name in op.outputs:
                expect(name not in producers, f"{name!r} is defined twice")
                producers[name] = op
            check_operands(op.kind, [producers[name] for name in op.inputs])
            if (
                types := infer_types(op.kind, [graph.types[name] for name in op.inputs], op.attrs)
            ) != op.types:
                raise ProgramError(f"its operands give {', '.join(map(str, types))}")
        except (ProgramError, TypeError) as error:
            raise ProgramError(f"invalid op: {error}\n  {format_op(op)}") from None
    for name in graph.results:
        expect(name in producers, f"the result {name!r} is never defined")
    losses = {op.inputs[0] for op in graph.of_kind("optimize", "gradient")}
    expect(len(losses) <= 1, f"a program differentiates one loss, not {sorted(losses)}")
