"""Builds embedding layers over fixed and growing tables."""

from collections.abc import Sequence
from typing import Any

from slotgraph.graph.analysis import feed_derived, step_derived
from slotgraph.graph.builder.elementwise import equal, where
from slotgraph.graph.builder.losses import binary_label
from slotgraph.graph.builder.selection import gather
from slotgraph.graph.builder.state import Attr, as_param_attr, check_float32, layer_name, make_parameter
from slotgraph.graph.growth import Entry, Growth, Retention
from slotgraph.graph.initializers import Uniform
from slotgraph.graph.program import Program, Variable, apply, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.specs import plain

_SMALL = Uniform(-0.01, 0.01)


def embedding(
    input: Variable,
    size: Sequence[int],
    *,
    padding_idx: int | None = None,
    param_attr: Attr = None,
    is_sparse: bool = True,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    """Looks ids up in a table of `size=[rows, width]`. A last axis of size 1 in the ids is dropped.

    `padding_idx` (negative counts from the end) gives zeros and is never trained. Any other id outside
    the table is an error. Rows start uniform in ±0.01. With `is_sparse=False` the table is a dense
    parameter, so every step updates all of it.

    Ids may be constants or come from `sample_ids`, with no batch axis. Those that the model computes, as
    `top_k` does, cost a forward pass of their own before each step.
    """
    check_float32("embedding", dtype)
    program = _program_of_ids("embedding", input) if is_sparse else program_of(*variables("embedding", input))
    if not isinstance(size, Sequence) or len(size) != 2:
        fail(f"embedding: size is [rows, width], not {size!r}")
    name = layer_name(program, "embedding", name)
    table = make_parameter(
        program, "table" if is_sparse else "parameter", size, param_attr, f"{name}.w", _SMALL
    )
    if padding_idx is not None and -size[0] <= padding_idx < 0:
        padding_idx += size[0]
    if is_sparse:
        return apply("embedding", table, input, padding_idx=padding_idx)
    vectors = gather(table, input)
    if padding_idx is None:
        return vectors
    return where(equal(input, padding_idx).reshape([*vectors.shape[:-1], 1]), 0.0, vectors)


def _program_of_ids(layer: str, ids: Variable, click: Variable | None = None) -> Program:
    program = program_of(*variables(layer, ids, *([] if click is None else [click])))
    if not ids.type.batched and ids.name not in step_derived(program.graph):
        fail(
            f"{layer}: {ids.name!r} has no batch axis, so it must come from constants and sample_ids() alone"
        )
    if click is not None and click.op.kind != "feed" and click.name not in feed_derived(program.graph):
        fail(f"{layer}: {click.name!r} is counted before the step, so it must come from the feeds alone")
    return program


def sparse_embedding(
    input: Variable,
    dim: int | None = None,
    *,
    size: Sequence[int] | None = None,
    padding_idx: int | None = None,
    entry: Entry = None,
    retention: Retention | None = None,
    click: Variable | None = None,
    param_attr: Attr = None,
    name: str | None = None,
) -> Variable:
    """Looks ids up in a growing table: any 64-bit id gets a row of its own when training first sees it.

    An id without a row gives zeros. `entry` keeps rare ids out, and `retention` says which rows are dropped,
    by how often they were shown and, if the label is given as `click`, clicked. Paddle's `size=[rows, dim]`
    may be given instead of `dim`; as in Paddle, `rows` sets no limit.
    """
    if size is not None:
        if dim is not None or not isinstance(size, Sequence) or len(size) != 2:
            fail(f"sparse_embedding: give either dim or size=[rows, dim], not {dim!r} and {size!r}")
        dim = size[1]
    program = _program_of_ids("sparse_embedding", input, click)
    if dim is None or not isinstance(plain(dim), int):
        fail(f"sparse_embedding: dim is the width of a row, not {dim!r}; the table needs no number of rows")
    attr, name = as_param_attr(param_attr), f"{layer_name(program, 'embedding', name)}.w"
    growth = Growth(attr.initializer or _SMALL, entry, retention or Retention())
    table = make_parameter(program, "table", [0, dim], attr, name, _SMALL, growth=growth)
    for trait, given in (("entry", entry), ("retention", retention)):
        if given is not None and given != (first := getattr(table.op.attrs["growth"], trait)):
            fail(
                f"the shared table {table.name!r} has {trait}={given} here, but {first} at {table.op.source}"
            )
    counted = [op.inputs[1] for op in program.graph.of_kind("count_clicks") if op.inputs[0] == table.name]
    if click is not None and not counted:
        program.append("count_clicks", [table, binary_label("sparse_embedding", click, click)])
    elif click is not None and click.name not in program.graph.ancestors(counted):
        fail(f"the shared table {table.name!r} already counts another label than {click.name!r}")
    return apply("embedding", table, input, padding_idx=padding_idx)
