"""A wide-and-deep click model, trained from files through a reader script, as in Paddle.

    python examples/ctr_dataset.py OUT_DIR [FILE...]
    slotgraph launch --nproc 2 -- python examples/ctr_dataset.py OUT_DIR [FILE...]

Without files it makes some synthetic ones.
"""

import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import slotgraph as sg
from slotgraph import fleet

ROWS = 100_000


def write_synthetic_files(folder: Path) -> list[str]:
    """This worker's. A click is likelier where the deep ids are mostly even, and the wide ones small."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number in fleet.util.get_file_shard(range(4)):
        rng, path = np.random.default_rng(number), folder / f"part-{number}.txt"
        paths.append(str(path))
        with path.open("w") as file:
            for _ in range(2000):
                deep, wide = (rng.integers(1, 200, rng.integers(1, 8)) for _ in range(2))
                logit = np.sum(1 - 2 * (deep % 2)) + np.sum(1 - wide / 100)
                click = int(rng.logistic() < logit)
                print(
                    " ".join(map(str, deep)), " ".join(f"{id}:1" for id in wide), click, sep="\t", file=file
                )
    return paths


def fixed_table(ids: sg.Variable, width: int, **options: Any) -> sg.Variable:
    return sg.nn.embedding(ids, [ROWS, width], **options)


def network(
    table: Callable[..., sg.Variable] = fixed_table,
) -> tuple[list[sg.Variable], sg.Variable, sg.Variable]:
    dnn_data = sg.data("dnn_data", [-1, 1], "int64", lod_level=1)
    lr_data = sg.data("lr_data", [-1, 1], "int64", lod_level=1)
    click = sg.data("click", [-1, 1], "int64")

    deep = sg.nn.sequence_pool(table(dnn_data, 128, padding_idx=0), "sum")
    for size in (128, 64, 32, 1):
        deep = sg.nn.fc(deep, size, activation="relu", bias_attr=sg.initializer.Constant(0.1))
    wide = sg.nn.sequence_pool(table(lr_data, 1), "sum")

    predict = sg.nn.fc(sg.concat([deep, wide], axis=1), 2, activation="softmax")
    cost = sg.mean(sg.nn.cross_entropy(predict, click, use_softmax=False))
    sg.metrics.accuracy(predict, click)
    sg.metrics.auc(predict, click)
    return [dnn_data, lr_data, click], predict, cost


def read_files(dataset: Any, feeds: list[sg.Variable], out: str, files: Sequence[str]) -> None:
    reader = shlex.join([sys.executable, str(Path(__file__).with_name("ctr_reader.py"))])
    dataset.init(batch_size=128, use_var=feeds, pipe_command=reader, thread_num=2)
    dataset.set_filelist(
        fleet.util.get_file_shard(files) if files else write_synthetic_files(Path(out, "data"))
    )


def main(out: str, *files: str) -> None:
    fleet.init()
    feeds, predict, cost = network()
    fleet.distributed_optimizer(sg.optimizer.Adam(0.003), fleet.DistributedStrategy()).minimize(cost)

    exe = sg.Executor()
    exe.run(sg.default_startup_program())
    fleet.init_worker()

    dataset = sg.QueueDataset()
    read_files(dataset, feeds, out, files)

    for epoch in range(2):
        metrics = exe.train_from_dataset(fleet.main_program, dataset, [cost], ["cost"], print_period=20)
        fleet.util.print_on_rank(
            f"epoch {epoch}: auc {metrics['auc']:.4f}, accuracy {metrics['accuracy']:.4f}", 0
        )

    if fleet.is_first_worker():
        fleet.save_inference_model(exe, Path(out, "model"), ["dnn_data", "lr_data"], predict)
    fleet.stop_worker()


if __name__ == "__main__":
    main(*sys.argv[1:])
