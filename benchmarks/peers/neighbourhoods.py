"""EASE (Steck, 2019) and item-KNN, which score an item by its weights with those of a user's history."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse


def ease(together: np.ndarray, penalty: float) -> np.ndarray:
    together[np.diag_indices_from(together)] += penalty
    inverse = scipy.linalg.inv(together, overwrite_a=True)
    return inverse / -inverse.diagonal()


def item_knn(together: np.ndarray, neighbours: float) -> np.ndarray:
    norms = np.sqrt(together.diagonal())
    cosines = together / (norms * norms[:, None] + 10)  # shrunk, so that one shared user counts for little
    return cosines * (cosines >= np.partition(cosines, -int(neighbours), 0)[-int(neighbours)])


SETTINGS: dict[Callable[[np.ndarray, float], np.ndarray], tuple[float, ...]] = {
    ease: (30, 100, 300),
    item_knn: (30, 100, 1000),
}


def best_scores(users: np.ndarray, items: np.ndarray, from_end: np.ndarray) -> dict[str, tuple[float, float]]:
    """Returns each model's Recall@10 and NDCG@10 for the users' last items, among those not yet seen."""

    def before(place: int) -> scipy.sparse.csr_array:
        own, shape = from_end > place, (users.max() + 1, items.max() + 1)
        return scipy.sparse.csr_array((np.ones(own.sum(), np.float32), (users[own], items[own])), shape)

    def measured(weights: np.ndarray, place: int) -> tuple[float, float]:
        seen, ranks = before(place), []
        for rows in np.array_split(np.flatnonzero(from_end == place), 20):
            history = seen[users[rows]]
            scores = np.where(history.toarray(), -np.inf, history @ weights)
            ranks.append((scores >= scores[np.arange(len(rows)), items[rows], None]).sum(1))
        rank = np.concatenate(ranks)
        return float(np.mean(rank <= 10)), float(np.mean((rank <= 10) / np.log2(rank + 1)))

    together, found = before(1).T @ before(1), {}
    for model, settings in SETTINGS.items():
        fitted = (np.ascontiguousarray(model(together.toarray(), each)) for each in settings)
        found[model.__name__] = measured(max(fitted, key=lambda weights: measured(weights, 1)[1]), 0)
    return found
