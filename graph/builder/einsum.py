"""Einstein summation, as transposes and matrix products."""

import math
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

from slotgraph.graph.builder import reductions
from slotgraph.graph.builder.shapes import reshape, transpose
from slotgraph.graph.program import Operand, Variable, as_variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import BATCH


class _Term(NamedTuple):
    """A variable, with a letter for each axis."""

    x: Variable
    letters: str

    def only(self, kept: str) -> "_Term":
        """Sums over every axis whose letter is not in `kept`."""
        axes = [at for at, letter in enumerate(self.letters) if letter not in kept]
        left = "".join(letter for letter in self.letters if letter in kept)
        return _Term(reductions.sum(self.x, axes), left) if axes else self

    def ordered(self, letters: str) -> Variable:
        return (
            self.x if letters == self.letters else transpose(self.x, list(map(self.letters.index, letters)))
        )


def _product(x: _Term, y: _Term, kept: str, sizes: dict[str, int]) -> _Term:
    x, y = x.only(kept + y.letters), y.only(kept + x.letters)
    batch = "".join(letter for letter in dict.fromkeys(x.letters + y.letters) if sizes[letter] == BATCH)

    def among(letters: str, inside: str, outside: str) -> str:
        return "".join(each for each in letters if each in inside and each not in outside + batch)

    paired, summed = among(among(x.letters, y.letters, ""), kept, ""), among(x.letters, y.letters, kept)
    rows, columns = among(x.letters, x.letters, y.letters), among(y.letters, y.letters, x.letters)

    def matrices(term: _Term, *groups: str) -> Variable:
        leading = [BATCH] if term.x.type.batched else []
        shape = [math.prod(map(sizes.__getitem__, group)) for group in groups]
        ordered = term.ordered((batch if term.x.type.batched else "") + "".join(groups))
        return reshape(ordered, leading + (shape if paired else shape[1:]))

    product = matrices(x, paired, rows, summed) @ matrices(y, paired, summed, columns)
    letters = batch + paired + rows + columns
    return _Term(reshape(product, [sizes[letter] for letter in letters]), letters)


def _spelled_out(equation: str, operands: Sequence[Variable]) -> tuple[list[str], str]:
    """Returns the letters of each operand and of the result, with any ellipsis replaced by unused letters."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands) or not all(
        re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", each) for each in (*terms, right)
    ):
        fail(
            f"einsum: {equation!r} is not an equation for {len(operands)} operands, "
            "as 'bij,jk->bik' is for two"
        )
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [
        max(len(x.shape) - len(term) + 3, 0) * ("..." in term)
        for term, x in zip(terms, operands, strict=True)
    ]
    spare = spare[: max(hidden)]
    right = (
        right
        if arrow
        else "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    )
    terms = [
        term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    return terms, right.replace("...", spare)


def einsum(equation: str, *operands: Operand) -> Variable:
    """Computes NumPy's `einsum`, from left to right. The batch axis stays first, unless it is summed over."""
    given = [x.astype("float32") for x in as_variables(*operands)]
    (spelled, result), sizes = _spelled_out(equation, given), dict[str, int]()
    terms = list(map(_Term, given, spelled))
    for x, letters in terms:
        if len(set(letters)) != len(x.shape) or len(letters) != len(x.shape):
            fail(f"einsum {equation!r}: {x.name!r} is {x.type}, and needs a different letter for each axis")
        for letter, size in zip(letters, x.shape, strict=True):
            if sizes.setdefault(letter, size) != size:
                fail(
                    f"einsum {equation!r}: {letter!r} is {size} long in {x.name!r}, "
                    f"but {sizes[letter]} before"
                )
    batch = "".join(letter for letter, size in sizes.items() if size == BATCH)
    if len(batch) > 1 or (batch and batch in result[1:]):
        fail(f"einsum {equation!r}: the batch axis has one letter in all operands, and stays first")
    if len(set(result)) != len(result) or not set(result) <= set(sizes):
        fail(f"einsum {equation!r}: the result's letters must be the operands', each at most once")
    total = terms[0]
    for number, term in enumerate(terms[1:], 2):
        total = _product(total, term, batch + result + "".join(spelled[number:]), sizes)
    return total.only(result).ordered(result)
