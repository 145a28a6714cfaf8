"""The text form: one op a line, with its types and the line that declared it."""

from pathlib import PurePath

from slotgraph.graph.ir import Graph, Op

_MOST_SHOWN = 8


def _listed(items: list[str], full: bool) -> str:
    if not full and len(items) > _MOST_SHOWN:
        items = [*items[: _MOST_SHOWN - 2], f"... {len(items) - _MOST_SHOWN + 1} more", items[-1]]
    return ", ".join(items)


def _attribute(value: object, full: bool) -> str:
    if isinstance(value, tuple):
        return f"[{_listed([_attribute(item, full) for item in value], full)}]"
    return repr(value)


def format_op(op: Op, *, sources: bool = True, full: bool = True) -> str:
    outputs = _listed([f"%{name}: {type}" for name, type in zip(op.outputs, op.types, strict=False)], full)
    arguments = [_listed([f"%{name}" for name in op.inputs], full)] if op.inputs else []
    arguments += [
        f"{name}={_attribute(value, full)}"
        for name, value in op.attrs.items()
        # The output's type already shows a declaration's shape, dtype and sequence.
        if value is not None and not (outputs and name in ("shape", "dtype", "sequence"))
    ]
    text = f"{outputs}{' = ' if outputs else ''}{op.kind}({', '.join(arguments)})"
    if op.stage:
        text += f" in stage {op.stage.number} on device {op.stage.device}"
    return f"{text}  # {PurePath(op.source.file).name}:{op.source.line}" if sources and op.source else text


def format_graph(graph: Graph, *, sources: bool = True, full: bool = True) -> str:
    """Returns the graph as text. `full=False` shortens long lists of operands."""
    lines = [format_op(op, sources=sources, full=full) for op in graph.ops]
    if graph.results:
        lines.append("return " + ", ".join(f"%{name}" for name in graph.results))
    return "\n".join([f"program(seed={graph.seed}) {{", *(f"  {line}" for line in lines), "}"])
