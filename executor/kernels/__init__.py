"""The inner loops of a step, behind one interface. cpu.py and xla.py implement it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.layout.halving import Halving
from slotgraph.graph.rules import Rule
from slotgraph.graph.smoothing import Smoothing
from slotgraph.graph.types import TensorType


class Bags(NamedTuple):
    """The rows of a pooled lookup. Bag b holds `rows[offsets[b]:offsets[b + 1]]`, each with its weight."""

    rows: Array
    offsets: Array
    weights: Array | None
    is_one_id_each: bool = False  # if true, the offsets needn't be read

    def is_real(self) -> Array:
        """Returns which of `rows` are in a bag. The others are padding."""
        return jnp.arange(len(self.rows)) < self.offsets[-1]


class Runs(NamedTuple):
    """Some positions, arranged so that equal ones stand together, and the index that each came from."""

    owners: Array
    order: Array


class RowTerms(NamedTuple):
    """The terms that sum to the gradients of a step's touched rows. `unique_rows` is their number.

    Each pull gives bags of positions among those rows, and its cotangent for each part, or None.
    """

    pulls: Sequence[tuple[Bags, Sequence[Array | None]]]
    unique_rows: Array
    capacity: int
    widths: Sequence[int]
    runs: Runs | None = None  # of all the pulls' positions, one after another, if they are sorted already


class RowGradients(NamedTuple):
    """The gradients of a group's unique rows, or the terms to sum them from."""

    rows: Array | RowTerms
    squares: Array  # each part's sum of squared gradients


class RuleAtStep(NamedTuple):
    """An optimizer's update rule, with its coefficients for this step."""

    rule: Rule
    gradient_scale: Array | float
    l2: float
    coefficients: tuple[Array | float, ...]


class CatchUp(NamedTuple):
    """The decay and averaging that a table's rows have missed, which are applied before their update."""

    smoothing: Smoothing
    now: Array  # the number of steps so far, including this one
    stamp_column: int
    average_column: int | None


class PartUpdate(NamedTuple):
    """How one table's columns in a group are updated."""

    how: RuleAtStep
    column: int
    width: int
    gradient_column: int
    slot_columns: tuple[int, ...]
    catch_up: CatchUp | None = None


class DenseUpdate(NamedTuple):
    """One dense parameter's rule, gradient and state."""

    how: RuleAtStep
    gradient: Array
    state: Sequence[Array]  # the weight, then its slots, then its average if it has a `momentum`
    momentum: float = 0.0


class Repeats(NamedTuple):
    """Says which of a lookup's vectors are equal, since their ids are."""

    positions: Array  # [rows, fields], among the step's unique rows
    distinct: Array  # the number of those


class Layer(NamedTuple):
    """A dense layer, whose input is the concatenation of `parts`."""

    parts: Sequence[Array]
    weight: Array
    bias: Array | None = None
    relu: bool = False
    rounds: bool = False  # whether its products, forward and backward, have bfloat16 operands
    repeats: Sequence[Repeats | None] = ()  # of each part


class Kernels(Protocol):
    """The operations of a step that a back end may implement in its own way."""

    accelerated: bool  # true on a GPU or another accelerator

    def stored(self, x: Array) -> Array:
        """Returns `x`, and keeps XLA from fusing its computation into its readers where that is slow."""

    def reserve(self, shape: tuple[int, int]) -> Array:
        """Allocates a table with unspecified contents."""

    def unpack(self, packed: Array, at: Array, starts: Sequence[int], shapes: Sequence[Any]) -> list[Array]:
        """Returns arrays of these shapes and 4-byte types, read from `packed[at]` at each of the `starts`."""

    def pull(
        self,
        table: Array,
        bags: Bags,
        count: Array,
        columns: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
    ) -> list[Array]:
        """Returns each bag's weighted sum, as [rows, bags per row, width].

        There is one array for each of `columns`, which is where its values start in the table's rows. Rows
        from `count` on are padding, and repeat the first.
        """

    def decays(self, table: Array, rows: Array, stamp_column: int, smoothing: Smoothing, now: Array) -> Array:
        """Returns the factor by which each of these rows' stored weights has decayed at step `now`."""

    def row_gradients(self, terms: RowTerms, *, squared: bool = True) -> tuple[Array, Array]:
        """Returns the touched rows' gradients and, if `squared`, each part's sum of squares.

        Rows after the touched ones are unspecified.
        """

    def gradients_to_push(self, terms: RowTerms) -> RowGradients:
        """Returns row gradients that only `push` will read, so it may leave the summing to `push`.

        Their squares only tell whether the true sums of squares are finite.
        """

    def push(
        self,
        table: Array,
        unique_rows: Array,
        count: Array,
        gradients: Array | RowTerms,
        parts: Sequence[PartUpdate],
        reads: Sequence[Array],
    ) -> Array:
        """Updates the first `count` touched rows in place, once all `reads` are done. Returns the table."""

    def widen(self, table: Array, rows: Array, count: Array, halving: Halving) -> Array:
        """Returns a float32 copy of these rows of a bfloat16 table. Those from `count` on are unspecified."""

    def narrow(
        self, table: Array, rows: Array, count: Array, values: Array, step: Array, halving: Halving
    ) -> Array:
        """Rounds the first `count` rows of `values` into a bfloat16 table, in place. Returns the table."""

    def fused(self, ops: Sequence[Op], graph: Graph) -> Sequence[Op]:
        """Returns a step's dense ops, of which some may be fused into ops that only `evaluate` can run."""

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], operands: Sequence[Array], count: Array | None
    ) -> list[Array] | None:
        """Returns an op's differentiable outputs, or None to leave it to XLA.

        Rows from `count` on are padding.
        """

    def layer(self, layer: Layer, count: Array) -> Array | None:
        """Returns a layer's differentiable output, or None to leave it to XLA."""

    def take_items(self, x: Array, positions: Array) -> Array:
        """Returns a matrix's rows at these positions. A negative position gives zeros."""

    def combine_items(self, x: Array, positions: Array, count: int, *, largest: bool) -> Array:
        """Returns, for each position below `count`, the sum or the maximum of the rows that have it."""

    def moments(self, x: Array) -> tuple[Array, Array] | None:
        """Returns differentiable sums of `x` and `x * x` over axis 1 of 3, or None to leave them to XLA."""

    def attend(self, *operands: Array) -> tuple[Array, Array]:
        """Computes a softmax against shared keys, as `Attend` in attending.py describes."""

    def attention(self, query: Array, key: Array, value: Array, offsets: Array, window: int) -> Array | None:
        """Returns differentiable causal attention among each example's items, or None to leave it to XLA."""

    def sums_of_squares(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Returns each array's sum of squares."""

    def update_dense(self, updates: Sequence[DenseUpdate], all_finite: Array) -> list[Array]:
        """Returns the new state arrays of all updates in one list, or the old ones unless `all_finite`."""
