"""The inner loops of a step, behind one interface. cpu.py and xla.py implement it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.layout.halving import Halving
from slotgraph.graph.rules import Rule
from slotgraph.graph.smoothing import Smoothing
from slotgraph.graph.types import TensorType


class Bags(NamedTuple):
    """Bag b holds `rows[offsets[b]:offsets[b + 1]]`, each with its weight."""

    rows: Array
    offsets: Array
    weights: Array | None
    is_one_id_each: bool = False  # so that the offsets needn't be read


class RowTerms(NamedTuple):
    """What the gradients of the touched rows, which `unique_rows` counts, are summed from.

    A pull gives bags of positions among those rows, and its cotangent for each part, or None.
    """

    pulls: Sequence[tuple[Bags, Sequence[Array | None]]]
    unique_rows: Array
    capacity: int
    widths: Sequence[int]


class RowGradients(NamedTuple):
    """The gradients of a group's unique rows, or the terms to sum them from."""

    rows: Array | RowTerms
    squares: Array  # summed, for each part


class RuleAtStep(NamedTuple):
    """A rule with the numbers that it has in this step."""

    rule: Rule
    gradient_scale: Array | float
    l2: float
    coefficients: tuple[Array | float, ...]


class CatchUp(NamedTuple):
    """The decay and averaging that a table's rows make up for before they are updated."""

    smoothing: Smoothing
    now: Array  # the steps so far, this one among them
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


class Kernels(Protocol):
    """The operations of a step that a back end may implement in its own way."""

    accelerated: bool  # they run on a GPU or the like

    def stored(self, x: Array) -> Array:
        """The same value, kept out of its readers' loops where XLA would fuse it badly."""

    def reserve(self, shape: tuple[int, int]) -> Array:
        """A table with unspecified contents."""

    def unpack(self, packed: Array, at: Array, starts: Sequence[int], shapes: Sequence[Any]) -> list[Array]:
        """Arrays of these shapes and 4-byte types, whose bits lie in `packed[at]` from each start on."""

    def pull(
        self,
        table: Array,
        bags: Bags,
        count: Array,
        columns: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
    ) -> list[Array]:
        """Each bag's weighted sum, as [rows, bags per row, width] from each column on.

        Rows from `count` on repeat the first.
        """

    def decays(self, table: Array, rows: Array, stamp_column: int, smoothing: Smoothing, now: Array) -> Array:
        """What is left of each of these rows' stored weights after `now` steps."""

    def row_gradients(self, terms: RowTerms, *, squared: bool = True) -> tuple[Array, Array]:
        """The touched rows' gradients, then unspecified rows; and if asked, each part's sum of squares."""

    def gradients_to_push(self, terms: RowTerms) -> RowGradients:
        """The sums may be left to `push`, and the squares only tell whether the true ones are finite."""

    def push(
        self,
        table: Array,
        unique_rows: Array,
        count: Array,
        gradients: Array | RowTerms,
        parts: Sequence[PartUpdate],
        reads: Sequence[Array],
    ) -> Array:
        """The table with its first `count` touched rows updated in place, once all `reads` of it are done."""

    def widen(self, table: Array, rows: Array, count: Array, halving: Halving) -> Array:
        """A float32 copy of these rows of a bfloat16 table. Those from `count` on are unspecified."""

    def narrow(
        self, table: Array, rows: Array, count: Array, values: Array, step: Array, halving: Halving
    ) -> Array:
        """The table with the first `count` of such a copy's rows written back in place."""

    def fused(self, ops: Sequence[Op], graph: Graph) -> Sequence[Op]:
        """A step's dense ops, some of which may be joined into ones that only `evaluate` knows."""

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], operands: Sequence[Array], count: Array | None
    ) -> list[Array] | None:
        """An op's differentiable outputs, of which `count` rows are real; or None to leave it to XLA."""

    def take_items(self, x: Array, positions: Array) -> Array:
        """A matrix's rows at these positions. A negative one gives zeros."""

    def combine_items(self, x: Array, positions: Array, count: int, *, largest: bool) -> Array:
        """For each position up to `count`, the sum or the largest of the rows that have it."""

    def moments(self, x: Array) -> tuple[Array, Array] | None:
        """Differentiable sums of `x` and `x * x` over the middle of three axes, or None."""

    def attend(self, *operands: Array) -> tuple[Array, Array]:
        """As attending.py's `Attend`."""

    def attention(self, query: Array, key: Array, value: Array, offsets: Array, window: int) -> Array | None:
        """Differentiable causal attention among each example's items; or None, as for `evaluate`."""

    def sums_of_squares(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """One for each array."""

    def update_dense(self, updates: Sequence[DenseUpdate], all_finite: Array) -> list[Array]:
        """Every update's new state, end to end; the old state unless `all_finite`."""
