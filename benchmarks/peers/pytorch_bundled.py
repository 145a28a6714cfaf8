"""A bundled model in PyTorch, on the fastest of its kinds of tables, modes and numbers of threads."""

import contextlib
import itertools
from collections.abc import Callable

import numpy as np
import torch
from protocol import CORES, FIELDS, Peer
from pytorch_models import MODELS, Lookup, Tensors
from torch.nn import functional

EPSILON, FIRST_SQUARES = 1e-6, 1e-6
Bags = tuple[torch.Tensor, torch.Tensor]  # ids and offsets


def _bags(lookup: Lookup, batch: Tensors, rows: int) -> Bags:
    """Returns a lookup's ids and offsets, example by example. A padding position becomes an empty bag."""
    slots = [batch[slot] for slot in lookup.slots] or [batch[f"field{n}"] + n * rows for n in range(FIELDS)]
    lengths = [(ids >= 0).sum(1, keepdim=True) if lookup.is_pooled else (ids >= 0).long() for ids in slots]
    ids = torch.cat(slots, 1)
    return ids[ids >= 0], functional.pad(torch.cat(lengths, 1).flatten().cumsum(0), (1, 0))


def _fbgemm(
    rows: torch.Tensor, rate: float, optimizers: list[torch.optim.Optimizer]
) -> Callable[..., torch.Tensor]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as batched

    rows = functional.pad(rows, (0, -rows.shape[1] % 4))  # it needs multiples of 4
    table = batched.SplitTableBatchedEmbeddingBagsCodegen(
        [(*rows.shape, batched.EmbeddingLocation.HOST, batched.ComputeDevice.CPU)],
        optimizer=batched.OptimType.EXACT_ADAGRAD,
        learning_rate=rate,
        eps=EPSILON,
        bounds_check_mode=batched.BoundsCheckMode.NONE,
    )
    table.split_embedding_weights()[0].copy_(rows)
    table.split_optimizer_states()[0][0].fill_(FIRST_SQUARES)
    return table


def _adagrad(weights: list[torch.Tensor], rate: float, **options: bool) -> torch.optim.Optimizer:
    return torch.optim.Adagrad(weights, rate, eps=EPSILON, initial_accumulator_value=FIRST_SQUARES, **options)


def _sparse(
    rows: torch.Tensor, rate: float, optimizers: list[torch.optim.Optimizer]
) -> Callable[..., torch.Tensor]:
    optimizers.append(_adagrad([table := rows.clone().requires_grad_()], rate))
    return lambda ids, offsets: functional.embedding_bag(
        ids, table, offsets, mode="sum", sparse=True, include_last_offset=True
    )


class Bundled(Peer):
    """A bundled model in PyTorch.

    The fields' tables are stacked, and ids are laid out beforehand, which is not timed.
    """

    def build(self, arrays: dict[str, np.ndarray]) -> None:
        weights = {name: torch.from_numpy(value) for name, value in arrays.items()}
        model, lookups = MODELS[self.workload]
        self.tensors = [
            {name: torch.from_numpy(each) for name, each in batch.items()} for batch in self.batches
        ]
        stacks, widths, self.bags = [], [], []
        for lookup in lookups:
            endings = [""] if lookup.slots else [f".field{n}" for n in range(FIELDS)]
            tables = [torch.cat([weights.pop(name + each) for each in endings]) for name in lookup.tables]
            stacks.append(torch.cat(tables, 1))
            widths.append([each.shape[1] for each in tables])
            self.bags.append([_bags(lookup, batch, len(tables[0]) // len(endings)) for batch in self.tensors])
        self.weights = {name: value.requires_grad_() for name, value in weights.items()}
        self.kinds = {}
        for name, kind in {"FBGEMM": _fbgemm, "sparse": _sparse}.items():
            optimizers = [_adagrad(list(self.weights.values()), self.learning_rate, fused=True)]
            self.kinds[name] = [kind(rows, self.learning_rate, optimizers) for rows in stacks], optimizers

        def loss(weights: Tensors, batch: Tensors, *looked_up: torch.Tensor) -> torch.Tensor:
            parts = []
            for rows, own in zip(looked_up, widths, strict=True):
                rows, spare = rows.view(self.batch_size, -1, rows.shape[1]), rows.shape[1] - sum(own)
                parts += rows.split([*own, spare], 2)[:-1] if spare or own[1:] else [rows]
            return model(weights, batch, *parts)

        self.modes = {"eager": loss, "compiled": torch.compile(loss, dynamic=False)}
        self.kind, self.mode = "FBGEMM", "eager"

    def step(self, number: int) -> torch.Tensor:
        tables, optimizers = self.kinds[self.kind]
        rows = (table(*bags[number]) for table, bags in zip(tables, self.bags, strict=True))
        loss = self.modes[self.mode](self.weights, self.tensors[number], *rows)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def _rate(self, kind: str, mode: str, threads: int) -> float:
        self.kind, self.mode = kind, mode
        torch.set_num_threads(threads)
        with contextlib.suppress(torch._dynamo.exc.BackendCompilerFailed):
            self.losses(2)
            return max(self.round(0.25) for _ in range(2))
        return 0.0

    def tune(self) -> str:
        """Chooses the fastest configuration.

        Tables and threads are chosen in eager mode, so that it compiles only once.
        """
        kind, threads = max(
            itertools.product(self.kinds, {1, CORES}), key=lambda each: self._rate(each[0], "eager", each[1])
        )
        self.mode = max(self.modes, key=lambda mode: self._rate(kind, mode, threads))
        return f"{kind}, {self.mode}" + (", one thread" if threads < CORES else "")


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    torch.sparse.check_sparse_tensor_invariants.disable()
    Bundled.serve()
