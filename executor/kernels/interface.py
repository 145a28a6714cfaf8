"""The kernels that a step calls, and their operands."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax

from slotgraph.graph.rules import Rule


class Bags(NamedTuple):
    """Bag b holds `rows[offsets[b]:offsets[b + 1]]`, each with its weight."""

    rows: jax.Array
    offsets: jax.Array
    weights: jax.Array | None


class RowTerms(NamedTuple):
    """What the gradients of the touched rows, which `unique_rows` counts, are summed from.

    A pull gives bags of positions among those rows, and its cotangent for each part, or None.
    """

    pulls: Sequence[tuple[Bags, Sequence[jax.Array | None]]]
    unique_rows: jax.Array
    capacity: int
    widths: Sequence[int]


class RowGradients(NamedTuple):
    rows: jax.Array | RowTerms
    squares: jax.Array  # summed, for each part


class RuleAtStep(NamedTuple):
    """A rule with the numbers that it has in this step."""

    rule: Rule
    gradient_scale: jax.Array | float
    l2: float
    coefficients: tuple[jax.Array | float, ...]


class PartUpdate(NamedTuple):
    """How one table's columns in a group are updated."""

    how: RuleAtStep
    column: int
    width: int
    gradient_column: int
    slot_columns: tuple[int, ...]


class DenseUpdate(NamedTuple):
    how: RuleAtStep
    gradient: jax.Array
    state: Sequence[jax.Array]  # the weight, then its slots


class Kernels(Protocol):
    def reserve(self, shape: tuple[int, int]) -> jax.Array:
        """A table with unspecified contents."""

    def unpack(
        self, packed: jax.Array, at: jax.Array, starts: Sequence[int], shapes: Sequence[jax.ShapeDtypeStruct]
    ) -> list[jax.Array]:
        """Arrays of these shapes and 4-byte types, whose bits lie in `packed[at]` from each start on."""

    def pull(
        self,
        table: jax.Array,
        bags: Bags,
        count: jax.Array,
        columns: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
    ) -> list[jax.Array]:
        """Each bag's weighted sum, as [rows, bags per row, width] from each column on.

        Rows from `count` on repeat the first.
        """

    def row_gradients(self, terms: RowTerms) -> tuple[jax.Array, jax.Array]:
        """The gradients of the touched rows, then unspecified rows; and each part's sum of squares."""

    def gradients_to_push(self, terms: RowTerms) -> RowGradients:
        """The sums may be left to `push`, and the squares only tell whether the true ones are finite."""

    def push(
        self,
        table: jax.Array,
        unique_rows: jax.Array,
        count: jax.Array,
        gradients: jax.Array | RowTerms,
        parts: Sequence[PartUpdate],
        reads: Sequence[jax.Array],
    ) -> jax.Array:
        """The table with its first `count` touched rows updated in place, once all `reads` of it are done."""

    def layer(self, x: jax.Array, weight: jax.Array, bias: jax.Array | None, relu: bool) -> jax.Array | None:
        """A differentiable `x @ weight + bias`, perhaps rectified; or None to leave it to XLA's own ops."""

    def moments(self, x: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        """Differentiable sums of `x` and `x * x` over the middle of three axes; or None, as for `layer`."""

    def sums_of_squares(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """One for each array."""

    def update_dense(self, updates: Sequence[DenseUpdate], all_finite: jax.Array) -> list[jax.Array]:
        """Every update's new state, end to end; the old state unless `all_finite`."""
