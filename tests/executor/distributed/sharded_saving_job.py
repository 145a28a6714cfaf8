"""What two workers run to write a checkpoint side by side: `python -m … FOLDER_OR_URL`."""

import sys

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

import slotgraph as sg
from slotgraph import fleet

ROWS = np.arange(14, dtype=np.float32).reshape(7, 2)
IDS = [0, 3, 4, 2**64 - 1]


class SharedStore(LocalFileSystem):
    """Stands in for an object store that several processes can see."""

    protocol = "shared"

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(str(path).removeprefix("shared://"))


fsspec.register_implementation("shared", SharedStore, clobber=True)


def assert_holds_the_step(folder):
    sg.load(None, folder, scope=(scope := sg.Scope()))
    np.testing.assert_array_equal(scope.get("fixed"), ROWS + np.isin(range(7), [0, 3, 4, 6])[:, None])
    assert scope.table("grown").read([*IDS, 1]).ravel().tolist() == [1, 1, 1, 1, 0]


if __name__ == "__main__":
    fleet.init()
    row, id = sg.data("row", [-1, 1], "int64"), sg.data("id", [-1, 1], "uint64")
    zeros = sg.ParamAttr("grown", initializer=sg.initializer.Constant(0))
    fixed, grown = (
        sg.nn.embedding(row, [7, 2], param_attr="fixed"),
        sg.nn.sparse_embedding(id, 1, param_attr=zeros),
    )
    sg.optimizer.SGD(1.0).minimize(-sg.sum(fixed) - sg.sum(grown))
    (executor := sg.Executor(sharding={"fixed": "row_wise"})).run(sg.default_startup_program())
    sg.global_scope().set("fixed", ROWS)
    for _ in sg.train_epoch_range(1, sys.argv[1], keep=1):
        executor.run(feed={"row": [0, 3, 4, 6], "id": IDS})
