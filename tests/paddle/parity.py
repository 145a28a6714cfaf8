"""Compares each op, layer, initializer, optimizer and schedule that has a name of Paddle's with Paddle.

It also compares their defaults. One that differs must be listed in docs/paddle.md.
"""

import importlib
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tests.paddle.cases import (
    FEED,
    LENGTHS,
    MATRIX,
    NOT_COMPUTED,
    OPS,
    OPTIMIZERS,
    RANDOM,
    WITH_STATISTICS,
    Case,
    given,
)

PAGE = Path(__file__).parents[2] / "docs/paddle.md"
Results = dict[str, Any]


class Library:
    """One library's names, and the inputs of the case that is being built."""

    modules: tuple[str, ...]  # a name is the first one's that has it
    graphs: Any  # the module that has Program, data and gradients
    unreduced: dict[str, str]

    def __getattr__(self, name: str) -> Any:
        for module in map(importlib.import_module, self.modules):
            if callable(getattr(module, name, None)):
                return getattr(module, name)
        raise AttributeError(name)

    def defaults(self, name: str) -> dict[str, Any] | None:
        try:
            parameters = inspect.signature(getattr(self, name)).parameters.values()
        except AttributeError:
            return None
        except (TypeError, ValueError):
            return {}
        return {
            each.name: each.default
            for each in parameters
            if isinstance(each.default, int | float | str | None)
        }

    def run(
        self, build: Callable[[], tuple[list[Any], Any]], steps: int = 1, then_test: bool = False
    ) -> list[Any]:
        """`build` gives the fetches, and an optimizer of the sum of the first, or None."""
        main, startup = self.graphs.Program(), self.graphs.Program()
        with self.graphs.program_guard(main, startup), self.graphs.scope_guard(self.graphs.Scope()):
            for name, value in FEED.items():
                variable = self.graphs.data(
                    name, [-1, *value.shape[1:]], value.dtype.name, int(name == "items")
                )
                setattr(self, name, variable)
            self.differentiable(self.x, self.items)
            fetches, optimizer = build()
            test = main.clone(for_test=True)
            if optimizer:
                optimizer.minimize(self.sum(fetches[0]))
            executor, feed, found = self.Executor(), FEED | {"items": self.ragged(FEED["items"])}, []
            executor.run(startup)
            for program in [main] * steps + [test] * then_test:
                found += self.fetched(executor, program, feed, fetches)
                self.stepped(optimizer)
            return found

    def op(self, case: Case) -> list[Any]:
        def build() -> tuple[list[Any], None]:
            if not str((value := case(self)).dtype).endswith("32"):
                return [value], None
            # Both inputs reach the loss, as Paddle gives no gradient for one that doesn't.
            loss = self.sum(self.tanh(value * 0.3 + 0.1)) + self.sum(self.x) + self.sum(self.items)
            return [value, *self.graphs.gradients(loss, [self.x, self.items])], None

        return self.run(build)

    def trained(self, case: Case) -> list[Any]:
        def build() -> tuple[list[Any], Any]:
            rows = self.reshape(self.embedding(self.ids, [4, 4], param_attr=given(self, MATRIX)), [-1, 4])
            return [
                self.tanh(self.fc(rows + self.x[:, 0], 4, weight_attr=given(self, MATRIX.T * 0.3)))
            ], case(self)

        return self.run(build, 10)

    def quantiles(self, case: Case) -> list[Any]:
        (values,) = self.run(lambda: ([case(self) * 1.0], None))
        return [np.quantile(values, np.linspace(0.002, 0.998, 21))]

    def drawn(self, initializer: Any, shape: list[int]) -> Any:
        return self.create_parameter(shape, "float32", default_initializer=initializer)

    def results(self) -> Results:
        found = {name: self.op(case) for name, case in OPS.items()}
        for name, case in WITH_STATISTICS.items():
            found[name] = self.run(lambda case=case: ([case(self)], None), 3, then_test=True)
        found |= {name: self.trained(case) for name, case in OPTIMIZERS.items()}
        found |= {name: self.quantiles(case) for name, case in RANDOM.items()}
        return found | {"data_norm": self.normalized_twice()}


class Ours(Library):
    """slotgraph."""

    modules = tuple(f"slotgraph{each}" for each in ("", ".nn", ".initializer", ".optimizer"))

    def __init__(self) -> None:
        self.graphs, self.unreduced = importlib.import_module("slotgraph"), {}

    def names(self) -> list[str]:
        return [name for module in self.modules for name in importlib.import_module(module).__all__]

    def ragged(self, items: np.ndarray) -> Any:
        return self.Ragged.from_lengths(items, LENGTHS)

    def fetched(self, executor: Any, program: Any, feed: Any, fetches: list[Any]) -> list[Any]:
        return [getattr(each, "values", each) for each in executor.run(program, feed, fetches)]

    def differentiable(self, *inputs: Any) -> None:
        """Every float is."""

    def stepped(self, optimizer: Any) -> None:
        """A schedule advances by itself."""

    def positions(self, values: list[int]) -> Any:
        return values

    def padded(self, items: Any, length: int) -> Any:
        return self.sequence_pad(items, length)

    def warmed(self, schedule: Any, steps: int, start: float, end: float) -> Any:
        return self.LinearWarmup(schedule, steps, start_lr=start)

    def normalized_twice(self) -> list[Any]:
        return self.run(lambda: ([self.data_norm(self.x[:, 0] * 90 + 50, summary_decay_rate=1.0)], None), 2)


class Paddle(Library):
    """PaddlePaddle's static graph."""

    modules = tuple(
        f"paddle{each}"
        for each in (
            ".static.nn",
            "",
            ".nn.functional",
            ".nn",
            ".nn.initializer",
            ".optimizer",
            ".optimizer.lr",
            ".regularizer",
            ".static",
        )
    )

    def __init__(self) -> None:
        self.paddle = importlib.import_module("paddle")
        self.paddle.enable_static()
        self.graphs, self.unreduced = self.paddle.static, {"reduction": "none"}
        self.top_k, self.prelu = self.paddle.topk, self.paddle.nn.functional.prelu
        self.continuous_value_model = self.paddle.static.nn.common.continuous_value_model

    def ragged(self, items: np.ndarray) -> Any:
        return self.paddle.base.create_lod_tensor(items, [LENGTHS], self.paddle.CPUPlace())

    def fetched(self, executor: Any, program: Any, feed: Any, fetches: list[Any]) -> list[Any]:
        return list(map(np.array, executor.run(program, feed, fetches, return_numpy=False)))

    def differentiable(self, *inputs: Any) -> None:
        for each in inputs:
            each.stop_gradient = False

    def stepped(self, optimizer: Any) -> None:
        if hasattr(schedule := getattr(optimizer, "_learning_rate", None), "step"):
            schedule.step()

    def positions(self, values: list[int]) -> Any:
        return self.paddle.assign(np.array(values))

    def padded(self, items: Any, length: int) -> Any:
        return self.sequence_pad(items, self.paddle.zeros([1]), length)[0]

    def warmed(self, schedule: Any, steps: int, start: float, end: float) -> Any:
        return self.LinearWarmup(schedule, steps, start, end)

    def normalized_twice(self) -> list[Any]:
        """It gives a step's sums as their gradients, for a parameter server to add.

        A rate of -1 does that.
        """
        return self.run(lambda: ([self.data_norm(self.x[:, 0] * 90 + 50)], self.SGD(-1.0)), 2)


def _agree(ours: list[Any], theirs: list[Any], is_random: bool) -> bool:
    pairs = [(np.asarray(a, float), np.asarray(b, float)) for a, b in zip(ours, theirs, strict=True)]
    # Of a quantile, some four standard errors; otherwise float32's rounding.
    share = 0.05 if is_random else 1e-5
    return all(a.shape == b.shape and np.abs(a - b).max() <= share * np.abs(b).max() for a, b in pairs)


def problems(ours: Ours, theirs: Results) -> list[str]:
    results, lines = ours.results(), PAGE.read_text().splitlines()
    found = [
        f"{name} differs"
        for name in results
        if not _agree(results[name], theirs["results"][name], name in RANDOM)
    ]
    shared = {name: defaults for name, defaults in theirs["defaults"].items() if defaults is not None}
    compared = {name.partition(" ")[0] for name in results}
    found += [f"{name} has no case" for name in sorted(set(shared) - compared - NOT_COMPUTED)]
    for name in sorted(compared):
        for key, default in (ours.defaults(name) or {}).items():
            is_listed = any(f"`{name}`" in line and f"`{key}" in line for line in lines)
            if (paddles := shared[name].get(key, default)) != default and not is_listed:
                found.append(
                    f"{name}'s {key} is {default!r}, not {paddles!r}, and {PAGE.name} doesn't say so"
                )
    print(f"{len(results)} cases of {len(compared)} names")
    return found


def answer(file: Path) -> None:
    """Runs in Paddle's environment. It replaces the names in the file with Paddle's results for them."""
    paddle, names = Paddle(), json.loads(file.read_text())
    found = {"results": paddle.results(), "defaults": {name: paddle.defaults(name) for name in names}}
    file.write_text(json.dumps(found, default=np.ndarray.tolist))


if __name__ == "__main__":
    answer(Path(sys.argv[1]))
