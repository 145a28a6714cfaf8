"""One network with everything that is hard to split, and seeded examples for it."""

import contextlib
import functools

import numpy as np

import slotgraph as sg
from tests.support import dataset_of, random_lists, state_by_id

FIXED = ("words", "linear", "users", "items")
BATCH, EXAMPLES = 24, 19 * 24 + 5


def declare(*, stages=None, wrap=lambda optimizer: optimizer, mixing=True):
    """`stages` has the arguments of the guards around its four parts. Some ops are `mixing` examples."""
    main = sg.Program()

    def part(number):
        return (
            sg.device_guard(stages[number][0], stage=stages[number][1])
            if stages
            else contextlib.nullcontext()
        )

    with sg.program_guard(main, sg.Program()):
        words, tags = (sg.data(name, [-1, 1], "int64", lod_level=1) for name in ("word_ids", "tags"))
        user, item, raw = (sg.data(name, [-1, 1], "int64") for name in ("user", "item", "raw"))
        price, click = sg.data("price", [-1, 1]), sg.data("click", [-1, 1])
        with part(0):
            items = sg.nn.dropout(sg.nn.embedding(words, [101, 4], param_attr="words", padding_idx=3), 0.2)
            linear = sg.nn.sequence_pool(sg.nn.embedding(words, [101, 1], param_attr="linear"), "mean")
            users = sg.nn.embedding(user, [50, 4], param_attr="users")
            mixed = sg.nn.fc(users + sg.nn.embedding(item, [53, 4], param_attr="items"), 4, name="shared")
        with part(1):
            entry, retention = sg.nn.CountFilterEntry(2), sg.nn.Retention(max_rows=40)
            grown = sg.nn.sparse_embedding(
                raw, 4, entry=entry, retention=retention, click=click, param_attr="grown"
            )
            attention = sg.nn.sequence_softmax(sg.nn.fc(items, 1, bias_attr=False))
            hidden = sg.concat([sg.nn.sequence_pool(items * attention, "sum"), mixed + grown, sg.log(price)])
            hidden = sg.nn.batch_norm(hidden) if mixing else hidden
        with part(2):
            tagged = sg.nn.sequence_pool(sg.nn.embedding(tags, [101, 4], param_attr="words"), "max")
            hidden = sg.nn.dropout(sg.nn.fc(hidden, 4, activation="tanh") + tagged, 0.3)
        with part(3):
            score = sg.nn.sigmoid(sg.nn.fc(sg.nn.fc(hidden, 4, name="shared"), 1) * sg.sqrt(price) + linear)
            penalties = (
                sg.sum(sg.square(users)) + sg.mean(sg.square(items)) + sg.sum(sg.square(main.var("shared.w")))
            )
            if mixing:
                penalties += 10 * sg.mean(sg.nn.in_batch_cross_entropy(hidden, mixed, group=item)) + sg.max(
                    score
                )
            loss = sg.mean(sg.nn.log_loss(score, click)) + 0.01 * penalties
            sg.metrics.auc(score, click)
            sg.metrics.mean_average_precision(score, click, user)
        clip = sg.optimizer.ClipGradByGlobalNorm(0.5)
        wrap(sg.optimizer.RowWiseAdagrad(0.1, initial_accumulator_value=0.1)).minimize(
            loss, parameters=["users", "items"]
        )
        wrap(sg.optimizer.Momentum(0.1, weight_decay=0.01, grad_clip=clip)).minimize(loss)
    return main, [each.name for each in (loss, score, attention)] + [
        "word_ids",
        "shared.w@GRAD",
        f"{mixed.name}@GRAD",
    ]


def examples(count=EXAMPLES):
    rng = np.random.default_rng(0)
    return {
        "word_ids": random_lists(rng, count, 101),
        "tags": random_lists(rng, count, 101, 2),
        "user": rng.integers(50, size=count),
        "item": rng.zipf(1.5, count) % 53,
        "raw": (rng.zipf(1.1, count) % 150) << 40,
        "price": rng.uniform(0.5, 2, count),
        "click": rng.integers(2, size=count),
    }


def outcome(main, fetches, executor, dataset=None):
    """All that 20 steps give, by name. The last batch has 5 examples."""
    executor.run(main.startup)
    steps, tables = [], [f"{name}@GRAD" for name in ("words", "items", "grown")]
    dataset = dataset or dataset_of(examples(), BATCH, main)
    metrics = executor.train_from_dataset(
        main, dataset, fetches + tables, None, None, callback=lambda step: steps.append(step.fetches)
    )
    assert (metrics.steps, metrics.examples) == (20, EXAMPLES)
    test = executor.infer_from_dataset(main, dataset, fetches[1:2], collect=True)
    values = state_by_id(executor.scope_for(main)) | {"test scores": test.outputs[0]}
    values |= {
        f"{kind} {name}": each
        for kind, result in (("train", metrics), ("test", test))
        for name, each in result.items()
    }
    for number in (0, 10, 19):
        for name, value in zip(fetches + tables, steps[number], strict=True):
            parts = (
                (value.values, value.offsets)
                if isinstance(value, sg.Ragged)
                else value
                if isinstance(value, tuple)
                else [value]
            )
            values |= {f"step {number} {name} {at}": each for at, each in enumerate(parts)}
    return values


@functools.cache
def on_one_device():
    return outcome(*declare(), sg.Executor(scope=sg.Scope()))
