"""The click model of ctr_dataset.py on tables that are larger than the device, as on Paddle's GPU-PS.

    python examples/ctr_large_tables.py OUT_DIR [FILE...]
    slotgraph launch --nproc 2 -- python examples/ctr_large_tables.py OUT_DIR [FILE...]

Any 64-bit id gets a row. The rows live in the host's memory, and each device holds a megabyte of them.
"""

import sys
from pathlib import Path

from ctr_dataset import network, read_files

import slotgraph as sg
from slotgraph import fleet


def main(out: str, *files: str) -> None:
    fleet.init()
    feeds, _, cost = network(sg.nn.sparse_embedding)
    strategy = fleet.DistributedStrategy()
    strategy.table_budget = "1MB"
    fleet.distributed_optimizer(sg.optimizer.Adam(0.003), strategy).minimize(cost)

    exe = sg.Executor()
    exe.run(sg.default_startup_program())
    fleet.init_worker()

    dataset = sg.InMemoryDataset()
    read_files(dataset, feeds, out, files)
    dataset.load_into_memory()
    for epoch in range(2):
        dataset.global_shuffle(fleet)
        metrics = exe.train_from_dataset(fleet.main_program, dataset)
        dropped = fleet.shrink()
        fleet.util.print_on_rank(f"epoch {epoch}: auc {metrics['auc']:.4f}, {dropped} rows dropped", 0)

    if fleet.is_first_worker():
        print(sg.global_scope().table("embedding_0.w").stats())
        fleet.save_persistables(executor=exe, dirname=Path(out, "state"))
    fleet.stop_worker()


if __name__ == "__main__":
    main(*sys.argv[1:])
