"""The workloads in PaddlePaddle's static graph, with sparse gradients."""

import functools
import time
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional
from protocol import CORES, FIELDS, Peer


class Paddle(Peer):
    """A workload as a Paddle program."""

    def parameter(self, name: str) -> Any:
        if name not in self.parameters:
            shape, zero = self.weights[name].shape, paddle.nn.initializer.Constant(0)
            self.parameters[name] = paddle.static.create_parameter(
                shape, "float32", name, default_initializer=zero
            )
        return self.parameters[name]

    def layer(self, x: Any, name: str) -> Any:
        return functional.linear(x, self.parameter(f"{name}.w"), self.parameter(f"{name}.b"))

    def mlp(self, x: Any) -> Any:
        for number in range(3):
            x = functional.relu(self.layer(x, f"layer{number}"))
        return self.layer(x, "layer3")

    def vectors(self, slot: str, table: str) -> Any:
        vectors = functional.embedding(self.feeds[slot], self.parameter(table), sparse=True)
        return vectors if self.examples[slot].shape[1] == 1 else vectors.sum(1)

    def network(self) -> Any:
        if self.model == "simnet":
            query, better, worse = (
                self.layer(functional.softsign(self.vectors(slot, "words")), f"{tower}_tower")
                for slot, tower in (("query", "query"), ("better", "title"), ("worse", "title"))
            )
            margins = functional.cosine_similarity(query, better) - functional.cosine_similarity(query, worse)
            return functional.relu(0.1 - margins).mean()
        if self.model == "ctr":
            logit = self.mlp(self.vectors("deep_ids", "deep")) + self.vectors("wide_ids", "wide")
        else:
            factors, linear = (
                paddle.concat([self.vectors(f"field{n}", f"{kind}{n}") for n in range(FIELDS)], 1)
                for kind in ("factors", "linear")
            )
            pairs = factors.sum(1).square() - factors.square().sum(1)
            logit = linear.sum(1) + 0.5 * pairs.sum(1, keepdim=True)
            if self.model == "deepfm":
                logit += self.mlp(paddle.concat([factors.reshape([-1, FIELDS * 16]), self.feeds["dense"]], 1))
        return functional.binary_cross_entropy_with_logits(logit, self.feeds["label"])

    def build(self, weights: dict[str, np.ndarray]) -> None:
        paddle.enable_static()
        self.weights, self.parameters = weights, dict[str, Any]()
        self.feeds = {
            name: paddle.static.data(name, [-1, column.shape[1]], column.dtype.name)
            for name, column in self.examples.items()
        }
        self.loss = self.network()
        paddle.optimizer.Adagrad(self.learning_rate, epsilon=1e-6).minimize(self.loss)
        self.executor = paddle.static.Executor(paddle.CPUPlace())
        self.executor.run(paddle.static.default_startup_program())
        for name in list(weights):
            paddle.static.global_scope().find_var(name).get_tensor().set(weights.pop(name), paddle.CPUPlace())

    def step(self, number: int) -> np.ndarray:
        return self.executor.run(feed=self.batches[number], fetch_list=[self.loss])[0]

    def dataset(self, kind: Any) -> Any:
        dataset = kind()
        dataset.init(
            batch_size=self.batch_size,
            thread_num=CORES,
            use_var=list(self.feeds.values()),
            pipe_command="cat",
        )
        dataset.set_filelist(sorted(map(str, self.folder.glob("part-*"))))
        return dataset

    def passes(self, dataset: Any, seconds: float) -> float:
        examples, start = 0, time.perf_counter()
        while not examples or time.perf_counter() - start < seconds:
            self.executor.train_from_dataset(paddle.static.default_main_program(), dataset)
            examples += len(self.batches) * self.batch_size
        return examples / (time.perf_counter() - start)

    def files_round(self, seconds: float) -> float:
        return self.passes(self.dataset(paddle.distributed.QueueDataset), seconds)

    def tune(self) -> str:
        in_memory = self.dataset(paddle.distributed.InMemoryDataset)
        in_memory.load_into_memory()
        ways = {
            "Executor.run": self.round,
            f"train_from_dataset, {CORES} lock-free threads": functools.partial(self.passes, in_memory),
        }
        rates = {way: timed(1) for way, timed in ways.items()}
        best = max(rates, key=lambda way: rates[way])
        self.round = ways[best]
        return f"PaddlePaddle {paddle.__version__}, {best}"


if __name__ == "__main__":
    Paddle.serve()
