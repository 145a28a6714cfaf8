"""Paddle's fleet calls, for a job of one process. Training is always synchronous."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import slotgraph as sg
from slotgraph.executor.compilation_cache import enable_compilation_cache
from slotgraph.executor.feed.data_generator import MultiSlotDataGenerator, MultiSlotStringDataGenerator
from slotgraph.graph.errors import ProgramError

if TYPE_CHECKING:
    from slotgraph.executor.checkpoint.state import PathLike
    from slotgraph.graph.optimizers import Optimizer

__all__ = [
    "DistributedStrategy",
    "MultiSlotDataGenerator",
    "MultiSlotStringDataGenerator",
    "distributed_optimizer",
    "init",
    "init_worker",
    "is_first_worker",
    "main_program",  # noqa: F822
    "save_inference_model",
    "save_persistables",
    "stop_worker",
    "util",
    "worker_index",
    "worker_num",
]

_WORKER_COUNTS = ("PADDLE_TRAINERS_NUM", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_initialized = False
_main_program: "sg.Program | None" = None


class DistributedStrategy:
    """Paddle's settings are refused by name, except those that ask for synchronous training."""

    a_sync = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "a_sync" or value:
            raise ProgramError(
                f"the strategy {name}={value!r} is not supported: training is always synchronous"
            )


def init() -> None:
    """Begin a job, and turn on the persistent compilation cache."""
    global _initialized
    for variable in _WORKER_COUNTS:
        if os.environ.get(variable, "1") != "1":
            raise ProgramError(
                f"{variable} asks for {os.environ[variable]} workers, but a job has one process"
            )
    enable_compilation_cache()
    _initialized = True


def _require_init(call: str) -> None:
    if not _initialized:
        raise ProgramError(f"call fleet.init() before fleet.{call}")


def init_worker() -> None:
    """Wait until every worker is ready to train."""
    _require_init("init_worker()")


def stop_worker() -> None:
    """Wait until every worker has finished."""
    _require_init("stop_worker()")


def worker_index() -> int:
    """This worker's number, from 0."""
    return 0


def worker_num() -> int:
    """The number of workers."""
    return 1


def is_first_worker() -> bool:
    """Whether this is worker 0."""
    return worker_index() == 0


class _DistributedOptimizer:
    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer = optimizer

    def minimize(self, loss: "sg.Variable", **options: Any) -> "list[sg.Variable]":
        global _main_program
        trained = self._optimizer.minimize(loss, **options)
        _main_program = trained[0].program
        return trained


def distributed_optimizer(
    optimizer: "Optimizer", strategy: DistributedStrategy | None = None
) -> _DistributedOptimizer:
    """The optimizer, whose `minimize` also sets `fleet.main_program`."""
    _require_init("distributed_optimizer()")
    if not isinstance(strategy, DistributedStrategy | None):
        raise ProgramError(f"strategy is a fleet.DistributedStrategy, not {strategy!r}")
    return _DistributedOptimizer(optimizer)


def _program(given: "sg.Program | None" = None) -> "sg.Program":
    return given or _main_program or sg.default_main_program()


def __getattr__(name: str) -> "sg.Program":
    if name != "main_program":
        raise AttributeError(f"module 'slotgraph.fleet' has no attribute {name!r}")
    return _program()


def save_persistables(
    executor: "sg.Executor", dirname: "PathLike", main_program: "sg.Program | None" = None
) -> None:
    """`slotgraph.save_persistables`, for `fleet.main_program` unless another is given."""
    sg.save_persistables(executor, dirname, _program(main_program))


def save_inference_model(
    executor: "sg.Executor",
    dirname: "PathLike",
    feeded_var_names: "Sequence[sg.Variable | str]",
    target_vars: "Sequence[sg.Variable] | sg.Variable",
    main_program: "sg.Program | None" = None,
) -> None:
    """`slotgraph.save_inference_model`, with Paddle's order of arguments."""
    sg.save_inference_model(dirname, feeded_var_names, target_vars, executor, program=_program(main_program))


class _Util:
    def print_on_rank(self, message: object, rank_id: int) -> None:
        """Print on one worker only."""
        if worker_index() == rank_id:
            print(message, flush=True)

    def get_file_shard(self, files: Sequence[str]) -> list[str]:
        """This worker's share of the files."""
        return list(files[worker_index() :: worker_num()])


util = _Util()
