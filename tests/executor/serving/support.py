"""The ways to run an artifact, fed as the manual says, and the training program's own answers."""

import json
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime

import slotgraph as sg
from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.python.feeds import block_from_feed
from tests.support import reference, started, state


def randomised(seed=0):
    """An executor whose every weight and running statistic is random."""
    executor, rng = started(), np.random.default_rng(seed)
    for name, value in state().items():
        if value.dtype == np.float32 and value.size:
            noise = rng.normal(0, 0.4, value.shape)
            sg.global_scope().set(name, abs(noise) + 0.5 if name.endswith("variance") else noise)
    return executor


def saved(program, fetches, executor, folder):
    needed = program.graph.ancestors(each.name for each in fetches)
    feeds = [each for each in program.list_vars() if each.op.kind == "feed" and each.name in needed]
    sg.save_inference_model(folder, feeds, fetches, executor)
    return feeds


def trained_answers(program, feed, fetches):
    values = reference(program.clone(for_test=True).graph, feed, state())
    return {each.name: values[each.name] for each in fetches}


def flat_inputs(variables, feed):
    inputs, columns = {}, block_from_feed(feed, variables).columns
    for variable in variables:
        column = columns[variable.name]
        inputs[variable.name] = values_of(column)
        if variable.type.sequence == variable.name:
            inputs[f"{variable.name}@offsets"] = column.offsets
    return inputs


def onnx_model(model, path):
    sg.export_inference_model(model, path, to="onnx")
    onnx.checker.check_model(path, full_check=True)
    assert {each.domain for each in onnx.load(path, load_external_data=False).opset_import} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def run_stablehlo(folder, inputs):
    """Its source also runs in a process of its own, with only these imports."""
    manifest = json.loads(Path(folder, "manifest.json").read_text())

    def array(name):
        return np.load(Path(folder, manifest["arrays"][name]))

    inputs = dict(inputs)
    for name, source in manifest["stablehlo"]["rows"].items():
        rows = {id: row for row, id in enumerate(array(source["ids"]).tolist())}
        ids = inputs[source["feed"]]
        inputs[name] = np.reshape([rows.get(id % 2**64, -1) for id in ids.ravel().tolist()], ids.shape)
    weights = {name: array(name) for name in manifest["stablehlo"]["weights"]}
    with jax.enable_x64(True):
        exported = jax.export.deserialize(bytearray(Path(folder, "stablehlo.jaxexport").read_bytes()))
        assert "custom_call @slotgraph" not in exported.mlir_module()
        return {name: np.asarray(value) for name, value in exported.call(weights, inputs).items()}


def assert_outputs(found, expected, atol=1e-5, rtol=0):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert values_of(found[name]).shape == np.shape(value), name
        np.testing.assert_allclose(values_of(found[name]), value, rtol, atol, err_msg=name)
