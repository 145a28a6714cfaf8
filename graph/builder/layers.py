"""Layer classes in Paddle's style. A layer creates its parameters when it is constructed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from slotgraph.graph.builder import elementwise, lookups, regularization, state
from slotgraph.graph.builder.shapes import unsqueeze
from slotgraph.graph.builder.state import Attr, layer_name, make_parameter
from slotgraph.graph.initializers import Constant, Initializer, XavierUniform
from slotgraph.graph.program import Variable, default_main_program
from slotgraph.graph.source import fail


class Layer:
    """A part of a model. Calling it adds its `forward` to the program, and all calls share its parameters."""

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Adds the layer's ops. A subclass defines it."""
        fail(f"{type(self).__name__} has no forward()")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def add_sublayer(self, name: str, sublayer: "Layer") -> "Layer":
        """Registers a sublayer, exactly as setting an attribute does."""
        setattr(self, name, sublayer)
        return sublayer

    def add_parameter(self, name: str, parameter: Variable) -> Variable:
        """Registers a parameter, exactly as setting an attribute does."""
        setattr(self, name, parameter)
        return parameter

    create_parameter = staticmethod(state.create_parameter)

    def named_parameters(self) -> list[tuple[str, Variable]]:
        """Returns this layer's parameters and then its sublayers', each once, with their attribute paths."""
        members, found = vars(self).items(), dict[Variable, str]()
        for name, member in members:
            if isinstance(member, Variable) and member.op.kind in ("parameter", "table"):
                found.setdefault(member, name)
        for name, member in members:
            for path, parameter in member.named_parameters() if isinstance(member, Layer) else ():
                found.setdefault(parameter, f"{name}.{path}")
        return [(path, parameter) for parameter, path in found.items()]

    def parameters(self) -> list[Variable]:
        """Returns this layer's parameters and then its sublayers', each once."""
        return [parameter for _, parameter in self.named_parameters()]


class LayerList(Layer):
    """A list of sublayers."""

    def __init__(self, sublayers: Iterable[Any] = ()) -> None:
        for sublayer in sublayers:
            self.append(sublayer)

    def append(self, sublayer: Any) -> None:
        self.add_sublayer(str(len(self)), sublayer)

    def __iter__(self) -> Iterator[Any]:
        return (member for member in vars(self).values() if callable(member))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: int | slice | str) -> Any:
        return vars(self)[key] if isinstance(key, str) else list(self)[key]


class Sequential(LayerList):
    """Applies layers or functions one after another. Each may be given as a (name, layer) pair."""

    def __init__(self, *layers: Callable[..., Any] | tuple[str, Layer]) -> None:
        for number, given in enumerate(layers):
            name, layer = given if isinstance(given, tuple) else (str(number), given)
            if not callable(layer):
                fail(f"Sequential takes layers as separate arguments, not a {type(layer).__name__}")
            setattr(self, name, layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


def _parameter(
    name: str, shape: list[int], attr: Attr, default: Initializer, kind: str = "parameter"
) -> Variable:
    return make_parameter(default_main_program(), kind, shape, attr, name, default)


def _name(kind: str, name: str | None) -> str:
    return layer_name(default_main_program(), kind, name)


class Linear(Layer):
    """Computes `x @ weight + bias` over the last axis. `bias_attr=False` leaves the bias out."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Attr = None,
        bias_attr: Attr | bool = None,
        name: str | None = None,
    ) -> None:
        name, attr = _name("linear", name), None if isinstance(bias_attr, bool) else bias_attr
        self.weight = _parameter(f"{name}.w", [in_features, out_features], weight_attr, XavierUniform())
        self.bias = (
            None if bias_attr is False else _parameter(f"{name}.b", [out_features], attr, Constant(0.0))
        )

    def forward(self, x: Variable) -> Variable:
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class Embedding(Layer):
    """An embedding table. Unlike `embedding`, it keeps every axis of the ids, and starts Xavier-uniform."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        sparse: bool = True,
        weight_attr: Attr = None,
        name: str | None = None,
    ) -> None:
        name, kind = _name("embedding", name), "table" if sparse else "parameter"
        self.weight = _parameter(
            f"{name}.w", [num_embeddings, embedding_dim], weight_attr, XavierUniform(), kind
        )
        self._options: dict[str, Any] = {"padding_idx": padding_idx, "is_sparse": sparse, "name": name}

    def forward(self, x: Variable) -> Variable:
        vectors = lookups.embedding(x, self.weight.shape, param_attr=self.weight.name, **self._options)
        return unsqueeze(vectors, -2) if x.shape[-1] == 1 else vectors


class BatchNorm1D(Layer):
    """Applies `batch_norm` to `[batch, features]` or `[batch, features, steps]`."""

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: Attr = None,
        bias_attr: Attr = None,
        name: str | None = None,
    ) -> None:
        name = _name("batch_norm", name)
        self.weight = _parameter(f"{name}.w", [num_features], weight_attr, Constant(1.0))
        self.bias = _parameter(f"{name}.b", [num_features], bias_attr, Constant(0.0))
        self._options: dict[str, Any] = {"momentum": momentum, "epsilon": epsilon, "name": name}

    def forward(self, x: Variable) -> Variable:
        return regularization.batch_norm(
            x, weight_attr=self.weight.name, bias_attr=self.bias.name, data_layout="NCHW", **self._options
        )


class PReLU(Layer):
    """Applies `prelu`, with slopes that start at `init`."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, weight_attr: Attr = None, name: str | None = None
    ) -> None:
        self.weight = _parameter(f"{_name('prelu', name)}.w", [num_parameters], weight_attr, Constant(init))

    def forward(self, x: Variable) -> Variable:
        return elementwise.prelu(x, self.weight)


class Dropout(Layer):
    """Applies `dropout`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, x: Variable) -> Variable:
        return regularization.dropout(x, self.p)


class ReLU(Layer):
    """Applies `relu`."""

    def forward(self, x: Variable) -> Variable:
        return elementwise.relu(x)


class Sigmoid(Layer):
    """Applies `sigmoid`."""

    def forward(self, x: Variable) -> Variable:
        return elementwise.sigmoid(x)
