"""Seeded random programs that give every pass something to do."""

from dataclasses import dataclass

import numpy as np

import slotgraph as sg
from tests.support import random_lists

ROWS = 11


@dataclass
class RandomProgram:
    loss: sg.Variable
    fetches: list[sg.Variable]
    inner: sg.Variable
    feed: dict


def _slot(rng, name, examples, feed):
    kind = rng.choice(["single", "fixed", "ragged", "derived"])
    if kind == "ragged":
        feed[name] = random_lists(rng, examples, ROWS)
        return sg.data(name, [-1, 1], "int64", lod_level=1)
    width = 3 if kind == "fixed" else 1
    feed[name] = rng.integers(2**40 if kind == "derived" else ROWS, size=(examples, width))
    ids = sg.data(name, [-1, width], "int64")
    return (ids + 5) % ROWS if kind == "derived" else ids


def _read(rng, ids, table, width, weights):
    attr = sg.ParamAttr(table, initializer=sg.initializer.Normal(0, 0.5), trainable=not table.endswith("2"))
    vectors = sg.nn.embedding(
        ids, [ROWS, width], padding_idx=rng.choice([None, None, None, 0]), param_attr=attr
    )
    if ids.lod_level:
        if rng.random() < 0.3:
            vectors = vectors * weights
        if rng.random() < 0.2:
            vectors = sg.nn.tanh(vectors)
        return sg.nn.sequence_pool(vectors, rng.choice(["sum", "sum", "mean", "sqrt", "max", "last"]))
    if ids.shape[1] > 1:
        return rng.choice([sg.flatten, lambda x: sg.sum(x, 1), lambda x: sg.mean(x, 1)])(vectors)
    return vectors


def random_program(seed):
    rng = np.random.default_rng(seed)
    examples, feed, pieces = int(rng.integers(3, 14)), {}, {1: [], 5: []}
    for number in range(rng.integers(2, 6)):
        name = f"slot{number}"
        ids, weights = _slot(rng, name, examples, feed), None
        if ids.lod_level:
            weights = sg.data(f"{name}_weight", [-1, 1], lod_level=1, aligned_with=ids)
            feed[weights.name] = [rng.normal(size=len(row)).tolist() for row in feed[name]]
        table = rng.integers(4)
        for width in rng.choice([1, 5], rng.integers(1, 4)):
            piece = _read(rng, ids, f"width{width}_{table}", width, weights)
            pieces[width].append(sg.stop_gradient(piece) if rng.random() < 0.1 else piece)
    feed["dense"], feed["label"] = rng.normal(size=(examples, 2)), rng.integers(2, size=examples)
    dense, label = sg.data("dense", [-1, 2]), sg.data("label", [-1, 1], "int64")
    read = [*pieces[5], *pieces[1]]
    unused = read.pop(rng.integers(len(read))) if len(read) > 2 and rng.random() < 0.5 else dense
    x = inner = sg.concat([*read, dense * (sg.constant(3.0) / 2 + 1)])
    for _ in range(rng.integers(1, 4)):
        x = rng.choice(
            [
                lambda x: sg.nn.fc(x, 4, activation=rng.choice(["tanh", "gelu", "softsign"])),
                lambda x: sg.nn.sigmoid(x) * sg.nn.sigmoid(x) + x,
                lambda x: x - sg.mean(x, 0),
                lambda x: sg.nn.dropout(x, 0.3),
                lambda x: sg.nn.batch_norm(x, epsilon=0.1),
                lambda x: sg.flatten(sg.stack([x, x * 0.5])),
            ]
        )(x)
    logit = sg.nn.fc(x, 1)
    loss = sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, label))
    sg.optimizer.SGD(0.5).minimize(loss)
    return RandomProgram(loss, [loss, logit, unused, read[0]], inner, feed)
