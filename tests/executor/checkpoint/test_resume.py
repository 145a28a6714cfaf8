"""Resuming, in this process: a restart is a new program in a new scope."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.checkpoint import compatibility
from tests.executor.checkpoint import soak_job
from tests.support import assert_same_state, flip_a_bit, largest_file, started, state


class Crash(Exception):
    pass


@contextlib.contextmanager
def restart():
    with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
        yield


def crash_at(step):
    def stepped(now, rows):
        if now == step:
            raise Crash

    return stepped


@pytest.mark.parametrize("kind", ["queue", "memory", "loader", "started"])
def test_resuming_gives_the_same_bits(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(soak_job, "SAVE_EVERY", 33)
    monkeypatch.setattr(soak_job, "EPOCHS", 2)
    soak_job.write_files(tmp_path)
    data = str(tmp_path / "part-*")
    expected = soak_job.train(kind, data, tmp_path / "whole", crash_at(None))
    # In the middle of an epoch, and just after the save at an epoch's end.
    for step in (40, 64):
        with restart(), pytest.raises(Crash):
            soak_job.train(kind, data, tmp_path / "broken", crash_at(step))
    with restart():
        resumed = soak_job.train(kind, data, tmp_path / "broken", crash_at(None))
    assert (resumed["visits"] == soak_job.EPOCHS).all()
    np.testing.assert_equal(resumed, expected)


class Counting:
    """A program whose table counts how often each example has been trained on."""

    def __init__(self, rate=1.0, width=1):
        self.row = sg.data("row", [-1, 1], "int64")
        attr = sg.ParamAttr("visits", initializer=sg.initializer.Constant(0))
        self.loss = -sg.sum(sg.nn.embedding(self.row, [20_000, width], param_attr=attr))
        sg.optimizer.SGD(rate).minimize(self.loss)
        self.executor = started()

    def loader(self, first, last):
        return sg.DataLoader.from_generator([self.row]).set_sample_generator(
            lambda: ([row] for row in range(first, last)), 2
        )

    def dataset(self, *files):
        dataset = sg.QueueDataset()
        dataset.init(2, [self.row])
        dataset.set_filelist(files)
        return dataset

    def step(self, feed, crash=None):
        self.executor.run(feed=feed)
        if self.steps == crash:
            raise Crash

    def train(self, source, crash=None):
        return self.executor.train_from_dataset(
            None, source, callback=lambda step: crash_at(crash)(self.steps, None)
        )

    @property
    def steps(self):
        return int(sg.global_scope().get("clock_0")[0])

    def visits(self, count):
        return sg.global_scope().get("visits")[:count, 0].tolist()


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("[0-9]*"))


def several_passes(model, epoch, crash):
    for _ in model.loader(0, 4):  # validation, before and inside the training
        pass
    assert model.train(model.loader(0, 6), crash).examples == 6
    for batch in model.loader(6, 12):
        model.step(batch, crash)
        assert sum(each.size for each in model.loader(0, 4)) == 4


def zipped(model, epoch, crash):
    for first, second in zip(model.loader(0, 6), model.loader(6, 12), strict=True):
        model.step({"row": np.vstack([first["row"], second["row"]])}, crash)


def peeking(model, epoch, crash):
    batches = iter(model.loader(0, 12))
    next(batches)
    for batch in model.loader(0, 12):
        model.step(batch, crash)


def by_hand(model, epoch, crash):
    model.step({"row": [0, 1]}, crash)
    for batch in model.loader(2, 12):
        model.step(batch, crash)


def reading_ahead(model, epoch, crash):
    batches = iter(model.loader(0, 12))
    current = next(batches)
    for upcoming in batches:
        model.step(current, crash)
        current = upcoming
    model.step(current, crash)


def validating_on_the_side(model, epoch, crash):
    model.validation = iter(model.loader(0, 100))
    for batch in model.loader(0, 12):
        model.step(batch, crash)
        next(model.validation)


def leaving_the_iterator_open(model, epoch, crash):
    model.batches = iter(model.loader(0, 12 if epoch else 14))
    for batch in model.batches:
        model.step(batch, crash)
        if batch["row"][-1] == 11:
            break


BODIES = [
    several_passes,
    zipped,
    peeking,
    by_hand,
    reading_ahead,
    validating_on_the_side,
    leaving_the_iterator_open,
]


@pytest.mark.parametrize("crash", [2, 5, 6, 7])
@pytest.mark.parametrize("body", BODIES)
def test_every_example_counts_once_however_the_epoch_is_written(body, crash, tmp_path):
    for stop in (crash, None):
        with restart(), pytest.raises(Crash) if stop else contextlib.nullcontext():
            model = Counting()
            for epoch in sg.train_epoch_range(3, tmp_path, save_every_steps=1):
                body(model, epoch, stop)
            assert model.visits(13) == [3] * 12 + [0]


def test_an_iterator_may_last_over_several_epochs(tmp_path):
    for stop in (3, None):
        with restart(), pytest.raises(Crash) if stop else contextlib.nullcontext():
            model = Counting()
            batches = iter(model.loader(0, 12))
            for _ in sg.train_epoch_range(3, tmp_path, save_every_steps=1):
                for _ in range(2):
                    model.step(next(batches), stop)
            assert model.visits(13) == [1] * 12 + [0]


def finished(folder, epochs, **options):
    with restart():
        model = Counting()
        done = [
            model.train(model.loader(0, 6)) and epoch
            for epoch in sg.train_epoch_range(epochs, folder, **options)
        ]
        return done, model.visits(1)


def test_a_finished_run_is_restored_and_more_epochs_continue_it(tmp_path):
    assert finished(tmp_path, 2) == ([0, 1], [2])
    assert checkpoints(tmp_path) == ["000001-step-6"]
    assert finished(tmp_path, 2) == ([], [2])
    assert finished(tmp_path, 3, save_every_seconds=0) == ([2], [3])
    assert len(checkpoints(tmp_path)) == 2
    model = Counting()
    sg.load_persistables(model.executor, tmp_path)
    assert model.visits(1) == [3]


def test_the_best_is_kept_and_early_stopping_survives_a_restart(tmp_path):
    losses = [5, 3, 4, 6, 7, 1]
    for stop in (11, None, None):
        with restart(), pytest.raises(Crash) if stop else contextlib.nullcontext():
            model = Counting()
            epochs = sg.train_epoch_range(6, tmp_path, save_every_steps=2, keep=1, patience=3, best="min")
            for epoch in epochs:
                epochs.state.setdefault("begun", []).append(epoch)
                model.train(model.loader(0, 6), stop)
                epochs.report(losses[epoch])
            assert (epochs.state, epochs.best_epoch, model.visits(1)) == ({"begun": [0, 1, 2, 3, 4]}, 1, [5])
            assert [name.partition("-")[2] for name in checkpoints(tmp_path)] == ["step-6", "step-15"]
            sg.load(sg.default_main_program(), epochs.best_checkpoint)
            assert model.visits(1) == [2]


def test_leaving_the_loop_saves_finished_passes_but_no_broken_one(tmp_path):
    model = Counting()
    for _ in sg.train_epoch_range(5, tmp_path / "left"):
        model.train(model.loader(0, 6))
        break
    assert checkpoints(tmp_path / "left") == ["000001-step-3"]
    with pytest.raises(Crash):
        for _ in sg.train_epoch_range(5, tmp_path / "broken"):
            model.train(model.loader(0, 6), crash=4)
    assert checkpoints(tmp_path / "broken") == []


def test_a_signal_between_passes_saves_at_once(tmp_path):
    model, before = Counting(), signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        for _ in sg.train_epoch_range(1, tmp_path):
            model.train(model.loader(0, 6))
            os.kill(os.getpid(), signal.SIGTERM)
            pytest.fail("the loop went on")
    assert signal.getsignal(signal.SIGTERM) is before
    assert checkpoints(tmp_path) == ["000001-step-3"]
    assert finished(tmp_path, 1) == ([0], [1])


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(largest_file(folder)),
        lambda folder: os.truncate(largest_file(folder), 1000),
        lambda folder: (folder / "manifest.json").unlink(),
    ],
    ids=["flipped bit", "truncated file", "half written"],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(damage, tmp_path, caplog):
    finished(tmp_path, 2, save_every_steps=3)
    older, newer = checkpoints(tmp_path)
    damage(tmp_path / newer)
    assert finished(tmp_path, 3) == ([1, 2], [3])
    assert f"passing over a checkpoint: {tmp_path / newer}" in caplog.text
    assert checkpoints(tmp_path)[:2] == [older, newer]
    for name in set(checkpoints(tmp_path)) - {newer}:
        damage(tmp_path / name)
    with pytest.raises(sg.StorageError, match=r"no checkpoint in .* is whole"):
        finished(tmp_path, 4)


def test_a_full_disk_fails_in_the_loop_and_keeps_the_earlier_checkpoints(tmp_path):
    finished(tmp_path, 2, save_every_steps=3)
    earlier, limits = sorted(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # writes then fail as on a full disk
    try:
        with pytest.raises(sg.StorageError, match=r"cannot write .*step-9"):
            finished(tmp_path, 9, save_every_steps=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.iterdir()) == earlier
    assert finished(tmp_path, 3) == ([2], [3])


def test_another_program_is_refused_with_the_difference(tmp_path):
    finished(tmp_path, 1)
    Counting(rate=0.5)
    before = state()
    with pytest.raises(
        sg.ProgramError, match=r"another program(.|\n)*\n-.*learning_rate=1.0.*\n\+.*learning_rate=0.5"
    ):
        list(sg.train_epoch_range(2, tmp_path))
    assert_same_state(before, state())


def test_other_files_are_refused_for_the_interrupted_pass_only(tmp_path):
    for name, rows in {"a": range(8), "b": range(8, 10)}.items():
        (tmp_path / name).write_text("".join(f"1 {row}\n" for row in rows))

    def run(*days, crash=None):
        with restart():
            model = Counting()
            for epoch in sg.train_epoch_range(2, tmp_path / "saved", save_every_steps=1):
                model.train(model.dataset(tmp_path / days[epoch]), crash)
            return model.visits(11)

    with pytest.raises(Crash):
        run("a", "a", crash=3)
    with pytest.raises(sg.ProgramError, match=r"same data, but\n  .*a is gone\n  .*b is new"):
        run("b", "b")
    assert run("a", "b") == [1] * 10 + [0]


def test_a_second_job_is_refused_and_foreign_files_are_left_alone(tmp_path):
    finished(tmp_path, 1)
    with (tmp_path / ".lock").open() as other_job:
        fcntl.flock(other_job, fcntl.LOCK_EX)
        with pytest.raises(sg.StorageError, match="another job is using"):
            finished(tmp_path, 2)
    (first,) = checkpoints(tmp_path)
    mine = [tmp_path / "notes.txt", tmp_path / first / "part-00000/notes.txt", tmp_path / ".mine.partial"]
    for path in mine:
        path.write_text("mine")
    shutil.copytree(tmp_path / first, tmp_path / "favourite")
    finished(tmp_path, 5, save_every_steps=1, keep=1)
    assert all(path.read_text() == "mine" for path in mine)
    assert (tmp_path / "favourite/manifest.json").exists()
    assert len(checkpoints(tmp_path)) == 2


def test_another_machine_gets_a_notice(tmp_path, monkeypatch, caplog):
    finished(tmp_path, 1)
    finished(tmp_path, 1)
    assert "may differ" not in caplog.text
    monkeypatch.setattr(compatibility.jax, "__version__", "99")
    assert finished(tmp_path, 2) == ([1], [2])
    assert "may differ in their last bits" in caplog.text


def test_with_several_programs_the_user_says_which(program, tmp_path):
    model = Counting()
    with restart():
        Counting()
        with pytest.raises(sg.ProgramError, match="program= and executor="):
            for _ in sg.train_epoch_range(1, tmp_path / "guessed"):
                sg.Executor(scope=sg.Scope()).run(program, {"row": [0]})
    for _ in sg.train_epoch_range(1, tmp_path / "told", program=program, executor=model.executor):
        model.step({"row": [0]})
    assert checkpoints(tmp_path / "told") == ["000001-step-1"]


def test_the_environments_folder_serves_a_loop_that_follows_a_look_at_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTGRAPH_CHECKPOINT_DIR", str(tmp_path))
    for stop in (4, None):
        with restart(), pytest.raises(Crash) if stop else contextlib.nullcontext():
            model = Counting()
            assert len(list(model.loader(0, 4))) == 2
            for _ in sg.train_epoch_range(2, save_every_steps=1):
                model.train(model.loader(0, 6), stop)
            assert model.visits(7) == [2] * 6 + [0]
    assert checkpoints(tmp_path)[-1].endswith("step-6")


def test_a_finished_pass_is_not_skipped_for_other_data(tmp_path):
    for row, name in enumerate("ab"):
        (tmp_path / name).write_text(f"1 {row}\n")
    model = Counting()
    for _ in sg.train_epoch_range(1, tmp_path / "saved"):
        model.train(model.dataset(tmp_path / "a"))
        break
    with pytest.raises(sg.ProgramError, match=r"a finished pass(.|\n)*b is new"):
        for _ in sg.train_epoch_range(1, tmp_path / "saved"):
            model.train(model.dataset(tmp_path / "b"))


def test_features_that_were_fitted_again_are_refused(tmp_path):
    def run(epochs, values, *, use_saved=False):
        table, spec = {"row": values}, {"features": [{"name": "row", "kind": "categorical", "min_count": 1}]}
        with restart():
            model, dataset, loop = Counting(), sg.InMemoryDataset(), sg.train_epoch_range(epochs, tmp_path)
            for _ in loop:
                dataset.init(2, features=loop.features if use_saved else sg.fit_features(spec, table))
                dataset.load_into_memory(table)
                model.train(dataset)
            assert loop.features is dataset.features
            return model.visits(4)

    assert run(1, ["a", "a", "b"]) == [0, 0, 2, 1]
    with pytest.raises(sg.ProgramError, match="fitted differently"):
        run(2, ["b", "b", "b", "a"])
    assert run(2, ["b", "b", "b", "a"], use_saved=True) == [0, 0, 3, 4]


def test_an_op_that_is_only_fetched_may_be_added(tmp_path):
    finished(tmp_path, 1)
    sg.sum(sg.data("extra", [-1, 1]))
    assert Counting().loss.program.var("sum_1").op.kind == "sum"
    assert list(sg.train_epoch_range(2, tmp_path)) == [1]
