"""Base classes for `pipe_command` scripts. A script starts for every file, so imports are kept minimal."""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from slotgraph.graph.errors import DataError


class MultiSlotDataGenerator:
    """Turns raw lines into MultiSlot text. Define `generate_sample`, then call `run_from_stdin`.

    A sample is `[(slot name, values), ...]` or a dict, with the slots in the order of `use_var`.
    """

    _batch_size = 32
    _names: list[str] | None = None

    def generate_sample(self, line: str | None) -> Any:
        """Returns one line's samples, as an iterable or a function that returns one. None is no sample."""
        raise NotImplementedError(f"{type(self).__name__} must define generate_sample(self, line)")

    def generate_batch(self, samples: list[Any]) -> Any:
        """Returns the samples of one batch, in the form that `generate_sample` does.

        Override it to rework samples in batches, whose size `set_batch` sets.
        """
        return samples

    def set_batch(self, batch_size: int) -> None:
        if batch_size < 1:
            raise DataError(f"batch_size must be at least 1, not {batch_size}")
        self._batch_size = batch_size

    def run_from_stdin(self) -> None:
        """Prints the samples of each line of standard input.

        Lines keep their newline, CRLF becomes a newline, and blank lines are skipped.
        """
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8", errors="strict", newline=None)
        self._print(self._samples_of_lines(sys.stdin))

    def run_from_memory(self) -> None:
        """Prints the samples of `generate_sample(None)`."""
        self._print(_samples(self.generate_sample(None)))

    def _samples_of_lines(self, lines: Iterable[str]) -> Iterator[Any]:
        for number, line in enumerate(lines, 1):
            # Tabs alone are an example whose fields are all empty.
            if line.strip(" \n"):
                try:
                    yield from _samples(self.generate_sample(line))
                except Exception as error:
                    error.add_note(f"while reading line {number}: {line[:200].rstrip()!r}")
                    raise

    def _print(self, samples: Iterator[Any]) -> None:
        while batch := list(itertools.islice(samples, self._batch_size)):
            sys.stdout.write("".join(map(self._line, _samples(self.generate_batch(batch)))))
        sys.stdout.flush()

    def _line(self, sample: list[tuple[str, list[Any]]]) -> str:
        names = [name for name, _ in sample]
        self._names = self._names or names
        if names != self._names:
            raise DataError(f"a sample has the slots {names}, but the first had {self._names}")
        parts = []
        for name, values in sample:
            text = " ".join(map(str, values))
            if len(text.split()) != len(values) or "\n" in text:
                raise DataError(f"slot {name!r} has a value that is empty or holds a space: {values!r}")
            parts.append(f"{len(values)} {text}" if values else "0")
        return " ".join(parts) + "\n"


class MultiSlotStringDataGenerator(MultiSlotDataGenerator):
    """A data generator for values that are still text, which saves converting them to numbers and back."""


def _samples(given: Any) -> Iterator[list[tuple[str, list[Any]]]]:
    """Yields a copy of each sample, because samples are held for a batch and a reader may reuse its lists."""
    for sample in (given() if callable(given) else given) or ():
        if sample is not None:
            try:
                slots = sample.items() if isinstance(sample, dict) else sample
                yield [
                    (name, [values] if isinstance(values, str) else list(values)) for name, values in slots
                ]
            except (TypeError, ValueError):
                raise DataError(
                    f"a sample is [(slot name, list of values), ...], unlike {sample!r}"
                ) from None
