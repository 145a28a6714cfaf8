"""Splits a range evenly: files among workers, and a batch among workers, devices and micro-batches."""


def even_edges(start: int, stop: int, pieces: int) -> list[int]:
    """Returns the edges that split a range into nearly equal pieces, with the larger pieces first."""
    size, more = divmod(stop - start, pieces)
    return [start + number * size + min(number, more) for number in range(pieces + 1)]
