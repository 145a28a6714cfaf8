"""Feeds and constants."""

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import Role, declare, define, expect
from slotgraph.graph.specs import ArrayData
from slotgraph.graph.types import BATCH, TensorType


def _feed_type(*, shape: tuple[int, ...], dtype: str, sequence: str | None) -> TensorType:
    expect(shape[:1] == (BATCH,), f"a feed's shape starts with -1, the batch axis, unlike {list(shape)}")
    return TensorType(shape, dtype, sequence)


declare("feed", _feed_type, role=Role.INPUT)


@define("constant", lambda *, value: TensorType(value.shape, value.dtype))
def _constant(backend: Backend, *, value: ArrayData) -> Array:
    return backend.literal(value.array())
