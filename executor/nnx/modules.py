"""A Flax NNX module as a pure function of its parameters and inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from slotgraph.executor.nnx.tracing import trace
from slotgraph.executor.nnx.translation import add_trace
from slotgraph.graph.builder.state import layer_name, make_parameter
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.initializers import Assign
from slotgraph.graph.program import Variable, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import TensorType

_dropout = core.Primitive("dropout")
_dropout.def_abstract_eval(lambda x, *, rate: x)


class _MarkedDropout(nnx.Dropout):
    """Emits a marker that becomes our own dropout, which is keyed by example and which a test clone drops."""

    def __call__(self, inputs: Any, *, deterministic: bool | None = None, rngs: Any = None) -> Any:
        if self.rate == 0 or (self.deterministic if deterministic is None else deterministic):
            return inputs
        if self.broadcast_dims:
            raise ProgramError("Dropout with broadcast_dims is not supported")
        return _dropout.bind(inputs, rate=float(self.rate))


def _path(parts: Sequence[Any]) -> str:
    return ".".join(map(str, parts))


def _leaves(state: Any) -> dict[str, Any]:
    return {_path(path): jax.tree.leaves(each) for path, each in nnx.to_flat_state(state)}


def _as_function(module: Any) -> tuple[Callable[..., Any], dict[str, np.ndarray]]:
    """Returns a pure function of the module's parameters and then its inputs, and the parameters' values."""
    structure, parameters, rest = nnx.split(module, nnx.Param, ...)
    arrangement: Any = jax.tree.structure(parameters)

    def call(*arguments: Any) -> Any:
        values, inputs = arguments[: arrangement.num_leaves], arguments[arrangement.num_leaves :]
        copy = nnx.merge(
            structure, jax.tree.unflatten(arrangement, values), jax.tree.map(lambda leaf: leaf, rest)
        )
        for path, part in nnx.iter_graph(copy):
            if type(part) is nnx.Dropout:
                object.__setattr__(part, "__class__", _MarkedDropout)
            elif isinstance(part, nnx.BatchNorm) and not part.use_running_average:
                raise ProgramError(
                    f"its BatchNorm {_path(path)!r} mixes the examples of a batch; use batch_norm() between "
                    "two modules, or use_running_average=True for fixed statistics"
                )
        before, results = _leaves(nnx.state(copy)), copy(*inputs)
        for path, leaves in _leaves(nnx.state(copy)).items():
            if list(map(id, leaves)) != list(map(id, before.get(path, ()))):
                raise ProgramError(f"it changes {path!r} when it is called, but only an optimizer may do so")
        return results

    return call, {
        path if len(leaves) == 1 else f"{path}.{number}": np.asarray(leaf)
        for path, leaves in _leaves(parameters).items()
        for number, leaf in enumerate(leaves)
    }


def add_module(module: Any, inputs: Sequence[Variable], name: str | None) -> Any:
    program = program_of(*variables("flax_module", *inputs))
    if not isinstance(module, nnx.Module) or not callable(module):
        fail(f"flax_module takes an instance of a callable nnx.Module, not {module!r}")
    title = f"flax_module({type(module).__name__})"
    if len({(x.type.batched, x.type.sequence) for x in inputs}) != 1 or not inputs[0].type.batched:
        fail(f"{title}: it needs inputs with a batch axis, whose rows all count the same thing")
    try:
        function, values = _as_function(module)
        for path, value in values.items():
            if value.dtype != np.float32:
                raise ProgramError(f"its parameter {path!r} is {value.dtype}, but parameters are float32")
        traced = trace(
            function, [*(TensorType(each.shape) for each in values.values()), *(x.type for x in inputs)]
        )
        name = layer_name(program, "flax", name)
        parameters = [
            make_parameter(program, "parameter", value.shape, None, f"{name}.{path}", Assign(value))
            for path, value in values.items()
        ]
        return add_trace(program, *traced, [*parameters, *inputs])
    except ProgramError as error:
        fail(f"{title}: " + str(error).partition("\n  at ")[0])
