"""Reports which of a benchmark's targets are met."""

from collections.abc import Iterator

Checks = Iterator[tuple[str, bool]]  # each figure, and whether it meets its target


def all_met(checks: Checks) -> bool:
    """Prints each check as it comes."""
    are_met = []
    for line, holds in checks:
        print(f"{'met' if holds else 'MISSED'}: {line}", flush=True)
        are_met.append(holds)
    return all(are_met)
