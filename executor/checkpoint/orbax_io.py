"""The calls that checkpoints make to Orbax. Orbax takes a second to import, so import this on first use."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.interrupts import uninterrupted


def _alone() -> Any:
    """Returns options that keep Orbax from waiting for the other workers."""
    own = current_workers().index
    return ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})


class _ArrayWriter(ocp.type_handlers.NumpyHandler):
    """Keeps a write's failure until all the writes have ended.

    Orbax would raise it at once, and the other writes would make the folder again after we had removed it.
    """

    failure: ValueError | None = None

    async def _open_and_write(self, *arguments: Any, **options: Any) -> None:
        try:
            await super()._open_and_write(*arguments, **options)
        except ValueError as error:
            self.failure = self.failure or error


@contextlib.contextmanager
def _tree_handler() -> Iterator[Any]:
    arrays = _ArrayWriter(deepcopy_host_arrays=False)
    own_copies = ocp.type_handlers.ArrayHandler(
        array_metadata_store=None,
        primary_host=current_workers().index,
        replica_id=None,
        use_replica_parallel=False,
        enable_write_sharding_file=False,
    )
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, arrays), (jax.Array, own_copies))
    # Trained weights hardly compress, and trying takes several times longer than writing.
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True,
        use_compression=False,
        type_handler_registry=registry,
        multiprocessing_options=_alone(),
    )
    try:
        with contextlib.closing(handler):
            yield handler
    finally:
        if arrays.failure:
            raise arrays.failure


def _as_replica(array: np.ndarray) -> jax.Array:
    """Wraps a host array as a replicated JAX array, so that Orbax writes it from this worker.

    Orbax writes plain host arrays only on the first worker.
    """
    devices = [jax.local_devices(process, "cpu")[0] for process in range(current_workers().count)]
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, "workers"), jax.sharding.PartitionSpec())
    own = jax.device_put(array.view(np.uint8), devices[current_workers().index])  # JAX has no 64-bit types
    return jax.make_array_from_single_device_arrays(own.shape, sharding, [own])


def save_tree(folder: Path, tree: Mapping[str, Any]) -> None:
    tree = {key: _as_replica(each) for key, each in tree.items()} if current_workers().index else tree
    folder.mkdir()
    # An interrupt inside Orbax's event loop would leave its tasks to print tracebacks.
    with uninterrupted(), _tree_handler() as handler:
        handler.save(epath.Path(folder), args=ocp.args.PyTreeSave(tree))
        handler.finalize(epath.Path(folder))


class _Handler(ocp.CheckpointHandler):
    """Lets Orbax commit a folder that we fill ourselves."""

    def save(self, directory: Any, args: "_Filling") -> None:
        args.fill(Path(directory))

    def restore(self, directory: Any, args: Any = None) -> Path:
        return Path(directory)


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclass
class _Filling(ocp.args.CheckpointArgs):
    """The argument that gives our handler the function that fills the folder."""

    fill: Callable[[Path], None]


def commit(folder: Path, fill: Callable[[Path], None]) -> None:
    """Calls `fill` to write a temporary folder, which becomes `folder` if it succeeds."""

    def interruptibly(path: Path) -> None:
        holding.close()
        try:
            fill(path)
        finally:
            holding.enter_context(uninterrupted())

    checkpointer = ocp.Checkpointer(_Handler(), multiprocessing_options=_alone())
    with contextlib.ExitStack() as holding, contextlib.closing(checkpointer):
        holding.enter_context(uninterrupted())  # Orbax runs event loops before and after the filling
        try:
            checkpointer.save(folder, args=_Filling(interruptibly))
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(str(error).partition(" [")[0]) from error
