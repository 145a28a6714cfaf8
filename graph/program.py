"""Programs, which are graphs under construction, and their variables, with Python's operators."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from slotgraph.graph import serialization
from slotgraph.graph.errors import ProgramError, listed, suggestion
from slotgraph.graph.ir import Graph, Op, Stage
from slotgraph.graph.placement import current_stage
from slotgraph.graph.printer import format_graph
from slotgraph.graph.registry import definition, infer_types
from slotgraph.graph.source import caller, fail
from slotgraph.graph.specs import ArrayData, plain
from slotgraph.graph.types import dtype_name
from slotgraph.graph.verifier import check_operands


def _operator(kind: str, *, reflected: bool = False) -> Callable[..., "Variable"]:
    def method(x: Any, y: Any) -> "Variable":
        return combine(kind, y, x) if reflected else combine(kind, x, y)

    return method


class Variable:
    """A value that a program will compute. `==` compares handles; `equal()` compares values."""

    __array_ufunc__ = None  # NumPy then leaves `array * variable` to us

    def __init__(self, program: "Program", name: str, op: Op) -> None:
        self.program = program
        self.name = name
        self.op = op
        self.type = op.types[op.outputs.index(name)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def lod_level(self) -> int:
        """1 for a variable-length value, otherwise 0."""
        return int(self.type.sequence is not None)

    def astype(self, dtype: Any) -> "Variable":
        return cast(self, dtype)

    def reshape(self, shape: Sequence[int]) -> "Variable":
        return apply("reshape", self, shape=shape)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)

    def __neg__(self) -> "Variable":
        return apply("negative", self)

    def __abs__(self) -> "Variable":
        return apply("absolute", self)

    def __invert__(self) -> "Variable":
        return apply("logical_not", self)

    def __getitem__(self, key: Any) -> "Variable":
        return index(self, key)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            fail(f"== does not compare values; use equal({self.name}, {other!r})")
        return isinstance(other, Variable) and (self.op, self.name) == (other.op, other.name)

    def __hash__(self) -> int:
        return hash((self.op, self.name))

    def __bool__(self) -> NoReturn:
        fail(f"{self.name!r} has no value until the program runs; choose between values with where()")

    def __iter__(self) -> NoReturn:
        fail(f"{self.name!r} is one variable, where a list of them was expected")

    def __repr__(self) -> str:
        return f"<Variable {self.name}: {self.type}>"


class Program:
    """A list of ops. A main program computes; its startup program gives the state its first values."""

    def __init__(self) -> None:
        self.readers: list[Any] = []  # loaders that feed it when `run` is given no feed
        self.startup: Program | None = None
        self.trained: list[Program] = []  # on a startup program: its main programs that have an optimizer
        self.users: dict[str, Program] = {}  # on a startup program: who declared each piece of state
        self.scope: Any = None  # set on a loaded model, which brings its own weights
        self.automatic_state: set[str] = set()  # state whose name the user didn't choose
        self._ops: list[Op] = []
        self._producers: dict[str, Op] = {}
        self._counters: Counter[str] = Counter()
        self._seed: int | None = None
        self._main: Program | None = None
        self._declared_by: dict[str, Op] = {}  # unlike the producers, the same in every clone
        self._graph: Graph | None = None

    @property
    def random_seed(self) -> int:
        """The seed for initial values and dropout. Set it on the main program or on its startup program."""
        for program in (self, self.startup, self._main):
            if program is not None and program._seed is not None:
                return program._seed
        return 0

    @random_seed.setter
    def random_seed(self, seed: int) -> None:
        if not isinstance(plain(seed), int):
            fail(f"random_seed is an integer, not {seed!r}")
        self._seed = int(seed)

    @property
    def graph(self) -> Graph:
        """The program as it stands. The same object comes back until the program changes."""
        seed = self.random_seed
        if self._graph is None or self._graph.seed != seed:
            self._graph = Graph(tuple(self._ops), seed=seed)
        return self._graph

    def var(self, name: str) -> Variable:
        """Returns the variable with this name."""
        if name not in self._producers:
            fail(f"the program has no variable {name!r}{suggestion(name, self._producers)}")
        return Variable(self, name, self._producers[name])

    def list_vars(self) -> list[Variable]:
        """Returns every variable, in the order of declaration."""
        return [self.var(name) for name in self._producers]

    def all_parameters(self) -> list[Variable]:
        """Returns the weights and tables, frozen ones included."""
        return [self.var(op.output) for op in self._ops if op.kind in ("parameter", "table")]

    def clone(self, for_test: bool = False) -> "Program":
        """Returns a copy that shares this program's state.

        A test clone changes no state, and has no dropout.
        """
        ops = (definition(op.kind).for_test(op) for op in self._ops) if for_test else self._ops
        copy = Program.from_graph(Graph(tuple(op for op in ops if op is not None)))
        copy.readers, copy.startup, copy.automatic_state = self.readers, self.startup, self.automatic_state
        copy._seed, copy._main, copy._declared_by = self._seed, self._main or self, dict(self._declared_by)
        copy.scope = self.scope
        copy._counters = self._counters.copy()
        return copy

    def to_json(self) -> str:
        """Returns the program in its versioned JSON format."""
        return serialization.dumps(self.graph)

    @staticmethod
    def from_json(text: str) -> "Program":
        """Loads a program that `to_json` wrote. It is verified, and nothing in it is run."""
        return Program.from_graph(serialization.loads(text))

    @staticmethod
    def from_graph(graph: Graph) -> "Program":
        program = Program()
        program._seed = graph.seed
        for op in graph.ops:
            program._add(op)
        return program

    def __str__(self) -> str:
        return format_graph(self.graph)

    def __repr__(self) -> str:
        graph = self.graph
        weights = sum(
            math.prod(op.type.shape) for op in graph.of_kind("parameter", "table") if not op.type.keyed
        )
        feeds = listed(op.output for op in graph.of_kind("feed"))
        return f"Program({len(graph.ops):,} ops, {weights:,} weights, feeds: {feeds or 'none'})"

    def __contains__(self, name: str) -> bool:
        return name in self._producers

    def unique_name(self, prefix: str) -> str:
        while True:
            name = f"{prefix}_{self._counters[prefix]}"
            self._counters[prefix] += 1
            if name not in self._producers:
                return name

    def append(
        self, kind: str, inputs: Sequence[Variable] = (), names: Sequence[str] | None = None, /, **attrs: Any
    ) -> tuple[Variable, ...]:
        """Type-checks an op, adds it, and returns its outputs."""
        attrs = {name: plain(value) for name, value in attrs.items()}
        for variable in inputs:
            if not self.holds(variable):
                fail(f"{kind}: {variable.name!r} belongs to another program")
        try:
            check_operands(kind, [variable.op for variable in inputs])
            types = infer_types(kind, [variable.type for variable in inputs], attrs)
        except ProgramError as error:
            shown = ", ".join(f"{variable.name}: {variable.type}" for variable in inputs)
            fail(f"{kind}({shown or ', '.join(names or ())}): {error}")
        outputs = tuple(names or (self.unique_name(kind) for _ in types))
        for name in outputs:
            if name in self._producers:
                earlier = self._producers[name].source
                fail(f"the name {name!r} is taken" + (f" by the variable from {earlier}" if earlier else ""))
        operands = tuple(variable.name for variable in inputs)
        self._add(Op(kind, operands, outputs, types, attrs, caller(), current_stage.get()))
        return tuple(self.var(name) for name in outputs)

    def place(self, stages: Mapping[str, Stage]) -> None:
        """Assigns a stage to each op, by the name of its output."""
        self._ops = [replace(op, stage=stages.get(op.output)) if op.outputs else op for op in self._ops]
        self._producers = {name: op for op in self._ops for name in op.outputs}
        self._graph = None

    def holds(self, variable: Variable) -> bool:
        """Returns whether the variable belongs to this program, or to its original when it was cloned."""
        return self._declared_by.get(variable.name) is variable.program._declared_by[variable.name]

    def paired_startup(self) -> "Program":
        if self.startup is None:
            self._pair(default_startup_program())
        assert self.startup is not None
        return self.startup

    def _pair(self, startup: "Program") -> None:
        self.startup = startup
        startup._main = startup._main or self

    def _add(self, op: Op) -> None:
        self._ops.append(op)
        self._producers.update(dict.fromkeys(op.outputs, op))
        self._declared_by.update(dict.fromkeys(op.outputs, op))
        self._graph = None


_GLOBAL_PROGRAMS = (Program(), Program())
_GLOBAL_PROGRAMS[0]._pair(_GLOBAL_PROGRAMS[1])
_programs = ContextVar("programs", default=_GLOBAL_PROGRAMS)


def default_main_program() -> Program:
    """Returns the program that declarations go to."""
    return _programs.get()[0]


def default_startup_program() -> Program:
    """Returns the program that initialises the state of the default main program."""
    return _programs.get()[1]


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Makes these the default programs within the block."""
    startup = startup_program or main_program.startup or default_startup_program()
    if startup is main_program:
        fail("the main program and the startup program must be two programs")
    main_program._pair(startup)
    token = _programs.set((main_program, startup))
    try:
        yield
    finally:
        _programs.reset(token)


def program_of(*operands: object) -> Program:
    """Returns the program for an op on these operands: their own, or a clone of it that a guard selected."""
    variables = [operand for operand in operands if isinstance(operand, Variable)]
    current = default_main_program()
    guarded = _programs.get() is not _GLOBAL_PROGRAMS
    if not variables or (guarded and all(map(current.holds, variables))):
        return current
    holders = (each.program for each in variables if all(map(each.program.holds, variables)))
    return next(holders, variables[0].program)


def apply(kind: str, /, *inputs: Variable, **attrs: Any) -> Variable:
    """Adds an op that has one output."""
    return program_of(*variables(kind, *inputs)).append(kind, inputs, **attrs)[0]


def variables(function: str, *operands: object) -> tuple[Variable, ...]:
    """Checks that the operands are variables, and returns them."""
    for operand in operands:
        if not isinstance(operand, Variable):
            fail(f"{function} takes variables, not a {type(operand).__name__}; see data() and constant()")
    return operands  # type: ignore[return-value]


def constant_in(program: Program, value: Any, dtype: Any = None) -> Variable:
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        fail(f"expected a variable or numbers, not {value!r}")
    natural = {"b": "bool", "f": "float32"}.get(
        given.dtype.kind, "uint64" if given.dtype == "uint64" else "int64"
    )
    with np.errstate(all="ignore"):
        array = given.astype(natural if dtype is None else dtype_name(dtype))
    kept = np.isfinite(array) == np.isfinite(given) if array.dtype.kind == "f" else array == given
    if not kept.all():
        fail(f"the constant {value!r} does not fit {array.dtype}")
    return program.append("constant", value=ArrayData.of(array))[0]


Operand = Variable | float | np.ndarray


def as_variables(*operands: Operand) -> list[Variable]:
    """Converts plain operands to constants of the variables' dtype. A plain float makes all float32."""
    program = program_of(*operands)
    plain = [operand for operand in operands if not isinstance(operand, Variable)]
    given = [operand for operand in operands if isinstance(operand, Variable)]
    floats = any(np.asarray(value).dtype.kind == "f" for value in plain)
    dtype = "float32" if floats else given[0].dtype if given else None
    return [
        (cast(operand, "float32") if floats else operand)
        if isinstance(operand, Variable)
        else constant_in(program, operand, dtype)
        for operand in operands
    ]


def combine(kind: str, x: Operand, y: Operand) -> Variable:
    """Adds a binary op. Division and powers are always in float32."""
    operands = as_variables(x, y)
    if kind in ("divide", "power"):
        operands = [cast(operand, "float32") for operand in operands]
    return apply(kind, *operands)


def cast(x: Variable, dtype: Any) -> Variable:
    """Converts to float32, int64, uint64 or bool."""
    variables("cast", x)
    return x if x.dtype == dtype_name(dtype) else apply("cast", x, dtype=dtype_name(dtype))


def index(x: Variable, key: Any) -> Variable:
    entries = list(key) if isinstance(key, tuple) else [key]
    if not all(
        entry is None or entry is ... or isinstance(entry, int | np.integer | slice) for entry in entries
    ):
        fail(f"{x.name!r} is indexed with integers, slices, None and '...'; look rows up with embedding()")
    if ... in entries:
        at = entries.index(...)
        used = sum(entry is not None for entry in entries) - 1
        entries[at : at + 1] = [slice(None)] * (len(x.shape) - used)
    stored = [
        (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else entry for entry in entries
    ]
    return apply("index", x, key=stored) if stored else x
