import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import slotgraph as sg
from slotgraph.executor.export.onnx_arrays import OnnxArrays
from tests.executor.serving.support import (
    assert_outputs,
    onnx_model,
    saved,
)
from tests.support import started


class Gate(nnx.Module):
    def __init__(self):
        self.linear, self.norm = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.LayerNorm(2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.tanh(self.norm(self.linear(x))) * x[:, 1:]


class Sorter(nnx.Module):
    def __call__(self, x):
        return jnp.sort(x)


def test_a_flax_layer_is_exported_or_refused_by_name(program, tmp_path, monkeypatch):
    x, module = sg.data("x", [-1, 3]), Gate()
    values = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    with pytest.raises(sg.ProgramError, match=r"Sorter.*'sort' is not supported"):
        sg.nn.flax_module(Sorter(), x)
    gated = sg.nn.flax_module(module, x)
    saved(program, [gated], started(), tmp_path / "model")
    found = onnx_model(tmp_path / "model", tmp_path / "model.onnx")({"x": values})
    assert_outputs(found, {gated.name: module(values)})
    monkeypatch.delattr(OnnxArrays, "tanh")
    with pytest.raises(sg.ProgramError, match=r"(?s)ONNX cannot express tanh.*test_flax_layers.py"):
        sg.export_inference_model(tmp_path / "model", tmp_path / "other.onnx", to="onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "model.onnx"]
