"""SimNet's bag of words, trained from a Python reader with start() and reset(), as in Paddle.

    python examples/simnet_reader.py

The data is synthetic: a query and its better title are about one topic, and the worse title about another.
"""

from collections.abc import Iterator

import numpy as np

import slotgraph as sg
from slotgraph import fleet

WORDS, TOPICS, WIDTH = 1500, 30, 128


def triples() -> Iterator[list[np.ndarray]]:
    rng = np.random.default_rng(0)
    for _ in range(4000):
        topic, other = rng.choice(TOPICS, 2, replace=False)
        yield [
            rng.integers(WORDS // TOPICS, size=rng.integers(2, 9)) * TOPICS + each
            for each in (topic, topic, other)
        ]


def encode(words: sg.Variable, tower: str) -> sg.Variable:
    table = sg.ParamAttr("words", initializer=sg.initializer.Normal(0, 0.1), learning_rate=3.0)
    bag = sg.nn.sequence_pool(sg.nn.embedding(words, [WORDS, WIDTH], param_attr=table), "sum")
    return sg.nn.fc(
        sg.nn.softsign(bag),
        WIDTH,
        weight_attr=sg.ParamAttr(f"{tower}.w"),
        bias_attr=sg.ParamAttr(f"{tower}.b"),
    )


def main() -> None:
    fleet.init()
    texts = [sg.data(name, [-1, 1], "int64", lod_level=1) for name in ("query", "positive", "negative")]
    reader = sg.DataLoader.from_generator(feed_list=texts, capacity=16, iterable=False)
    query = encode(texts[0], "query_tower")
    better, worse = (sg.nn.cosine_similarity(query, encode(title, "title_tower")) for title in texts[1:])
    cost = sg.mean(sg.nn.pairwise_hinge(better, worse, margin=0.1))
    accuracy = sg.mean(better > worse)
    fleet.distributed_optimizer(sg.optimizer.Adagrad(0.01)).minimize(cost)

    exe = sg.Executor()
    fleet.init_worker()
    exe.run(sg.default_startup_program())
    reader.decorate_sample_list_generator(sg.batch(triples, 128))

    for epoch in range(3):
        history = []
        reader.start()
        try:
            while True:
                history.append(exe.run(fleet.main_program, fetch_list=[cost.name, accuracy.name]))
        except sg.EOFException:
            reader.reset()
        mean_cost, mean_accuracy = np.mean(history, axis=0)
        fleet.util.print_on_rank(f"epoch {epoch}: cost {mean_cost:.4f}, pair accuracy {mean_accuracy:.4f}", 0)
    fleet.stop_worker()


if __name__ == "__main__":
    main()
