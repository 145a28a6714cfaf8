"""What the workers of test_workers.py run: `python -m … SCENARIO FOLDER`."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import slotgraph as sg
from slotgraph import fleet
from slotgraph.executor.training.starting import current_session
from tests.executor.distributed import network
from tests.support import state_by_id

ROWS, FILE_SIZES = 150, (70, 0, 9, 71)


def write_files(folder):
    starts = np.cumsum([0, *FILE_SIZES])
    for number, size in enumerate(FILE_SIZES):
        lines = (f"1 {row} 1 {row % 2}\n" for row in range(starts[number], starts[number] + size))
        Path(folder, f"part-{number}").write_text("".join(lines))


def files_in(folder):
    return sorted(map(str, Path(folder).glob("part-*")))


def counter():
    """Each time that an example is trained on, its row of `visits` gains 1."""
    row, click = sg.data("row", [-1, 1], "int64"), sg.data("click", [-1, 1], "int64")
    zero = sg.ParamAttr("visits", initializer=sg.initializer.Constant(0))
    visits = sg.nn.embedding(row, [ROWS, 1], param_attr=zero)
    logit = sg.nn.fc(sg.nn.dropout(sg.nn.sparse_embedding(row % 37, 2, param_attr="grown"), 0.2), 1)
    sg.metrics.auc(logit, click)
    loss = sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, click)) - sg.sum(visits)
    sg.optimizer.SGD(1.0).minimize(loss, parameters=["visits"])
    sg.optimizer.Adam(0.1).minimize(loss)
    executor = sg.Executor(sharding={"visits": "row_wise"})
    executor.run(sg.default_startup_program())
    return executor, [row, click]


def dataset_on(files, feeds, kind=sg.QueueDataset, **options):
    dataset = kind()
    dataset.init(12, feeds, **options)
    dataset.set_filelist(files)
    if kind is sg.InMemoryDataset:
        dataset.load_into_memory()
    return dataset


def shuffled_rows(executor, dataset):
    dataset.global_shuffle(fleet)
    dataset.slots_shuffle(["click"])
    return np.hstack(executor.infer_from_dataset(None, dataset, ["row", "click"], collect=True).outputs)


def check_data(folder):
    (executor, feeds), files, worker = counter(), files_in(folder), fleet.worker_index()
    own = range(40) if worker else range(40, ROWS)
    loader = sg.DataLoader.from_generator(feeds).set_sample_generator(lambda: ((row, 0) for row in own), 12)
    in_memory = dataset_on(fleet.util.get_file_shard(files), feeds, sg.InMemoryDataset)
    assert (in_memory.get_memory_data_size(), in_memory.get_memory_data_size(fleet)) == (
        (70, 80)[worker],
        ROWS,
    )
    sources = [
        dataset_on(files, feeds, shuffle_buffer=30),
        dataset_on(files[3:] + files[:1] if worker else files[2:3], feeds, pipe_command="sed p | uniq"),
        dataset_on(files if worker else [], feeds),
        dataset_on([files[0], *files[2:]] if worker else files[1:2], feeds),
        dataset_on(files if worker else [], feeds, sg.InMemoryDataset),
        in_memory,
        loader,
    ]
    for passes, source in enumerate(sources, 1):
        assert executor.train_from_dataset(dataset=source).examples == ROWS
        assert (sg.global_scope().get("visits") == passes).all()
    for batch in loader:
        executor.run(feed=batch)
    assert (sg.global_scope().get("visits") == len(sources) + 1).all()
    with pytest.raises(sg.DataError, match=r"2 workers were given .*get_file_shard"):
        executor.train_from_dataset(dataset=dataset_on(files[:: 1 - 2 * worker], feeds))
    return shuffled_rows(executor, in_memory)


def check_util(folder):
    worker = fleet.worker_index()
    assert fleet.util.all_gather({"from": worker}) == [{"from": 0}, {"from": 1}]
    assert fleet.util.all_reduce([2**60 + worker, 1]).tolist() == [2**61 + 1, 2]
    assert fleet.util.all_reduce(np.full(2_000_000, 0.1 + worker), "max").tolist() == [1.1] * 2_000_000
    with pytest.raises(sg.ProgramError, match=r"out of step: .*barrier"):
        fleet.util.barrier() if worker else fleet.init_worker()
    with pytest.raises(sg.StorageError, match="will not overwrite"):
        sg.save(sg.default_main_program(), folder)
    with pytest.raises(sg.ProgramError, match="worker 0 writes all saved state" if worker else "out of step"):
        sg.save(sg.default_main_program(), Path(folder, "own")) if worker else fleet.util.barrier()
    listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert listening and all(ip.removeprefix("::ffff:") == "127.0.0.1" for ip in listening), listening


def together(folder):
    kinds = dict(zip(network.FIXED, ("row_wise", "replicated", "table_wise", "row_wise"), strict=True))
    main, fetches = network.declare()
    executor = sg.Executor(scope=sg.Scope(), devices=2, sharding=kinds)
    values = network.outcome(main, fetches, executor)
    if fleet.is_first_worker():  # alone, while the other goes on
        fleet.save_persistables(executor, Path(folder, "saved"), main)
    executor.scope_for(main).shrink()
    with pytest.raises(sg.ProgramError, match="out of step"):
        fleet.util.barrier() if fleet.worker_index() else executor.scope_for(main).table("users").write(
            [1], [[0] * 4]
        )
    shuffled = check_data(folder)
    check_util(folder)
    np.savez(Path(folder, f"worker-{fleet.worker_index()}.npz"), **values, shuffled=shuffled)


def killed(folder, out, *steps):
    """The last worker dies once after each of these steps. Each worker has files of its own."""
    (executor, feeds), scope = counter(), sg.global_scope()
    dataset = dataset_on(fleet.util.get_file_shard(files_in(folder)), feeds, shuffle_buffer=20)

    def after(step):
        number = int(scope.get("clock_0")[0])
        fleet.util.print_on_rank(json.dumps([number, sorted(step.fetches[0].ravel().tolist())]), 0)
        current_session()._saver.wait()  # so that it is known which checkpoint the job goes on from
        fleet.util.barrier()
        marker = Path(out, f"died after {number}")
        if str(number) in steps and fleet.worker_index() == fleet.worker_num() - 1 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    for _ in sg.train_epoch_range(2, Path(out, "checkpoints"), save_every_steps=4):
        executor.train_from_dataset(None, dataset, ["row"], print_period=None, callback=after)
    values = state_by_id(scope)
    if fleet.is_first_worker():
        np.savez(Path(out, "final.npz"), **values)


if __name__ == "__main__":
    fleet.init()
    {"together": together, "killed": killed}[sys.argv[1]](*sys.argv[2:])
