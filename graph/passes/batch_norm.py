"""Folds a test clone's batch norms into the weights around them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.types import TensorType
from slotgraph.graph.verifier import verify

Read = Callable[[str], np.ndarray]


class _Folder:
    """Rewrites one graph's batch norms and the weights that absorb them."""

    def __init__(self, graph: Graph, read: Read) -> None:
        self._graph, self._read = graph, read
        self.weights: dict[str, np.ndarray] = {}
        self.replaced: dict[Op, list[Op]] = {}
        self._readers: dict[str, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for name in op.inputs:
                self._readers[name].append(op)

    def _value(self, name: str) -> np.ndarray:
        # A shared layer's later uses read the statistics through its earlier ones.
        while (op := self._graph.producers[name]).kind == "batch_norm":
            name = op.inputs[op.outputs.index(name)]
        return self._read(name).astype(np.float64)

    def _is_private(self, name: str) -> bool:
        return len(self._readers[name]) == 1 and name not in self._graph.results

    def _operand(self, op: Op, kind: str, rank: int, width: int) -> np.ndarray | None:
        """Returns the op's weight, or None unless the op and its weight have this kind, rank and width."""
        if op.kind != kind or op in self.replaced:
            return None
        weight = self._graph.producers[op.inputs[1]]
        shape = weight.type.shape
        fits = weight.kind == "parameter" and len(shape) == rank and shape[-1] == width
        return self._value(weight.output) if fits else None

    def _fresh(self, name: str) -> str:
        while name in self._graph.types:
            name += "_"
        return name

    def _parameter(self, name: str, value: np.ndarray, origin: Op) -> Op:
        name = self._fresh(name)
        self.weights[name] = value.astype(np.float32)
        attrs = {"shape": value.shape, "learning_rate": 1.0, "regularizer": None, "trainable": False}
        return Op("parameter", (), (name,), (TensorType(value.shape),), attrs, origin.source)

    def _chain(self, norm: Op, x: str, last: Op, steps: Sequence[tuple[str, str, np.ndarray]]) -> list[Op]:
        """Returns ops that apply each step's weight to `x` in turn.

        The final op takes over `last`'s output.
        """
        ops = []
        for number, (kind, role, value) in enumerate(steps, 1):
            weight = self._parameter(f"{norm.output}.folded_{role}", value, norm)
            output = last.output if number == len(steps) else self._fresh(f"{norm.output}.{kind}")
            ops += [weight, Op(kind, (x, weight.output), (output,), (last.type,), source=norm.source)]
            x = output
        return ops

    def fold(self, norm: Op) -> None:
        """Rewrites a batch norm as `(x - mean) * scale + shift`, and merges it with its neighbours."""
        x, last, width = norm.inputs[0], norm, norm.type.shape[-1]
        mean, variance = map(self._value, norm.inputs[1:])
        scale, shift = 1 / np.sqrt(variance + norm.attrs["epsilon"]), np.zeros(width)
        for kind in ("multiply", "add"):
            after = self._readers[last.output][0] if self._is_private(last.output) else None
            if after and (value := self._operand(after, kind, 1, width)) is not None:
                scale, shift = (scale * value, shift) if kind == "multiply" else (scale, value)
                last = after
        steps = [("subtract", "mean", mean), ("multiply", "scale", scale), ("add", "shift", shift)]
        product = self._graph.producers[x]
        if self._is_private(x) and (bias := self._operand(product, "add", 1, width)) is not None:
            product, mean = self._graph.producers[product.inputs[0]], mean - bias
        matrix = self._operand(product, "matmul", 2, width)
        if matrix is not None and self._is_private(product.output):
            x = product.inputs[0]
            steps = [("matmul", "w", matrix * scale), ("add", "b", shift - mean * scale)]
        statistics = zip(norm.inputs[1:], norm.outputs[1:], norm.types[1:], strict=True)
        self.replaced[norm] = [Op("identity", (given,), (name,), (type,)) for given, name, type in statistics]
        self.replaced[last] = self.replaced.get(last, []) + self._chain(norm, x, last, steps)
        # Drop any scaling op between `norm` and `last`, since nothing reads it any more.
        for reader in self._readers[norm.output] if last is not norm else ():
            self.replaced.setdefault(reader, [])


def fold_batch_norm(graph: Graph, read: Read) -> tuple[Graph, dict[str, np.ndarray]]:
    """Returns the graph without batch norm, and its new weights.

    The weights have new names, so no existing name changes its value. After a linear layer that nothing else
    reads, a batch norm leaves no op at all.
    """
    folder = _Folder(graph, read)
    for op in graph.of_kind("batch_norm"):
        folder.fold(op)
    ops = tuple(new for op in graph.ops for new in folder.replaced.get(op, [op]))
    feeds = tuple(op.output for op in graph.of_kind("feed"))  # feeds stay, even if nothing reads them
    folded = replace(prune(replace(graph, ops=ops, results=graph.results + feeds)), results=graph.results)
    verify(folded)
    return folded, {name: value for name, value in folder.weights.items() if name in folded.types}
