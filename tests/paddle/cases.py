"""What `paddle_parity.py` compares. A case is written once, on `p`, which has either library's names."""

from collections.abc import Callable
from typing import Any

import numpy as np

RNG = np.random.default_rng(0)
LENGTHS = [2, 1, 3, 1, 2]
FEED = {
    "x": RNG.normal(size=(5, 3, 4)).astype(np.float32),
    "y": RNG.normal(size=(5, 3, 4)).astype(np.float32),
    "items": RNG.normal(size=(sum(LENGTHS), 2)).astype(np.float32),
    "ids": np.array([[0], [3], [1], [3], [2]]),
    "click": np.array([[1], [0], [0], [1], [0]], np.float32),
}
MATRIX = RNG.normal(size=(4, 4)).astype(np.float32)
Case = Callable[[Any], Any]


def given(p: Any, value: np.ndarray) -> Any:
    return p.ParamAttr(initializer=p.Assign(value))


def _unary(name: str, positive: bool = False) -> Case:
    return lambda p: getattr(p, name)(p.abs(p.x) if positive else p.x)


def _reduction(name: str) -> Case:
    return lambda p: getattr(p, name)(p.x, axis=[1], keepdim=True) + getattr(p, name)(p.x)


# Each gives a value, whose gradient for x or for the items is compared too. A name ends at its first space.
OPS: dict[str, Case] = {
    **{
        name: _unary(name)
        for name in ["abs", "exp", "square", "relu", "sigmoid", "tanh", "softsign", "softplus", "silu"]
    },
    **{name: _unary(name) for name in ["leaky_relu", "softmax", "log_softmax"]},
    **{name: _unary(name, positive=True) for name in ("log", "log1p", "sqrt")},
    **{name: _reduction(name) for name in ("sum", "mean", "max", "min")},
    "add": lambda p: p.add(x=p.x, y=p.y),
    "multiply": lambda p: p.multiply(p.x, p.y[:, :1]),
    "maximum": lambda p: p.maximum(p.x, p.y),
    "minimum": lambda p: p.minimum(p.x, p.y),
    "pow": lambda p: p.pow(p.abs(p.x), 1.5),
    "clip": lambda p: p.clip(p.x, min=-0.5, max=1.0),
    "where": lambda p: p.where(p.x > 0, p.x, p.y),
    "equal": lambda p: p.equal(p.x > 0, p.y > 0),
    "cast": lambda p: p.cast(p.x * 3, dtype="int64"),
    "argmax": lambda p: p.argmax(p.x, axis=1, keepdim=True),
    "gelu": lambda p: p.gelu(p.x, approximate=True),
    "gelu exact": lambda p: p.gelu(p.x, approximate=False),
    "prelu": lambda p: p.prelu(p.x, p.create_parameter([3], "float32", attr=given(p, MATRIX[0, :3]))),
    "matmul": lambda p: p.matmul(p.x, p.y, transpose_x=True),
    "einsum": lambda p: p.einsum("bij,bkj->bki", p.x, p.y),
    "reshape": lambda p: p.reshape(p.x, shape=[-1, 0, 2, 2]),
    "flatten": lambda p: p.flatten(p.reshape(p.x, [-1, 3, 2, 2]), start_axis=1, stop_axis=2),
    "unsqueeze": lambda p: p.unsqueeze(p.x, axis=[1, 3]),
    "squeeze": lambda p: p.squeeze(p.x[:, :1, :1], axis=[1, 2]),
    "transpose": lambda p: p.transpose(p.x, perm=[0, 2, 1]),
    "concat": lambda p: p.concat(x=[p.x, p.y], axis=1),
    "stack": lambda p: p.stack([p.x, p.y], axis=2),
    "split": lambda p: p.split(p.x, num_or_sections=[1, 3], axis=2)[1],
    "tile": lambda p: p.tile(p.x, [2, 3]),
    "cumsum": lambda p: p.cumsum(p.x, axis=1),
    # On y, so without a gradient: along an inner axis, Paddle gives every row the first one's.
    "gather": lambda p: p.gather(p.y, p.positions([3, 0, 3]), axis=2),
    "gather rows": lambda p: p.gather(p.create_parameter([4, 4], "float32", attr=given(p, MATRIX)), p.ids),
    "top_k": lambda p: p.top_k(p.x, 2, axis=1)[0],
    "top_k positions": lambda p: p.top_k(p.x, 3)[1],
    "one_hot": lambda p: p.one_hot(p.ids[:, 0], 4),
    "normalize": lambda p: p.normalize(p.x, axis=1),
    # Likewise, as Paddle's gradient adds epsilon to the length.
    "normalize tiny": lambda p: p.normalize(p.y * 1e-8, axis=1, epsilon=1e-12),
    "cosine_similarity": lambda p: p.reshape(p.cosine_similarity(p.x, p.y, axis=1), [-1, 4]),
    "cosine_similarity tiny": lambda p: p.reshape(
        p.cosine_similarity(p.x * 1e-7, p.y * 0.03, axis=1, eps=1e-8), [-1, 4]
    ),
    "log_loss": lambda p: p.log_loss(input=p.sigmoid(4 * p.x[:, 0, :1]), label=p.click, epsilon=1e-2),
    "binary_cross_entropy_with_logits": lambda p: p.binary_cross_entropy_with_logits(
        p.x[:, 0, :1], p.click, **p.unreduced
    ),
    "cross_entropy": lambda p: p.cross_entropy(p.x[:, 0], p.ids, **p.unreduced),
    "square_error_cost": lambda p: p.square_error_cost(p.x, p.y),
    "sigmoid_focal_loss": lambda p: p.sigmoid_focal_loss(p.x[:, 0, :1], p.click, **p.unreduced),
    "smooth_l1_loss": lambda p: p.smooth_l1_loss(p.x, p.y, delta=0.7, **p.unreduced),
    "poisson_nll_loss": lambda p: p.poisson_nll_loss(p.x, p.abs(p.y), **p.unreduced),
    "fc": lambda p: p.fc(p.x, 4, num_flatten_dims=2, weight_attr=given(p, MATRIX), activation="tanh"),
    "embedding": lambda p: p.reshape(
        p.embedding(p.ids, [4, 4], is_sparse=True, padding_idx=-1, param_attr=given(p, MATRIX)), [-1, 4]
    ),
    "layer_norm": lambda p: p.layer_norm(p.x[:, 0]),
    "continuous_value_model": lambda p: p.continuous_value_model(
        p.abs(p.y[:, 0]), p.concat([p.click] * 2, 1)
    ),
    "continuous_value_model off": lambda p: p.continuous_value_model(
        p.y[:, 0], p.concat([p.click] * 2, 1), False
    ),
    **{
        f"sequence_pool {how}": lambda p, how=how: p.sequence_pool(p.items, how)
        for how in ("sum", "average", "sqrt", "max", "first", "last")
    },
    "sequence_softmax": lambda p: p.sequence_softmax(p.fc(p.items, 1, weight_attr=given(p, MATRIX[:2, :1]))),
    "sequence_expand": lambda p: p.sequence_expand(p.x[:, 0], p.items),
    "sequence_pad": lambda p: p.padded(p.items, 3),
    "Linear": lambda p: p.Linear(4, 4, given(p, MATRIX), given(p, MATRIX[0]))(p.x),
    "Embedding": lambda p: p.Embedding(4, 4, padding_idx=1, sparse=True, weight_attr=given(p, MATRIX))(p.ids),
    "Embedding dense": lambda p: p.Embedding(4, 4, 1, False, given(p, MATRIX))(p.concat([p.ids] * 2, 1)),
    "PReLU": lambda p: p.PReLU(3)(p.x),
    "ReLU": lambda p: p.ReLU()(p.x),
    "Sigmoid": lambda p: p.Sigmoid()(p.x),
    "Sequential": lambda p: p.Sequential(p.Linear(4, 4, given(p, MATRIX)), p.ReLU())(p.x),
}

# Compared in three training steps, and then in the test clone, which reads what those steps have left.
WITH_STATISTICS: dict[str, Case] = {
    "batch_norm": lambda p: p.batch_norm(p.x[:, 0] * 3 + 1),
    "batch_norm of axis 1": lambda p: p.batch_norm(p.x * 3 + 1, momentum=0.5, data_layout="NCHW"),
    "batch_norm of the last axis": lambda p: p.batch_norm(p.x * 3 + 1, data_layout="NHWC"),
    "BatchNorm1D": lambda p: p.BatchNorm1D(3)(p.x * 3 + 1),
}

# Random, so the quantiles of 60,000 values are compared.
RANDOM: dict[str, Case] = {
    "Constant": lambda p: p.drawn(p.Constant(), [300, 200]),
    "Assign": lambda p: p.drawn(p.Assign(MATRIX), [4, 4]),
    "Uniform": lambda p: p.drawn(p.Uniform(), [300, 200]),
    "Normal": lambda p: p.drawn(p.Normal(), [300, 200]),
    "TruncatedNormal": lambda p: p.drawn(p.TruncatedNormal(mean=1.0, std=0.5), [300, 200]),
    **{
        f"{name} {shape}": lambda p, name=name, shape=shape: p.drawn(getattr(p, name)(), shape)
        for name in ("XavierUniform", "KaimingNormal")
        for shape in ([600, 100], [60000], [200, 50, 6])
    },
    "Linear weight": lambda p: p.Linear(600, 100).weight,
    "Embedding weight": lambda p: p.Embedding(600, 100, sparse=False).weight,
    "create_parameter": lambda p: p.create_parameter([600, 100], "float32"),
    "dropout": lambda p: p.dropout(p.tile(p.click * 0 + 1, [1, 12000]), p=0.33),
    "Dropout": lambda p: p.Dropout(0.33)(p.tile(p.click * 0 + 1, [1, 12000])),
}

# Each trains a layer and a table for ten steps.
OPTIMIZERS: dict[str, Case] = {
    "SGD": lambda p: p.SGD(0.1),
    "Momentum": lambda p: p.Momentum(0.1),
    "Momentum of Nesterov": lambda p: p.Momentum(0.1, 0.8, use_nesterov=True, weight_decay=0.1),
    "Adagrad": lambda p: p.Adagrad(0.1),
    "Adagrad with options": lambda p: p.Adagrad(0.1, epsilon=0.1, initial_accumulator_value=0.5),
    "Adam": lambda p: p.Adam(lazy_mode=True),
    "Adam with options": lambda p: p.Adam(
        0.1, beta1=0.5, beta2=0.9, epsilon=0.01, weight_decay=0.1, lazy_mode=True
    ),
    "AdamW": lambda p: p.AdamW(0.1),
    "L2Decay": lambda p: p.SGD(0.1, weight_decay=p.L2Decay(0.3)),
    "ClipGradByGlobalNorm": lambda p: p.SGD(0.1, weight_decay=0.1, grad_clip=p.ClipGradByGlobalNorm(0.2)),
    "ExponentialDecay": lambda p: p.SGD(p.ExponentialDecay(0.1, 0.8)),
    "PolynomialDecay": lambda p: p.SGD(p.PolynomialDecay(0.1, 6, end_lr=0.01, power=2.0)),
    "PiecewiseDecay": lambda p: p.SGD(p.PiecewiseDecay([2, 5], [0.1, 0.05, 0.01])),
    "LinearWarmup": lambda p: p.SGD(p.warmed(p.ExponentialDecay(0.1, 0.8), 4, 0.02, 0.1)),
}

# Shared names that compute nothing themselves, or whose result only a parameter server gives.
NOT_COMPUTED = {"Executor", "Program", "Variable", "Scope", "ParamAttr", "Layer", "LayerList", "DataLoader"}
NOT_COMPUTED |= {"data", "batch", "gradients", "program_guard", "device_guard", "scope_guard", "global_scope"}
NOT_COMPUTED |= {"default_main_program", "default_startup_program", "sparse_embedding"}
NOT_COMPUTED |= {"save", "load", "save_inference_model", "load_inference_model"}
