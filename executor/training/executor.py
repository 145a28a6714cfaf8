"""The Executor, the entry point for running a program."""

import contextlib
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Batch, BatchSource
from slotgraph.executor.data.workers.sharing import SharedSource
from slotgraph.executor.distributed.joining import check_joined
from slotgraph.executor.distributed.placement import (
    Placement,
    ask_for_devices,
    default_placement,
    placement_options,
)
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.runtime.compiled import BoundState, FusedStep, Step
from slotgraph.executor.runtime.pipeline import Pipeline
from slotgraph.executor.runtime.runner import Runner
from slotgraph.executor.runtime.synchronisation import Lockstep, synchronisation
from slotgraph.executor.runtime.worker_pipeline import WorkerPipeline
from slotgraph.executor.scope import Scope, global_scope, scope_of
from slotgraph.executor.system.timeline import Timeline, recording
from slotgraph.executor.tables.bookkeeping import IDS
from slotgraph.executor.tables.rows import ArrayRows, InitialRows
from slotgraph.executor.training.dataset_pass import Checkpointing, DatasetPass, Reporting, StepInfo
from slotgraph.executor.training.reports import PassResult, Progress
from slotgraph.executor.training.starting import current_session
from slotgraph.graph.errors import DataError, ProgramError, suggestion
from slotgraph.graph.ir import Graph
from slotgraph.graph.layout.groups import Layout
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.plans.planner import plan_step
from slotgraph.graph.plans.stages import plan_stages
from slotgraph.graph.plans.step import StepPlan
from slotgraph.graph.program import Program, Variable, default_main_program

PathLike = str | os.PathLike[str]
FetchList = Sequence[Variable | str] | Variable | str | None


@dataclass
class _Compilations:
    """What has been compiled from one graph."""

    steps: dict[Any, Step] = field(default_factory=dict)  # by the layout that they need
    planned: dict[Any, Step] = field(default_factory=dict)  # by the layout that they were planned from
    test_clone: Program | None = None


class Executor:
    """Compiles programs when it first runs them, and keeps what it has compiled.

    State lives in `scope`, or else in the global scope. A loaded inference model has a scope of its own.

    Each batch is shared among `devices` devices of each worker, virtual ones on a CPU. `sharding` overrides
    the planner for some tables, by name: "replicated", "table_wise" or "row_wise". With a `table_budget`,
    such as "2GB", a device holds no more of the tables than that; the rest is in the host's memory or, given
    `table_dir`, in a scratch file there. With `sync_every`, each of several workers has a copy of the state,
    and they merge their changes after so many steps. A `table_dtype` of "bfloat16" halves the tables' memory,
    and such a `product_dtype` rounds the operands of layers in training. These settings stay with the scope
    until an executor changes them.
    """

    traces_non_finite = False  # as `debug` does, at no cost until a step fails

    def __init__(
        self,
        *,
        scope: Scope | None = None,
        devices: int | None = None,
        sharding: Mapping[str, str] | None = None,
        table_budget: int | str | None = None,
        table_dir: PathLike | None = None,
        sync_every: int | None = None,
        table_dtype: str | None = None,
        product_dtype: str | None = None,
    ) -> None:
        check_joined()
        self._scope = scope
        self._options = placement_options(
            devices, table_budget, table_dir, sharding, sync_every, table_dtype, product_dtype
        )
        ask_for_devices(devices or 1)
        self._placed(scope or global_scope())  # so that a load reads straight into place
        self._compilations: WeakKeyDictionary[Graph, _Compilations] = WeakKeyDictionary()

    def run(
        self,
        program: Program | None = None,
        feed: Any = None,
        fetch_list: FetchList = None,
        *,
        debug: bool = False,
        trace: PathLike | None = None,
    ) -> list[Any]:
        """Runs a program once, and returns the fetched values. A program with an optimizer takes a step.

        `feed` is a dict by name, a data frame or an Arrow table; without one, the program's started
        DataLoader gives the batch. `fetch_list` holds variables or names, and `"x@GRAD"` is a gradient.
        With `debug`, a non-finite loss or gradient is traced to the op that made it. A pipeline writes
        the times of its stages to the file `trace`, which Perfetto opens.
        """
        program = _program(program)
        fetches, graph, scope = fetch_names(program, fetch_list), program.graph, self.scope_for(program)
        if graph.of_kind("initialize"):
            _initialize(program, scope)
            return [scope.get(name) for name in fetches]
        trains = bool(graph.of_kind("optimize"))
        if not (fetches or trains or graph.of_kind("assign")):
            return []
        # This comes first, since asking a loader for its batch may restore a checkpoint.
        feed = _feed(program, feed)
        if trains and (session := current_session()):
            session.check_training(program, scope)
        metrics = [op.output for op in graph.of_kind("metric")] if trains else []
        step, state = self.compiled(program, (*fetches, *metrics), scope)
        accumulators = scope.training_metrics if trains else scope.evaluation_metrics
        with _tracing(program, trace) as timeline:
            sync = synchronisation(scope, trains=bool(step.plan.written), whole_batches=True)
            runner = Runner(
                step,
                state,
                scope,
                accumulators,
                sync,
                debug=debug or self.traces_non_finite,
                timeline=timeline,
            )
            runner.launch(runner.prepare([runner.bind(feed)], None, 1), 0, 1)
        result = runner.finish()
        values = [runner.value(result, name) for name in step.plan.graph.results[: len(fetches)]]
        sync.exchange_if_due()
        return values

    def train_from_dataset(
        self,
        program: Program | None = None,
        dataset: BatchSource | None = None,
        fetch_list: FetchList = None,
        fetch_info: Sequence[str] | None = None,
        print_period: int | None = 100,
        debug: bool = False,
        *,
        callback: Callable[[StepInfo], object] | None = None,
        trace: PathLike | None = None,
    ) -> PassResult:
        """Trains on every batch of a dataset or loader, and returns this pass's loss and metrics.

        Every `print_period` steps the fetched values are printed, labelled by `fetch_info`. `callback` is
        called after each step or, if it is a `Callback`, when it is due. `debug` prints where the time
        went, and traces a NaN to its op. `trace` is as for `run`.
        """
        program = _program(program)
        if not program.graph.of_kind("optimize"):
            raise ProgramError("the program has nothing to train: call an optimizer's minimize(loss) first")
        fetches = fetch_names(program, fetch_list)
        labels, period, scope = _labels(fetches, fetch_info), _period(print_period), self.scope_for(program)
        session, sync = current_session(starting_pass=True), synchronisation(scope, trains=True)
        source = _source(dataset, program, sync, callback)
        if features := getattr(source, "features", None):
            scope.encoded_feeds.update(feature.name for feature in features.spec.features)
        with _tracing(program, trace) as timeline:
            reporting = Reporting(labels, period, callback, False, debug, timeline)
            if session is None:
                return self._pass(program, source, sync, fetches, reporting)
            session.check_training(program, scope)
            with session.passing(source) as record:
                return self._pass(program, source, sync, fetches, reporting, Checkpointing(session, record))

    def infer_from_dataset(
        self,
        program: Program | None = None,
        dataset: BatchSource | None = None,
        fetch_list: FetchList = None,
        fetch_info: Sequence[str] | None = None,
        print_period: int | None = None,
        debug: bool = False,
        *,
        callback: Callable[[StepInfo], object] | None = None,
        collect: bool = False,
    ) -> PassResult:
        """Runs a pass like `train_from_dataset`, but on the program's test clone, so no state changes.

        A metric whose inputs the dataset lacks is left out. With `collect`, the result's `outputs` holds
        each fetched value for the whole dataset.
        """
        program = _program(program)
        compilations = self._compilations.setdefault(program.graph, _Compilations())
        compilations.test_clone = compilations.test_clone or program.clone(for_test=True)
        fetches = fetch_names(program, fetch_list)
        reporting = Reporting(_labels(fetches, fetch_info), _period(print_period), callback, collect, debug)
        sees_all = isinstance(callback, Progress) and callback.whole_batches
        sync = synchronisation(self.scope_for(program), trains=False, whole_batches=sees_all)
        source = _source(dataset, program, sync, callback)
        return self._pass(compilations.test_clone, source, sync, fetches, reporting)

    def _placed(self, scope: Scope) -> Scope:
        if self._options:
            scope.placement = replace(default_placement(), workers=scope.placement.workers, **self._options)
        return scope

    def scope_for(self, program: Program) -> Scope:
        return self._placed(scope_of(program, self._scope))

    def compiled(self, program: Program, fetches: tuple[str, ...], scope: Scope) -> tuple[Step, BoundState]:
        """Returns the step for these fetches, compiled for the scope's table layout, and its state."""
        graph, placement = program.graph, scope.placement
        request = (fetches, native.has_kernels(), placement)
        binding = scope.bindings.get(graph, {}).get(request)
        if binding is None:
            step = self._planned(graph, request, scope.resident())
            _check_not_overwritten(program, step.plan.graph, scope)
            _check_sharded_names(placement, graph, scope)
            binding = step, BoundState(step, scope)
            scope.bindings.setdefault(graph, {})[request] = binding
        return binding

    def _planned(
        self, graph: Graph, request: tuple[tuple[str, ...], bool, Placement], resident: Layout
    ) -> Step:
        """Plans a step once for each layout. Each validation binds the same one to new weights."""
        (fetches, _, placement), known = request, self._compilations.setdefault(graph, _Compilations())
        if (start := (request, frozenset(resident.items()))) not in known.planned:
            cluster = placement.cluster(graph)
            plan = plan_step(graph, fetches, resident, cluster)
            key = (request, frozenset(plan.layout.items()))
            step = known.steps[key] = known.steps.get(key) or _step(plan, graph, placement)
            if not step.id_passes:
                plans = (
                    plan_step(each, each.results, resident | plan.layout, cluster) for each in plan.id_passes
                )
                step.id_passes = [_step(each, graph, placement) for each in plans]
            known.planned[start] = step
        return known.planned[start]

    def _pass(
        self,
        program: Program,
        dataset: SharedSource,
        sync: Lockstep,
        fetches: tuple[str, ...],
        reporting: Reporting,
        checkpointing: Checkpointing | None = None,
    ) -> PassResult:
        record = checkpointing.record if checkpointing else None
        graph, scope = program.graph, self.scope_for(program)
        batches = dataset.batches(record.cursor if record else None)
        if record and record.finished:
            return PassResult.from_totals(record.totals)
        metrics = [op.output for op in graph.of_kind("metric")]
        with contextlib.ExitStack() as on_error:
            on_error.callback(batches.close)
            if metrics and not graph.of_kind("optimize") and (first := next(batches, None)) is not None:
                missing = {op.output for op in graph.of_kind("feed")} - set(first.block.columns)
                metrics = [name for name in metrics if missing.isdisjoint(graph.ancestors([name]))]
                batches = _preceded(first, batches)
            step, state = self.compiled(program, (*fetches, *metrics), scope)
            on_error.pop_all()  # from here the feed thread owns the batches
        accumulators = record.accumulators if record else {}
        debug, timeline = reporting.debug, reporting.timeline
        runner = Runner(
            step, state, scope, accumulators, sync, debug=debug or self.traces_non_finite, timeline=timeline
        )
        return DatasetPass(runner, len(fetches), reporting, checkpointing).run(dataset, batches)


def _step(plan: StepPlan, graph: Graph, placement: Placement) -> Step:
    if not plan.graph.pipelined and not (mesh := placement.mesh(graph, None)).is_partial:
        return FusedStep(plan, mesh)
    stages = plan_stages(plan)
    meshes = [placement.mesh(graph, stage.step.stage) for stage in stages]
    kind = WorkerPipeline if meshes[0].workers.count > 1 else Pipeline
    return kind(plan, stages, meshes, placement.replicas(graph))


def _tracing(program: Program, path: PathLike | None) -> contextlib.AbstractContextManager[Timeline | None]:
    if path is not None and not program.graph.pipelined:
        raise ProgramError("trace= records a pipeline's stages, and this program has none; see debug=True")
    if path is None:
        return contextlib.nullcontext()
    return recording(f"{path}.{worker}" if (worker := current_workers().index) else path)


def _check_sharded_names(placement: Placement, graph: Graph, scope: Scope) -> None:
    tables = [op.output for op in graph.of_kind("table")]
    for name, _ in placement.sharding:
        if name not in tables and (name in graph.types or name not in scope):
            raise ProgramError(f"sharding names {name!r}, which is not a table{suggestion(name, tables)}")


def _source(dataset: BatchSource | None, program: Program, sync: Lockstep, callback: object) -> SharedSource:
    if dataset is None or not hasattr(dataset, "batches"):
        raise DataError(f"a pass needs a dataset or a DataLoader, not {dataset!r}")
    whole = callback.whole_batches if isinstance(callback, Progress) else callback is not None
    return sync.source(dataset, program.graph, whole_batches=whole)


def _preceded(first: Batch, rest: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
    with contextlib.closing(rest):
        yield first
        yield from rest


def _program(program: Program | None) -> Program:
    if not isinstance(program, Program | None):
        raise ProgramError(f"the first argument is a Program, not a {type(program).__name__}")
    return program or default_main_program()


def fetch_names(program: Program, fetch_list: FetchList) -> tuple[str, ...]:
    fetches = [fetch_list] if isinstance(fetch_list, Variable | str) else fetch_list or []
    for fetch in fetches:
        if not isinstance(fetch, Variable | str):
            raise ProgramError(f"fetch_list holds variables or their names, not a {type(fetch).__name__}")
        # Programs number their variables alike, so another program's name could match one here by accident.
        computed = isinstance(fetch, Variable) and fetch.op.kind not in STATE_KINDS and fetch.name in program
        if computed and not program.holds(fetch):  # type: ignore[arg-type]
            raise ProgramError(f"cannot fetch {fetch}: it belongs to another program")
    return tuple(fetch if isinstance(fetch, str) else fetch.name for fetch in fetches)


def _labels(fetches: Sequence[str], fetch_info: Sequence[str] | None) -> Sequence[str]:
    if fetch_info is not None and len(fetch_info) != len(fetches):
        raise ProgramError(f"fetch_info has {len(fetch_info)} labels for {len(fetches)} fetched values")
    return fetch_info or fetches


def _period(print_period: int | None) -> int | None:
    if print_period is not None and print_period < 1:
        raise ProgramError(f"print_period is a number of steps, or None for no printing, not {print_period}")
    return print_period


def _feed(program: Program, feed: Any) -> Any:
    if feed is None:
        readers = [reader for reader in program.readers if reader.started]
        if program.readers and len(readers) != 1:
            raise DataError(
                f"with no feed, one of the program's loaders must be started, and {len(readers)} are"
            )
        return readers[0].next_batch() if readers else {}
    if isinstance(feed, dict):
        feed = {key.name if isinstance(key, Variable) else key: value for key, value in feed.items()}
        producers = program.graph.producers
        for name in feed:
            producer = producers.get(name)
            if producer is not None and producer.kind != "feed":
                raise DataError(
                    f"{name!r} cannot be fed: only variables from data() can; set state with Scope.set"
                )
    return feed


def _initialize(startup: Program, scope: Scope) -> None:
    for op in startup.graph.of_kind("initialize"):
        name, type = op.output, op.type
        scope.put(
            name, InitialRows(name, type.shape, type.dtype, op.attrs["initializer"], startup.random_seed)
        )
        if name in startup.users:
            scope.declared_by[name] = startup.users[name]
        earlier = scope.startups.get(name, [])
        scope.startups[name] = [*(program for program in earlier if program is not startup), startup]
    keyed = {op.output for op in startup.graph.of_kind("initialize") if op.type.keyed}
    for table in sorted(name for name in keyed if name.rpartition("@")[0] not in keyed):
        scope.put(table + IDS, ArrayRows(np.zeros(0, np.uint64)))
    scope.reset_metrics()
    scope.capacities.clear()
    if startup.trained:
        scope.ready_to_train(startup.trained)


def _check_not_overwritten(program: Program, graph: Graph, scope: Scope) -> None:
    """Refuses to run on weights that another model's startup program has since initialised.

    Automatic names such as `fc_0.w` collide when two models share a scope.
    """
    for op in graph.of_kind(*STATE_KINDS):
        automatic = op.output.partition(".")[0] in program.automatic_state
        if automatic and program.startup in scope.startups.get(op.output, [])[:-1]:
            raise ProgramError(
                f"{op.output!r} has since been initialised by another program's startup program; "
                "give each model a Scope of its own, with scope_guard or Executor(scope=...)"
            )
