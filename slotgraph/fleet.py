"""Paddle's fleet calls, for a job of one process or many."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from slotgraph.executor.data.python.data_generator import MultiSlotDataGenerator, MultiSlotStringDataGenerator
from slotgraph.executor.distributed.joining import join
from slotgraph.executor.distributed.partition import even_edges
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.graph.errors import ProgramError, check_count, suggestion

if TYPE_CHECKING:
    import numpy as np

    from slotgraph.executor.system.locations import PathLike
    from slotgraph.executor.training.executor import Executor
    from slotgraph.graph.builder.optimizers import Optimizer
    from slotgraph.graph.builder.pipelining import PipelineOptimizer
    from slotgraph.graph.program import Program, Variable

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
    "shrink",
    "stop_worker",
    "util",
    "worker_index",
    "worker_num",
]

T = TypeVar("T")
_PLACEMENT = ("devices", "sharding", "table_budget", "table_dir", "table_dtype", "product_dtype")
_SETTINGS, _ASYNC_STEPS = (*_PLACEMENT, "a_sync", "a_sync_configs"), 16
_initialized = False
_main_program: "Program | None" = None


class DistributedStrategy:
    """The job's devices, sharding, tables' budget and dtypes, as an Executor takes them.

    `a_sync` asks for geo training, with an exchange every `a_sync_configs["k_steps"]` steps. Without
    `k_steps`, which in Paddle means fully asynchronous, it is every 16. Other settings are refused by name.
    """

    devices: int | None = None
    sharding: Mapping[str, str] | None = None
    table_budget: int | str | None = None
    table_dir: "PathLike | None" = None
    table_dtype: str | None = None
    product_dtype: str | None = None
    a_sync = False
    a_sync_configs: Mapping[str, Any] = MappingProxyType({})

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SETTINGS:
            hint = suggestion(name, _SETTINGS) or f"; its settings are {', '.join(_SETTINGS)}"
            raise ProgramError(f"the strategy {name}={value!r} is not supported{hint}")
        super().__setattr__(name, value)

    def _sync_every(self) -> int | None:
        configs = self.a_sync_configs or {}
        if not isinstance(configs, Mapping) or configs.keys() - {"k_steps"}:
            raise ProgramError(f"a_sync_configs takes only k_steps, unlike {configs!r}")
        check_count("k_steps", steps := configs.get("k_steps", 0), -1, ProgramError)
        if steps > 0 and not self.a_sync:
            raise ProgramError("k_steps has no effect without a_sync = True")
        return (steps if steps > 0 else _ASYNC_STEPS) if self.a_sync else None


def init() -> None:
    """Joins the job that this process was launched in, if any, and turns on the compilation cache."""
    global _initialized
    join()
    enable_compilation_cache()
    _initialized = True


def _require_init(call: str) -> None:
    if not _initialized:
        raise ProgramError(f"call fleet.init() before fleet.{call}")


def init_worker() -> None:
    """Waits until every worker is ready to train."""
    _require_init("init_worker()")
    current_workers().gather("in fleet.init_worker", {})


def stop_worker() -> None:
    """Waits until every worker has finished. In geo training, their copies then agree."""
    from slotgraph.executor.data.datasets.pass_hooks import end_passes

    _require_init("stop_worker()")
    end_passes()
    current_workers().gather("in fleet.stop_worker", {})


def worker_index() -> int:
    """Returns this worker's number, from 0."""
    return current_workers().index


def worker_num() -> int:
    """Returns the number of workers."""
    return current_workers().count


def is_first_worker() -> bool:
    """Returns whether this is worker 0."""
    return worker_index() == 0


class _DistributedOptimizer:
    """An optimizer whose `minimize` also makes the loss's program fleet's main program."""

    def __init__(self, optimizer: "Optimizer | PipelineOptimizer") -> None:
        self._optimizer = optimizer

    def minimize(self, loss: "Variable", **options: Any) -> "list[Variable]":
        global _main_program
        trained = self._optimizer.minimize(loss, **options)
        _main_program = trained[0].program
        return trained


def distributed_optimizer(
    optimizer: "Optimizer | PipelineOptimizer", strategy: DistributedStrategy | None = None
) -> _DistributedOptimizer:
    """Wraps an optimizer so that `minimize` also sets `fleet.main_program`. Executors follow the strategy."""
    _require_init("distributed_optimizer()")
    if not isinstance(strategy, DistributedStrategy | None):
        raise ProgramError(f"strategy is a fleet.DistributedStrategy, not {strategy!r}")
    if strategy is not None:
        from slotgraph.executor.distributed.placement import set_job_options

        set_job_options(
            **{name: getattr(strategy, name) for name in _PLACEMENT}, sync_every=strategy._sync_every()
        )
    return _DistributedOptimizer(optimizer)


def _program(given: "Program | None" = None) -> "Program":
    from slotgraph.graph.program import default_main_program

    return given or _main_program or default_main_program()


def __getattr__(name: str) -> "Program":
    if name != "main_program":
        raise AttributeError(f"module 'slotgraph.fleet' has no attribute {name!r}")
    return _program()


def save_persistables(
    executor: "Executor", dirname: "PathLike", main_program: "Program | None" = None
) -> None:
    """Calls `slotgraph.save_persistables`, for `fleet.main_program` unless another is given."""
    from slotgraph.executor.training import saving

    saving.save_persistables(executor, dirname, _program(main_program))


def save_inference_model(
    executor: "Executor",
    dirname: "PathLike",
    feeded_var_names: "Sequence[Variable | str]",
    target_vars: "Sequence[Variable] | Variable",
    main_program: "Program | None" = None,
) -> None:
    """Calls `slotgraph.save_inference_model`, with Paddle's order of arguments."""
    from slotgraph.executor.training import saving

    saving.save_inference_model(
        dirname, feeded_var_names, target_vars, executor, program=_program(main_program)
    )


def shrink(threshold: int | None = None) -> int:
    """Calls `Scope.shrink` on the scope where the last startup program ran.

    `threshold` is its `max_unseen_days`.
    """
    from slotgraph.executor.scope import global_scope, latest_scope

    return (latest_scope() or global_scope()).shrink(threshold)


class _Util:
    """Helpers that share files among the workers, wait for them, and exchange values."""

    def print_on_rank(self, message: object, rank_id: int) -> None:
        """Prints on one worker only."""
        if worker_index() == rank_id:
            print(message, flush=True)

    def get_file_shard(self, files: Sequence[T]) -> list[T]:
        """Returns this worker's consecutive share of the files.

        Some get none if there are fewer files than workers.
        """
        if isinstance(files, str):
            raise ProgramError(f"get_file_shard takes a list of files, not {files!r}")
        edges = even_edges(0, len(files), worker_num())
        return list(files[edges[worker_index()] : edges[worker_index() + 1]])

    def barrier(self) -> None:
        """Waits until every worker is here."""
        current_workers().gather("in fleet.util.barrier", {})

    def all_gather(self, input: Any) -> list[Any]:
        """Returns every worker's number, array or JSON data, in worker order."""
        if getattr(getattr(input, "dtype", None), "kind", "b") not in "biufU":
            raise ProgramError(f"all_gather cannot send an array of {input.dtype}")
        return [
            each["input"] for each in current_workers().gather("in fleet.util.all_gather", {"input": input})
        ]

    def all_reduce(self, input: Any, mode: str = "sum") -> "np.ndarray":
        """Returns the "sum", "max" or "min" of every worker's number or array, at full precision."""
        import numpy as np

        if mode not in ("sum", "max", "min"):
            raise ProgramError(f"mode is 'sum', 'max' or 'min', not {mode!r}")
        everyones = self.all_gather(np.asarray(input))
        if len({each.shape for each in everyones}) > 1:
            raise ProgramError(f"all_reduce was given the shapes {[list(each.shape) for each in everyones]}")
        return np.asarray(getattr(np.array(everyones), mode)(0))


util = _Util()
