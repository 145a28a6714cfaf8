"""`sasrec` and `two-tower` in PyTorch, on the batches that benchmarks/quality/retrieval.py hands over.

It checks its loss against slotgraph's, prints its fastest configuration, and then times an epoch for each
line that it reads. Histories are padded to their batch's longest. It spends nothing on decay or averaging.
"""

import itertools
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

problem = pickle.loads(Path(sys.argv[1]).read_bytes())
options, first = problem["options"], problem["first"]
weights = {name: torch.tensor(value, requires_grad=True) for name, value in problem["weights"].items()}
chances = torch.tensor(np.sqrt(problem["counts"] + 1), dtype=torch.float32)
offsets = torch.from_numpy(problem["offsets"])
log_q = torch.log(chances / chances.sum() * options["negatives"])
TABLES = ("factors.item", "positions")
Batch = dict[str, torch.Tensor]


def prepared(columns: dict[str, Any]) -> Batch:
    ids, offsets = map(torch.tensor, columns["item_history"])
    lengths = offsets.diff()
    owners = torch.repeat_interleave(lengths)
    places = torch.arange(len(ids)) - offsets[owners]
    batch = {"ids": ids, "offsets": offsets, "places": places, "recency": 1.0 / (lengths[owners] - places)}
    if options["name"] == "two-tower":
        return batch | {"targets": torch.tensor(columns["item"][0])}
    targets, ends = map(torch.tensor, columns["item_next"])
    after = offsets[torch.repeat_interleave(ends.diff())] + torch.tensor(columns["item_next_after"][0])
    return batch | {
        "targets": targets,
        "after": after,
        "is_real": torch.arange(lengths.max()) < lengths[:, None],
        "owners": owners,
    }


def layer(x: torch.Tensor, name: str) -> torch.Tensor:
    return torch.addmm(weights[f"{name}.b"], x, weights[f"{name}.w"])


def normed(x: torch.Tensor, name: str) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[1:], weights[f"{name}.w"], weights[f"{name}.b"])


def sasrec(batch: Batch, dropout: float, sparse: bool) -> torch.Tensor:
    """Computes SASRec's user embeddings.

    Only attention is padded, which is faster than padding every layer.
    """
    x = functional.embedding(batch["ids"], weights["factors.item"], sparse=sparse)
    x = functional.dropout(
        normed(x + functional.embedding(batch["places"], weights["positions"]), "input_norm"), dropout
    )
    at = (batch["owners"], batch["places"])
    shape = (*batch["is_real"].shape, options["heads"], x.shape[1] // options["heads"])
    for name in (f"block_{depth}" for depth in range(options["layers"])):
        parts = (layer(x, f"{name}_{part}").view(-1, *shape[2:]) for part in ("query", "key", "value"))
        padded = (x.new_zeros(shape).index_put(at, each).transpose(1, 2) for each in parts)
        attended = (
            functional.scaled_dot_product_attention(*padded, is_causal=True).transpose(1, 2)[at].flatten(1)
        )
        x = normed(
            x + functional.dropout(layer(attended, f"{name}_attended"), dropout), f"{name}_attention_norm"
        )
        changed = layer(layer(x, f"{name}_hidden").relu(), f"{name}_output")
        x = normed(x + functional.dropout(changed, dropout), f"{name}_output_norm")
    return x[batch["after"]]


def two_tower(batch: Batch, dropout: float, sparse: bool) -> torch.Tensor:
    recent = functional.embedding_bag(
        batch["ids"],
        weights["factors.item"],
        batch["offsets"][:-1],
        mode="sum",
        sparse=sparse,
        per_sample_weights=batch["recency"],
    )
    units = past = functional.dropout(functional.normalize(recent), dropout)
    for depth in range(len(options["hidden"])):
        units = functional.dropout(layer(units, f"user_{depth}").relu(), dropout)
    return functional.normalize(past + layer(units, "user_output")) / options["temperature"]


def loss_of(batch: Batch, drawn: torch.Tensor, dropout: float, sparse: bool) -> torch.Tensor:
    users = (sasrec if options["name"] == "sasrec" else two_tower)(batch, dropout, sparse)
    items = functional.embedding(
        torch.cat([batch["targets"], drawn + first]), weights["factors.item"], sparse=sparse
    )
    items = items if options["name"] == "sasrec" else functional.normalize(items)
    positives, negatives = items[: len(users)], items[len(users) :]
    scores = torch.addmm(offsets[drawn + first] - log_q[drawn], users, negatives.T).masked_fill_(
        batch["targets"][:, None] == drawn + first, -torch.inf
    )
    return functional.softplus(
        scores.logsumexp(1) - (users * positives).sum(1) - offsets[batch["targets"]]
    ).mean()


def seconds(batches: list[Batch], sparse: bool, compiled: bool) -> float:
    function = compiled_loss if compiled else loss_of
    tables = torch.optim.Adagrad(
        [weights[name] for name in weights if name in TABLES], 0.01, fused=not sparse
    )
    layers = torch.optim.Adam([weights[name] for name in weights if name not in TABLES], 0.001, fused=True)
    started = time.perf_counter()
    for batch in batches:
        function(
            batch, torch.multinomial(chances, options["negatives"], True), options["dropout"], sparse
        ).backward()
        for optimizer in (tables, layers):
            optimizer.step()
            optimizer.zero_grad()
    return time.perf_counter() - started


batches, (expected, drawn) = list(map(prepared, problem["batches"])), problem["check"]
np.testing.assert_allclose(
    loss_of(batches[0], torch.tensor(drawn).ravel(), 0.0, False).item(), expected, rtol=1e-4
)
compiled_loss, timings = torch.compile(loss_of, dynamic=True), {}
for sparse, compiled in itertools.product((False, True), repeat=2):
    if not (sparse and compiled):  # the compiler takes no sparse gradients
        timings[sparse, compiled] = min(seconds(batches[:24], sparse, compiled) for _ in range(3))
best = min(timings, key=timings.__getitem__)
print(f"{'sparse' if best[0] else 'dense'} gradients, {'compiled' if best[1] else 'eager'}", flush=True)
for _ in sys.stdin:
    print(seconds(batches, *best), flush=True)
