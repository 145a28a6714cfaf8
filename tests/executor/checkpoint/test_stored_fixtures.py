"""What earlier releases stored still opens. For a new release, call `store` with a new folder."""

import json
import shutil

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.jobs.tasks.choice import load_model
from tests.executor.distributed import sharded_saving_job
from tests.support import FIXTURES, assert_same_state, started, state_by_id

VERSIONS = sorted(path.parent.name for path in FIXTURES.glob("*/program.json"))
FEED = {"words": [[1, 2], [], [3]], "x": [[0.5, 1], [2, 0], [1, 1]], "click": [1, 0, 1]}
CSV = "click,site,price\n" + "".join(f"{int(row % 3 == 0)},s{row % 6},{row / 7:.2f}\n" for row in range(60))
DAYS = {
    "int8": {2**64 - 1: [127, 1, 2, 3, 4], 0: [-254, 2, 4, 6, 8], 7: [0, 0, 0, 0, 127]},
    "delta": {2**64 - 1: [127, 1, 2, 3, 4], 0: [-127, 5, 4, 6, 8], 9: [0, 127, 0, 0, 0]},
}


class Interrupted(Exception):
    pass


def job(folder, crash_at=None):
    """Two shuffled epochs of three steps."""
    words, x = sg.data("words", [-1, 1], "int64", lod_level=1), sg.data("x", [-1, 2])
    click = sg.data("click", [-1, 1], "int64")
    pooled = sg.nn.sequence_pool(sg.nn.embedding(words, [4, 2], padding_idx=0), "mean")
    logit = sg.nn.fc(sg.nn.dropout(sg.nn.batch_norm(sg.concat([pooled, x])), 0.25), 1)
    sg.metrics.auc(logit, click)
    loss = sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, click))
    sg.optimizer.Momentum(sg.optimizer.ExponentialDecay(0.1, 0.9), weight_decay=0.01).minimize(loss)
    executor, loader = started(), sg.DataLoader.from_generator([words, x, click])
    loader.set_sample_generator(lambda: list(zip(*FEED.values(), strict=True)) * 3, 3, shuffle_buffer=9)

    def crash(step):
        if sg.global_scope().get("clock_0")[0] == crash_at:
            raise Interrupted

    for _ in sg.train_epoch_range(2, folder, save_every_steps=2, keep=1):
        metrics = executor.train_from_dataset(None, loader, callback=crash)
    return executor, logit, metrics


def scores(model, file):
    found = []
    load_model(model).predict([str(file)], lambda batch, outputs: found.extend(outputs["click"].ravel()))
    return list(map(float, found))


def store_served(folder):
    """An int8 model with a growing table, then a delta that changes one id, adds one and evicts one."""
    with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
        ids = sg.data("ids", [-1, 1], "uint64")
        vectors = sg.nn.sparse_embedding(ids, 5, param_attr="table")
        for name, rows in DAYS.items():
            executor = started()
            sg.global_scope().table("table").write(list(rows), list(rows.values()))
            base = folder / "int8" if name == "delta" else None
            sg.save_inference_model(folder / name, ids, vectors, executor, base=base)
            if base is None:
                sg.export_inference_model(folder / name, folder / "fp16", to="fp16")
                sg.export_inference_model(folder / "fp16", folder / name, to="int8")


def growing_job():
    """Ids are admitted at their second showing, and each showing adds 1 to their rows."""
    attr = sg.ParamAttr("table", initializer=sg.initializer.Constant(0))
    with sg.device_guard(0):
        entry, retention = sg.nn.CountFilterEntry(2), sg.nn.Retention(max_rows=3)
        ids, click = sg.data("ids", [-1, 1], "uint64"), sg.data("click", [-1, 1])
        vectors = sg.nn.sparse_embedding(
            ids, 1, entry=entry, retention=retention, click=click, param_attr=attr
        )
    sg.optimizer.PipelineOptimizer(sg.optimizer.Momentum(1.0, 0.0), 2).minimize(-sg.sum(vectors))
    started().run(feed={"ids": [2**64 - 1, 5, 2**64 - 1], "click": [1, 0, 0]})


def store_growing(folder):
    with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
        growing_job()
        sg.save(sg.default_main_program(), folder / "growing")


def store(folder, scratch):
    store_growing(folder)
    store_evicting(folder, scratch)
    store_served(folder)
    with sg.program_guard(sg.Program(), sg.Program()), pytest.raises(Interrupted):
        job(folder / "checkpoints", crash_at=5)
    (folder / "checkpoints/.lock").unlink()
    executor, logit, metrics = job(scratch / "whole")
    sg.save_inference_model(folder / "model", ["words", "x"], logit, executor)
    (folder / "program.json").write_text(logit.program.to_json())
    (scratch / "clicks.csv").write_text(CSV)
    sg.train(model="lr", train=scratch / "clicks.csv", out=scratch, batch_size=4)
    shutil.copytree(scratch / "model", folder / "model-with-features")
    expected = {
        "logits": executor.run(logit.program.clone(for_test=True), FEED, logit)[0].tolist(),
        "metrics": metrics,
        "scores": scores(scratch / "model", scratch / "clicks.csv"),
    }
    (folder / "expected.json").write_text(json.dumps(expected))
    for marker in folder.rglob("commit_success.txt"):  # Orbax notes this machine's path there
        marker.write_text("")


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_samples_open(version, program, tmp_path):
    folder = shutil.copytree(FIXTURES / version, tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())

    executor, logit, metrics = job(folder / "checkpoints")
    assert [path.name for path in folder.glob("checkpoints/0*")] == ["000003-step-6"]
    assert metrics == pytest.approx(expected["metrics"], rel=1e-4)
    model, _, targets = sg.load_inference_model(folder / "model")
    stored_program = sg.Program.from_json((folder / "program.json").read_text())
    for each, fetch in ((program, logit), (model, targets[0]), (stored_program, logit.name)):
        np.testing.assert_allclose(
            executor.run(each.clone(for_test=True), FEED, fetch)[0], expected["logits"], atol=1e-5
        )
    (tmp_path / "clicks.csv").write_text(CSV)
    assert scores(folder / "model-with-features", tmp_path / "clicks.csv") == pytest.approx(
        expected["scores"], abs=1e-6
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_smaller_models_and_deltas_open(version):
    ids = [0, 7, 9, 2**64 - 1]
    for chain, day in ((["fp16"], "int8"), (["int8"], "int8"), (["int8", "delta"], "delta")):
        predictor = sg.Predictor([FIXTURES / version / name for name in chain], batch_sizes=[4])
        (vectors,) = predictor.run({"ids": ids}).values()
        assert vectors.tolist() == [DAYS[day].get(id, [0] * 5) for id in ids]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_growing_table_in_a_pipeline_opens(version):
    program = sg.load(None, FIXTURES / version / "growing")
    sg.Executor().run(program, {"ids": [5, 6], "click": [1, 0]})
    table = sg.global_scope().table("table")
    assert table.read([5, 6, 2**64 - 1]).tolist() == [[1], [0], [2]]
    assert table.counts(table.ids()).tolist() == [[2, 1], [2, 1]]
    assert table.stats()[3:6] == (2, 0, 1) and "stage 0" in str(program)


def evicting_job(folder, crash_at=None):
    """Twenty steps over a growing table on the host tier, which admits by count and evicts."""
    ids, click = sg.data("ids", [-1, 1], "uint64", lod_level=1), sg.data("click", [-1, 1])
    entry, retention = sg.nn.CountFilterEntry(2, max_waiting=8), sg.nn.Retention(max_rows=9)
    vectors = sg.nn.sparse_embedding(ids, 2, entry=entry, retention=retention, click=click, param_attr="t")
    logit = sg.nn.fc(sg.nn.sequence_pool(vectors, "mean"), 1)
    sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, click)))
    executor, loader = sg.Executor(table_budget=200), sg.DataLoader.from_generator([ids, click])
    executor.run(sg.default_startup_program())
    samples = [([row % 5, row * row % 53, row // 2][: row % 4], row % 3 == 0) for row in range(60)]
    loader.set_sample_generator(lambda: samples, 3)

    def crash(step):
        if step.steps == crash_at:
            raise Interrupted

    for _ in sg.train_epoch_range(1, folder, save_every_steps=9, keep=1):
        executor.train_from_dataset(None, loader, callback=crash if crash_at else None)
    return state_by_id(sg.global_scope())


def store_evicting(folder, scratch):
    with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
        final = evicting_job(scratch / "evicting")
    (folder / "evicting.json").write_text(json.dumps({name: each.tolist() for name, each in final.items()}))
    with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()), pytest.raises(Interrupted):
        evicting_job(folder / "evicting", crash_at=11)
    (folder / "evicting/.lock").unlink()


@pytest.mark.parametrize("version", [path.parent.name for path in sorted(FIXTURES.glob("*/evicting"))])
def test_a_stored_run_goes_on_admitting_and_evicting_as_it_did(version, tmp_path, kernels, caplog):
    final = evicting_job(shutil.copytree(FIXTURES / version / "evicting", tmp_path / "copy"))
    assert "resuming from" in caplog.text and final["t@history"][2] > 0
    expected = json.loads((FIXTURES / version / "evicting.json").read_text())
    assert_same_state(final, expected, rtol=1e-4, atol=1e-6)


def test_what_was_downloaded_from_an_object_store_opens():
    """The `store_served` and `store_growing` samples, in version 2."""
    folder = FIXTURES / "object-store"
    (vectors,) = (
        sg.Predictor([folder / "int8", folder / "delta"], batch_sizes=[4]).run({"ids": [0, 7]}).values()
    )
    assert vectors.tolist() == [DAYS["delta"][0], [0] * 5]
    sg.load(None, folder / "growing")
    assert sg.global_scope().table("table").read([2**64 - 1]).tolist() == [[2]]


def test_what_two_workers_wrote_side_by_side_opens():
    """The checkpoint of `sharded_saving_job`, in version 3."""
    sharded_saving_job.assert_holds_the_step(FIXTURES / "two-workers")


def test_bundled_blocks_open(program):
    """A checkpoint of version 4, in which the small values share a bundle and `large` has a block."""
    values = {"first": np.arange(3.0), "large": np.arange(40.0), "second": -np.arange(5.0)}
    for name, value in values.items():
        sg.create_parameter(value.shape, attr=name)
    sg.load(program, FIXTURES / "checkpoint-4")
    for name, value in values.items():
        np.testing.assert_array_equal(sg.global_scope().get(name), value)
