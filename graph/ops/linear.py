"""Matrix products, and the layers made of them."""

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import define, expect, expect_float
from slotgraph.graph.ops import elementwise
from slotgraph.graph.types import BATCH, TensorType


def _matmul_type(x: TensorType, y: TensorType) -> TensorType:
    expect_float(x, y)
    expect(len(x.shape) >= 2 and len(y.shape) >= 2, "both operands need at least two axes")
    expect(y.shape[-2] != BATCH, "it cannot contract the batch axis")
    expect(x.shape[-1] == y.shape[-2], f"the inner sizes {x.shape[-1]} and {y.shape[-2]} differ")
    rows, columns = x.with_shape((*x.shape[:-1], 1)), y.with_shape((*y.shape[:-2], 1, y.shape[-1]))
    return elementwise.broadcast(rows, columns, dtype="float32")


@define("matmul", _matmul_type)
def _matmul(backend: Backend, x: Array, y: Array) -> Array:
    return backend.xp.matmul(x, y)


def _layer_type(x: TensorType, weight: TensorType, *bias: TensorType, relu: bool) -> TensorType:
    result = _matmul_type(x, weight)
    expect(len(weight.shape) == 2 and bias in ((), (TensorType(result.shape[-1:]),)), "it is not a layer")
    return result


@define("layer", _layer_type)
def _layer(backend: Backend, x: Array, weight: Array, bias: Array | None = None, *, relu: bool) -> Array:
    """Computes a fused fully connected layer, which the passes make from `fc`."""
    y = backend.xp.matmul(x, weight)
    y = y if bias is None else y + bias
    return backend.xp.where(y <= 0, 0, y) if relu else y
