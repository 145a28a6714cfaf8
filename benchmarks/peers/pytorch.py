"""The workloads in PyTorch: `pytorch.py SETTINGS fbgemm` with TorchRec's fused tables, or `sparse`."""

import itertools
import sys
from collections.abc import Callable

import numpy as np
import torch
from protocol import CORES, FIELDS, Peer
from torch.nn import functional

Tensors = dict[str, torch.Tensor]
ON_GPU = torch.cuda.is_available()


def layer(x: torch.Tensor, weights: Tensors, name: str) -> torch.Tensor:
    return torch.addmm(weights[f"{name}.b"], x, weights[f"{name}.w"])


def mlp(x: torch.Tensor, weights: Tensors) -> torch.Tensor:
    for number in range(3):
        x = layer(x, weights, f"layer{number}").relu()
    return layer(x, weights, "layer3")


def ctr_loss(pooled: torch.Tensor, batch: Tensors, weights: Tensors) -> torch.Tensor:
    deep, wide, _ = pooled.split([128, 1, pooled.shape[1] - 129], 1)
    return functional.binary_cross_entropy_with_logits(mlp(deep, weights) + wide, batch["label"])


def fm_loss(pooled: torch.Tensor, batch: Tensors, weights: Tensors) -> torch.Tensor:
    rows = pooled.view(len(pooled), FIELDS, -1)
    factors, linear, _ = rows.split([16, 1, rows.shape[2] - 17], 2)
    logit = linear.sum(1) + 0.5 * (factors.sum(1).square() - factors.square().sum(1)).sum(1, keepdim=True)
    if weights:
        logit = logit + mlp(torch.cat([factors.flatten(1), batch["dense"]], 1), weights)
    return functional.binary_cross_entropy_with_logits(logit, batch["label"])


def simnet_loss(pooled: torch.Tensor, batch: Tensors, weights: Tensors) -> torch.Tensor:
    query, *titles = functional.softsign(pooled).split(128, 1)
    query = layer(query, weights, "query_tower")
    better, worse = (
        functional.cosine_similarity(query, layer(each, weights, "title_tower")) for each in titles
    )
    return (0.1 - better + worse).relu().mean()


LOSSES = {"ctr": ctr_loss, "fm": fm_loss, "deepfm": fm_loss, "simnet": simnet_loss}


class TorchPeer(Peer):
    """A workload in PyTorch.

    Tables that share ids are fused into one row, and ids are laid out beforehand, which is not timed.
    """

    name: str

    def build(self, arrays: dict[str, np.ndarray]) -> None:
        weights = {name: torch.as_tensor(value) for name, value in arrays.items()}
        self.loss: Callable[..., torch.Tensor] = LOSSES[self.model]
        self.tensors = [
            {name: torch.as_tensor(each) for name, each in batch.items()} for batch in self.batches
        ]
        tables = list(dict.fromkeys(self.slots.values()))
        self.optimizers: list[torch.optim.Optimizer] = []
        self.build_tables(
            [torch.cat([weights.pop(name) for name in table], 1) for table in tables],
            [tables.index(table) for table in self.slots.values()],
        )
        self.weights = {name: value.requires_grad_() for name, value in weights.items()}
        if weights:
            self.optimizers.append(
                torch.optim.Adagrad(weights.values(), self.learning_rate, eps=1e-6, fused=not ON_GPU)
            )

    def build_tables(self, rows: list[torch.Tensor], table_of_slot: list[int]) -> None:
        raise NotImplementedError

    def pooled(self, number: int) -> torch.Tensor:
        raise NotImplementedError

    def step(self, number: int) -> torch.Tensor:
        loss = self.loss(self.pooled(number), self.tensors[number], self.weights)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def tune(self) -> str:
        """Keeps the fastest of eager and compiled dense layers, on one thread or on all."""
        losses = {"eager": LOSSES[self.model], "compiled": torch.compile(LOSSES[self.model])}
        rates = {}
        self.losses(len(self.batches))  # touches every row that the batches use
        for mode, threads in itertools.product(losses, {1, CORES}):
            self.loss = losses[mode]
            torch.set_num_threads(threads)
            self.losses(3)
            rates[mode, threads] = max(self.round(0.4) for _ in range(2))
        mode, threads = max(rates, key=lambda key: rates[key])
        self.loss = losses[mode]
        torch.set_num_threads(threads)
        return f"PyTorch {torch.__version__}, {self.name}, {mode}, threads: {threads}"


class Fbgemm(TorchPeer):
    """A workload on FBGEMM's fused embedding tables."""

    def build_tables(self, rows: list[torch.Tensor], table_of_slot: list[int]) -> None:
        import fbgemm_gpu
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as batched

        self.name = f"FBGEMM {fbgemm_gpu.__version__}"
        rows = [functional.pad(each, (0, -each.shape[1] % 4)) for each in rows]  # it needs multiples of 4
        location, device = batched.EmbeddingLocation, batched.ComputeDevice
        where = (location.DEVICE, device.CUDA) if ON_GPU else (location.HOST, device.CPU)
        self.tables = batched.SplitTableBatchedEmbeddingBagsCodegen(
            [(*each.shape, *where) for each in rows],
            feature_table_map=table_of_slot,
            optimizer=batched.OptimType.EXACT_ADAGRAD,
            learning_rate=self.learning_rate,
            eps=1e-6,
            bounds_check_mode=batched.BoundsCheckMode.NONE,
        )
        for table, values in zip(self.tables.split_embedding_weights(), rows, strict=True):
            table.copy_(values)
        lengths = torch.tensor([self.examples[slot].shape[1] for slot in self.slots])
        self.offsets = functional.pad(lengths.repeat_interleave(self.batch_size).cumsum(0), (1, 0))
        self.ids = [torch.cat([batch.pop(slot).flatten() for slot in self.slots]) for batch in self.tensors]

    def pooled(self, number: int) -> torch.Tensor:
        return self.tables(self.ids[number], self.offsets)


class Sparse(TorchPeer):
    """A workload on PyTorch's sparse embeddings.

    Tables of one width are stacked, so that a step makes one lookup and one update for them.
    """

    name = "sparse=True"

    def build_tables(self, rows: list[torch.Tensor], table_of_slot: list[int]) -> None:
        self.stacks = []
        for width in dict.fromkeys(each.shape[1] for each in rows):
            tables = [at for at, each in enumerate(rows) if each.shape[1] == width]
            firsts = dict(
                zip(tables, itertools.accumulate((len(rows[at]) for at in tables), initial=0), strict=False)
            )
            slots = {
                slot: firsts[at] for slot, at in zip(self.slots, table_of_slot, strict=True) if at in firsts
            }
            ids = [
                torch.cat([batch.pop(slot) + first for slot, first in slots.items()], 1).flatten()
                for batch in self.tensors
            ]
            lengths = torch.tensor([self.examples[slot].shape[1] for slot in slots]).repeat(self.batch_size)
            self.stacks.append(
                (torch.cat([rows[at] for at in tables]).requires_grad_(), ids, lengths.cumsum(0) - lengths)
            )
        self.optimizers.append(
            torch.optim.Adagrad([each[0] for each in self.stacks], self.learning_rate, eps=1e-6)
        )

    def pooled(self, number: int) -> torch.Tensor:
        pooled = [
            functional.embedding_bag(ids[number], table, offsets, mode="sum", sparse=True).view(
                self.batch_size, -1
            )
            for table, ids, offsets in self.stacks
        ]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    if ON_GPU:
        torch.set_default_device("cuda")
    torch.sparse.check_sparse_tensor_invariants.disable()
    {"fbgemm": Fbgemm, "sparse": Sparse}[sys.argv[2]].serve()
