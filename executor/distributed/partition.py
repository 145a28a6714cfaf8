"""Cutting a range evenly: files among workers, and a batch among workers, devices and micro-batches."""


def even_edges(start: int, stop: int, pieces: int) -> list[int]:
    """The first pieces are the larger ones."""
    size, more = divmod(stop - start, pieces)
    return [start + number * size + min(number, more) for number in range(pieces + 1)]
