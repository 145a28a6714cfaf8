"""A training job for soak.py to kill: `python -m … KIND DATA OUT`. It prints a line after every step."""

import os
import signal
import sys
import zlib
from pathlib import Path

import numpy as np

import slotgraph as sg
from slotgraph.executor.data.features.plan import cache
from slotgraph.executor.data.files import chunks
from slotgraph.executor.runtime.geo import Rounds
from slotgraph.executor.runtime.runner import Runner
from slotgraph.executor.tables import store
from slotgraph.executor.training.reports import Progress
from tests.support import state_by_id

KINDS = ("queue", "memory", "pipe", "loader", "started", "automatic", "growing", "tiered", "features")
KINDS += ("uncapped", "uncapped-tiered")  # without evictions to end their windows early
# Two workers, with their kind of job and their steps between exchanges.
WORKERS = {"synchronous": ("growing", None), "geo": ("queue", 4), "geo-growing": ("growing", 4)}
WORKERS |= {"geo-loader": ("loader", 4), "geo-features": ("features", 4)}
KINDS += tuple(WORKERS)
BUDGETS = {"tiered": "28kB", "uncapped-tiered": "200kB"}
EPOCHS, EXAMPLES, BATCH, SAVE_EVERY = 3, 1000, 16, 19
STEPS_PER_EPOCH = -(-EXAMPLES // BATCH)


def samples():
    rng = np.random.default_rng(0)
    for row in range(EXAMPLES):
        # Later examples are longer, so that the padded sizes grow along the way.
        words = rng.integers(200, size=rng.integers(3 + row // 100)).tolist()
        yield [row], words, [int(rng.random() < 0.2 + 0.6 * (sum(words) % 2))]


def write_files(folder):
    lines = [
        " ".join(" ".join(map(str, [len(slot), *slot])) for slot in sample) + "\n" for sample in samples()
    ]
    for number, start in enumerate(range(0, EXAMPLES, 350)):
        Path(folder, f"part-{number}").write_text("".join(lines[start : start + 350]))
    rows = (f"{row},{' '.join(map(str, words))},{click}\n" for (row,), words, (click,) in samples())
    Path(folder, "_raw.csv").write_text("row,words,click\n" + "".join(rows))


def raw_dataset(feeds, data):
    """Each process finds the data cache off, cold, or as the processes before it left it."""
    chunks.CHUNK_BYTES, cache.LEAST_FILE_BYTES, state = 700, 0, os.getpid() % 3
    os.environ["SLOTGRAPH_DATA_CACHE"] = "1GB" if state else "off"
    os.environ["XDG_CACHE_HOME"] = str(Path(data, f"_cache-{os.getpid() if state == 1 else 'shared'}"))
    raw = [
        {"name": name, "kind": "categorical", "encoding": "raw", "rows": EXAMPLES}
        for name in ("row", "click")
    ]
    spec = {"features": [*raw, {"name": "words", "kind": "sequence", "encoding": "hash", "rows": 200}]}
    dataset = sg.QueueDataset()
    dataset.init(BATCH, feeds, thread_num=2, features=spec, shuffle_buffer=200)
    dataset.set_filelist(Path(data, "_raw.csv"))
    return dataset


def word_vectors(kind, row, words, click):
    if kind and kind.startswith("uncapped"):
        ids, options = words + sg.nn.sequence_expand(3 * row, words), {"click": click, "param_attr": "grown"}
        entry, retention = sg.nn.CountFilterEntry(2), sg.nn.Retention(min_score=2)
        return sg.nn.sparse_embedding(ids, 8, entry=entry, retention=retention, **options)
    if kind not in ("growing", "tiered"):
        return sg.nn.embedding(words, [200, 8])
    entry, retention = sg.nn.CountFilterEntry(2, max_waiting=30), sg.nn.Retention(max_rows=130, min_score=2)
    return sg.nn.sparse_embedding(words, 8, entry=entry, retention=retention, click=click, param_attr="grown")


def declare(kind=None, copies=1):
    row, words = sg.data("row", [-1, 1], "int64"), sg.data("words", [-1, 1], "int64", lod_level=1)
    click = sg.data("click", [-1, 1], "int64")
    vectors = sg.nn.dropout(sg.nn.fc(word_vectors(kind, row, words, click), 8, activation="tanh"), 0.2)
    logit = sg.nn.fc(sg.nn.dropout(sg.nn.batch_norm(sg.nn.sequence_pool(vectors, "sum")), 0.2), 1)
    sg.metrics.auc(logit, click)
    # Descent at this rate adds 1 to an example's row of this table each time that it is trained on.
    visits = sg.nn.embedding(
        row, [EXAMPLES, 1], param_attr=sg.ParamAttr("visits", initializer=sg.initializer.Constant(0))
    )
    loss = sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, click)) - sg.sum(visits)
    sg.optimizer.SGD(copies).minimize(loss, parameters=["visits"])
    rate = sg.optimizer.LinearWarmup(sg.optimizer.CosineDecay(0.02, 200), 10)
    sg.optimizer.Adam(rate, grad_clip=sg.optimizer.ClipGradByGlobalNorm(1.0)).minimize(loss)
    return [row, words, click]


def source(kind, feeds, data):
    if kind == "features":
        return raw_dataset(feeds, data)
    if kind in ("loader", "started", "automatic"):
        loader = sg.DataLoader.from_generator(feeds, capacity=4, iterable=kind != "started")
        return loader.set_sample_generator(samples, BATCH, shuffle_buffer=200)
    dataset = sg.InMemoryDataset() if kind == "memory" else sg.QueueDataset()
    command = "tr -d '\\r'" if kind == "pipe" else None
    dataset.init(BATCH, feeds, command, 2, shuffle_buffer=0 if kind == "memory" else 200)
    dataset.set_filelist(data)
    if kind == "memory":
        dataset.load_into_memory()
    return dataset


def train(kind, data, out, stepped):
    """Returns the whole final state, and each epoch's metrics."""
    kind, sync_every = WORKERS.get(kind, (kind, None))
    main, feeds = sg.default_main_program(), declare(kind, 2 if sync_every else 1)
    examples, executor = (
        source(kind, feeds, data),
        sg.Executor(table_budget=BUDGETS.get(kind), sync_every=sync_every),
    )
    validation = sg.DataLoader.from_generator(feeds).set_sample_generator(
        samples, 16 if kind in BUDGETS else 500
    )
    executor.run(sg.default_startup_program())

    def report(batch):
        stepped(int(sg.global_scope().get("clock_0")[0]), batch)

    epochs = (
        range(EPOCHS)
        if kind == "automatic"
        else sg.train_epoch_range(EPOCHS, Path(out, "checkpoints"), save_every_steps=SAVE_EVERY)
    )
    for epoch in epochs:
        metrics = {}
        if kind == "started":
            examples.start()
            try:
                while True:
                    report(executor.run(main, fetch_list=["row"])[0])
            except sg.EOFException:
                examples.reset()
        elif kind in ("loader", "automatic"):
            for batch in examples:
                executor.run(main, batch)
                report(batch["row"])
        else:
            if kind == "memory":
                examples.local_shuffle()
            # As a job's progress bar does, it sees each step without ending a window.
            progress = Progress(
                lambda step, at=epoch * STEPS_PER_EPOCH: stepped(at + step.steps, step.batch["row"])
            )
            metrics = executor.train_from_dataset(main, examples, callback=progress)
        valid = executor.infer_from_dataset(main, validation)
        if kind != "automatic":
            epochs.state.setdefault("metrics", []).append(
                [metrics.get("loss", 0), metrics.get("auc", 0), valid["auc"]]
            )
            epochs.report(valid["auc"])
        sg.global_scope().shrink()
    scope = sg.global_scope()
    running = {f"running {name}": total.value() for name, total in scope.training_metrics.items()}
    history = {} if kind == "automatic" else {"history": epochs.state["metrics"], "best": epochs.best_epoch}
    return state_by_id(scope) | running | history


def note_exchanges(marker):
    """The marker is there while a worker takes, sends or merges changes."""

    def noted(method):
        def call(rounds):
            marker.touch()
            method(rounds)
            marker.unlink()

        return call

    marker.unlink(missing_ok=True)
    Rounds._send, Rounds._end_round = noted(Rounds._send), noted(Rounds._end_round)


def main(kind, data, out):
    sg.fleet.init()  # for the compilation cache
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a background job
    store.FIRST_BYTES = 2000  # so that the table grows several times
    windows, launch = [], Runner.launch

    def noting_length(runner, inputs, first, stop):
        windows.extend([stop - first] * bool(runner.step.plan.written))
        launch(runner, inputs, first, stop)

    Runner.launch = noting_length
    if kind in WORKERS:
        chunks.CHUNK_BYTES = 700
        Path(out).mkdir(exist_ok=True)
        Path(out, f"pid-{os.getppid()}-{sg.fleet.worker_index()}").write_text(str(os.getpid()))
        note_exchanges(Path(out, f"exchanging-{sg.fleet.worker_index()}"))
    state = train(
        kind,
        data,
        out,
        lambda step, rows: sg.fleet.util.print_on_rank(f"{step} {zlib.crc32(rows.tobytes())}", 0),
    )
    if not sg.fleet.is_first_worker():
        return
    np.savez(Path(out, "final.npz"), **state)
    np.save(Path(out, "windows.npy"), windows)


def forked_main(pipes, environment, *arguments):
    for descriptor, pipe in enumerate(pipes, 1):
        os.dup2(pipe.fileno(), descriptor)
    os.environ.update(environment)
    main(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
