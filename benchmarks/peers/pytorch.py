"""The workloads in PyTorch, with FBGEMM's fused tables. compare.py runs this in PyTorch's own environment.

It reads one JSON request a line, and answers each with one line.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fbgemm_gpu
import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch.nn import functional

Tensors = dict[str, torch.Tensor]
FIELDS = 26


def layer(x: torch.Tensor, weights: Tensors, name: str) -> torch.Tensor:
    return torch.addmm(weights[f"{name}.b"], x, weights[f"{name}.w"])


def mlp(x: torch.Tensor, weights: Tensors) -> torch.Tensor:
    for number in range(3):
        x = layer(x, weights, f"layer{number}").relu()
    return layer(x, weights, "layer3")


def ctr_loss(pooled: torch.Tensor, batch: Tensors, weights: Tensors) -> torch.Tensor:
    deep, wide, _ = pooled.split([128, 1, 3], 1)
    return functional.binary_cross_entropy_with_logits(mlp(deep, weights) + wide, batch["label"])


def fm_loss(pooled: torch.Tensor, batch: Tensors, weights: Tensors) -> torch.Tensor:
    factors, linear, _ = pooled.view(-1, FIELDS, 20).split([16, 1, 3], 2)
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


# The loss, and for each slot the tables that it reads. Those that share ids are fused into one row.
FM = (fm_loss, {f"field{n}": (f"factors{n}", f"linear{n}") for n in range(FIELDS)})
MODELS = {
    "ctr": (ctr_loss, {"deep_ids": ("deep",), "wide_ids": ("wide",)}),
    "fm": FM,
    "deepfm": FM,
    "simnet": (simnet_loss, dict.fromkeys(["query", "better", "worse"], ("words",))),
}


class Trainer:
    def __init__(self, workload: str, folder: str, batch_size: int, learning_rate: float) -> None:
        self.plain_loss, slots = MODELS[workload.partition("-")[0]]
        self.loss: Callable[..., torch.Tensor] = self.plain_loss
        self.batch_size = batch_size
        weights = {
            name: torch.from_numpy(value) for name, value in np.load(Path(folder, "weights.npz")).items()
        }
        tables = list(dict.fromkeys(slots.values()))
        rows = [torch.cat([weights.pop(name) for name in table], 1) for table in tables]
        rows = [functional.pad(each, (0, -each.shape[1] % 4)) for each in rows]  # FBGEMM needs multiples of 4
        self.tables = SplitTableBatchedEmbeddingBagsCodegen(
            [(*each.shape, EmbeddingLocation.HOST, ComputeDevice.CPU) for each in rows],
            feature_table_map=[tables.index(table) for table in slots.values()],
            optimizer=EmbOptimType.EXACT_ADAGRAD,
            learning_rate=learning_rate,
            eps=1e-6,
            bounds_check_mode=BoundsCheckMode.NONE,
        )
        for table, values in zip(self.tables.split_embedding_weights(), rows, strict=True):
            table.copy_(values)
        self.weights = {name: value.requires_grad_() for name, value in weights.items()}
        self.optimizer = (
            torch.optim.Adagrad(weights.values(), learning_rate, eps=1e-6, fused=True) if weights else None
        )

        # Batches are laid out beforehand as FBGEMM wants them, which is not timed.
        columns = {
            name: torch.from_numpy(value).split(batch_size)
            for name, value in np.load(Path(folder, "examples.npz")).items()
        }
        self.batches = [
            dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)
        ]
        lengths = torch.tensor([columns[slot][0].shape[1] for slot in slots]).repeat_interleave(batch_size)
        self.offsets = functional.pad(lengths.cumsum(0), (1, 0))
        self.ids = [torch.cat([batch.pop(slot).flatten() for slot in slots]) for batch in self.batches]

    def step(self, number: int) -> torch.Tensor:
        number %= len(self.batches)
        loss = self.loss(self.tables(self.ids[number], self.offsets), self.batches[number], self.weights)
        loss.backward()
        if self.optimizer:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss

    def losses(self, steps: int) -> list[float]:
        return [self.step(number).item() for number in range(steps)]

    def round(self, seconds: float, least_steps: int | None = None) -> float:
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or steps < (
            least_steps or len(self.batches)
        ):
            self.step(steps)
            steps += 1
        return steps * self.batch_size / elapsed

    def tune(self) -> str:
        """Keep the fastest of eager and compiled dense layers, on one thread or on all."""
        losses = {"eager": self.plain_loss, "compiled": torch.compile(self.plain_loss)}
        rates = {}
        self.round(0)  # touches every row that the batches use
        for mode, threads in itertools.product(losses, {1, CORES}):
            self.loss = losses[mode]
            torch.set_num_threads(threads)
            self.round(0, 3)
            rates[mode, threads] = max(self.round(0.7, 1) for _ in range(3))
        mode, threads = max(rates, key=lambda key: rates[key])
        self.loss = losses[mode]
        torch.set_num_threads(threads)
        return f"PyTorch {torch.__version__} + FBGEMM {fbgemm_gpu.__version__}, {mode}, threads: {threads}"


CORES = torch.get_num_threads()


def serve() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    torch.set_flush_denormal(True)
    trainer = Trainer(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        request: dict[str, Any] = json.loads(line)
        print(json.dumps(getattr(trainer, request.pop("call"))(**request)), file=answers, flush=True)


if __name__ == "__main__":
    serve()
