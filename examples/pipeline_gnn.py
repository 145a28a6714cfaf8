"""Next-item prediction with a gated graph network (SR-GNN; Wu et al., 2019), trained through a pipeline.

    python examples/pipeline_gnn.py [FILE] [--epochs N] [--trace trace.json]

Each line of FILE is a user, then the user's items in order, as numbers from 1. The last item is held out.
Without a file it makes synthetic sequences.
"""

import argparse
from pathlib import Path

import numpy as np

import slotgraph as sg

LENGTH, WIDTH, NEGATIVES, TOP = 8, 48, 63, 20


def synthetic_sequences() -> list[list[int]]:
    """Walks that mostly stay among neighbouring items."""
    rng = np.random.default_rng(0)
    walks = rng.integers(500, size=(1500, 1)) + rng.integers(-3, 8, size=(1500, 7)).cumsum(1)
    return (1 + walks % 500).tolist()


def graphs(histories: list[list[int]]) -> dict[str, np.ndarray]:
    """A node for each distinct recent item, at the place where it last occurs, and an edge for each move."""
    items = np.array([[0] * (LENGTH - len(each[-LENGTH:])) + each[-LENGTH:] for each in histories])
    node = LENGTH - 1 - (items[:, :, None] == items[:, None, ::-1]).argmax(2)
    edges = np.zeros((len(items), LENGTH, LENGTH), np.float32)
    edges[np.arange(len(items))[:, None], node[:, :-1], node[:, 1:]] = items[:, :-1] > 0
    both_ways = np.stack([edges, edges.transpose(0, 2, 1)], 1)
    return {
        "items": np.where(node == np.arange(LENGTH), items, 0),
        "edges": both_ways / np.maximum(both_ways.sum(3, keepdims=True), 1),
    }


def dense(x: sg.Variable, size: int, **options: object) -> sg.Variable:
    return sg.nn.fc(x, size, num_flatten_dims=len(x.shape) - 1, **options)


def network(item_count: int) -> tuple[list[sg.Variable], sg.Variable, sg.Variable]:
    items, edges = sg.data("items", [-1, LENGTH], "int64"), sg.data("edges", [-1, 2, LENGTH, LENGTH])
    candidates = sg.data("candidates", [-1, 1 + NEGATIVES], "int64")  # the next item comes first
    table = sg.ParamAttr("item_vectors", initializer=sg.initializer.Normal(0, 0.1))

    def vectors(ids: sg.Variable) -> sg.Variable:
        return sg.nn.normalize(sg.nn.embedding(ids, [item_count, WIDTH], padding_idx=0, param_attr=table))

    with sg.device_guard(0):
        nodes, offered = sg.nn.dropout(vectors(items), 0.3), vectors(candidates)
        messages = sg.concat([edges[:, way] @ dense(nodes, WIDTH) for way in range(2)])
    with sg.device_guard(1):
        update, reset = sg.split(dense(sg.concat([messages, nodes]), 2 * WIDTH, activation="sigmoid"), 2)
        proposal = dense(sg.concat([messages, reset * nodes]), WIDTH, activation="tanh")
        nodes = nodes + update * (proposal - nodes)
        last, present = nodes[:, -1:], sg.cast(sg.unsqueeze(items, 2) > 0, "float32")
        attention = dense(sg.nn.sigmoid(dense(last, WIDTH) + dense(nodes, WIDTH)), 1, bias_attr=False)
        session = sg.nn.normalize(
            dense(sg.concat([last, sg.sum(attention * present * nodes, 1, keepdim=True)]), WIDTH)
        )
        loss = -sg.mean(sg.nn.log_softmax(10 * sg.sum(session * offered, 2))[:, 0])
    return [items, edges, candidates], session, loss


def recall(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A tie counts against the target."""
    return (scores[:, 1:] >= scores[np.arange(len(targets)), targets][:, None]).sum(1) <= TOP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--trace", help="write the last epoch's stages here, for Perfetto")
    arguments = parser.parse_args()
    if arguments.file:
        lines = arguments.file.read_text().splitlines()
        sequences = [items for line in lines if len(items := list(map(int, line.split()[1:]))) > 2]
    else:
        print("The sequences are synthetic.")
        sequences = synthetic_sequences()
    item_count = 1 + max(map(max, sequences))
    # The last item is the test, and the one before it is left for validation.
    places = [(each, at) for each in sequences for at in range(1, len(each) - 2)]
    examples, following = graphs([each[:at] for each, at in places]), [each[at] for each, at in places]

    feeds, session, loss = network(item_count)
    sg.optimizer.PipelineOptimizer(sg.optimizer.Adam(0.005), num_microbatches=4).minimize(loss)
    exe, dataset, rng = sg.Executor(devices=2), sg.InMemoryDataset(), np.random.default_rng(0)
    exe.run(sg.default_startup_program())
    dataset.init(512, feeds)
    for epoch in range(arguments.epochs):
        negatives = rng.integers(1, item_count, size=(len(places), NEGATIVES))
        dataset.load_into_memory(examples | {"candidates": np.column_stack([following, negatives])})
        dataset.local_shuffle()
        result = exe.train_from_dataset(dataset=dataset, trace=arguments.trace)
        print(f"epoch {epoch}: loss {result['loss']:.4f}, {result.examples_per_second:,.0f} examples/s")

    test = sg.default_main_program().clone(for_test=True)
    vectors = sg.global_scope().get("item_vectors")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    popularity = np.bincount([item for each in sequences for item in each[:-2]], minlength=item_count)
    ours, popular = [], []
    for start in range(0, len(sequences), 2000):
        users = sequences[start : start + 2000]
        (sessions,) = exe.run(test, graphs([each[:-1] for each in users]), [session])
        targets = np.array([each[-1] for each in users])
        ours.extend(recall(sessions[:, 0] @ vectors.T, targets))
        popular.extend(recall(np.broadcast_to(popularity, (len(users), item_count)), targets))
    print(f"Recall@{TOP}: {np.mean(ours):.4f}; most popular: {np.mean(popular):.4f}")


if __name__ == "__main__":
    main()
