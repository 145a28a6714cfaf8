"""Growing tables against fixed ones, and their admission, eviction and growth against a Python dict."""

import contextlib

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.system import memory
from slotgraph.executor.tables import store
from tests.support import assert_same_state, dataset_of, random_lists, started, state_by_id

EDGES = [0, 2**32, 2**63, 2**64 - 1]
OPTIMIZERS = [
    sg.optimizer.SGD(0.1),
    sg.optimizer.Momentum(0.1),
    sg.optimizer.Adagrad(0.1, initial_accumulator_value=0.1),
    sg.optimizer.RowWiseAdagrad(0.1, weight_decay=0.01),
    sg.optimizer.AdamW(0.01, grad_clip=sg.optimizer.ClipGradByGlobalNorm(0.1)),
    sg.optimizer.Ftrl(0.1, l1=0.001),
]


@pytest.fixture(autouse=True)
def small_first_size(monkeypatch):
    monkeypatch.setattr(store, "FIRST_BYTES", 2000)


def counter(**options):
    """Descent at rate 1 adds 1 to a row each time that its id is trained on."""
    ids, click = sg.data("ids", [-1, 1], "uint64", lod_level=1), sg.data("click", [-1, 1])
    attr = sg.ParamAttr("table", initializer=sg.initializer.Constant(0.5))
    vectors = sg.nn.sparse_embedding(ids, 2, click=click, param_attr=attr, **options)
    sg.optimizer.Momentum(1.0, 0.0).minimize(-sg.sum(vectors))
    return vectors


def feed_of(ids):
    return {"ids": [ids], "click": [0]}


def trained(optimizer, table, columns, before=lambda scope: None, **placement):
    main, scope = sg.Program(), sg.Scope()
    with sg.program_guard(main, sg.Program()):
        words, user = sg.data("text", [-1, 1], "uint64", lod_level=1), sg.data("user", [-1, 1], "uint64")
        pooled = [sg.nn.sequence_pool(table(words, 4, "words"), how) for how in ("mean", "max")]
        linear = sg.nn.sequence_pool(table(words, 1, "linear"), "sum")
        logit = sg.nn.fc(sg.concat([*pooled, table(user, 4, "words"), table(user, 4, "users")]), 1) + linear
        optimizer.minimize(sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, sg.data("click", [-1, 1]))))
    executor = sg.Executor(scope=scope, **placement)
    executor.run(main.startup)
    before(scope)
    executor.train_from_dataset(main, dataset_of(columns, 8, main))
    return scope


def growing(ids, dim, name):
    return sg.nn.sparse_embedding(ids, dim, param_attr=name)


def fixed(ids, dim, name):
    return sg.nn.embedding(ids, [2000, dim], param_attr=name)


def examples(count=400, rows=2000):
    rng = np.random.default_rng(0)
    words = [[0, 1, 2, 3], *random_lists(rng, count - 1, rows)]
    return {"text": words, "user": rng.zipf(1.3, count) % rows, "click": rng.integers(2, size=count)}


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: type(each).__name__)
def test_it_trains_as_a_fixed_table_over_remapped_ids(optimizer, monkeypatch):
    monkeypatch.setattr(store, "FIRST_BYTES", 1 << 20)
    columns, rng = examples(80, 60), np.random.default_rng(1)
    raw = np.append(np.array(EDGES, np.uint64), rng.integers(2**64, size=56, dtype=np.uint64))
    first = {name: rng.normal(size=(60, dim)) for name, dim in (("words", 4), ("linear", 1), ("users", 4))}

    def write(ids):
        return lambda scope: [scope.table(name).write(ids, rows) for name, rows in first.items()]

    expected = trained(optimizer, fixed, columns, write(range(60)))
    remapped = columns | {"text": [raw[each] for each in columns["text"]], "user": raw[columns["user"]]}
    scope = trained(optimizer, growing, remapped, write(raw))
    for name in first:
        assert not np.allclose(expected.get(name)[:60], first[name])
        np.testing.assert_allclose(scope.table(name).read(raw), expected.get(name)[:60], atol=1e-6)


def test_new_rows_start_as_a_fixed_tables_do_whatever_the_order_and_the_growth(kernels):
    columns = examples(200)
    expected, scope = (trained(OPTIMIZERS[2], table, columns) for table in (fixed, growing))
    assert scope.table("linear").ids().tolist() == sorted({id for each in columns["text"] for id in each})
    for name in ("words", "linear", "users"):
        ids = scope.table(name).ids()
        np.testing.assert_allclose(scope.table(name).read(ids), expected.get(name)[ids], atol=1e-6)


@pytest.mark.parametrize("table", [fixed, growing])
@pytest.mark.parametrize("on_disk", [False, True], ids=["in memory", "in a file"])
def test_a_budget_of_a_twentieth_changes_nothing(table, on_disk, tmp_path):
    columns, optimizer = examples(1600), OPTIMIZERS[4 if on_disk else 3]
    expected = trained(optimizer, table, columns)
    budget = (
        sum(expected.get(name).nbytes for name in expected.names() if expected.get(name).dtype == "float32")
        // 20
    )
    scope = trained(optimizer, table, columns, table_budget=budget, table_dir=tmp_path if on_disk else None)
    assert_same_state(state_by_id(scope), state_by_id(expected), rtol=0, atol=0)
    stats = [scope.table(name).stats() for name in ("words", "linear")]
    assert sum(each.device_bytes for each in stats) <= budget and 0 < stats[0].hit_rate < 0.5
    assert not any(tmp_path.iterdir())


class Model:
    """The documented rules, on a dict from id to [value, shows, clicks, last step, days unseen]."""

    def __init__(self, entry, retention):
        self.entry, self.retention = entry, retention
        self.rows, self.waiting, self.step, self.admitted, self.evicted = {}, {}, 0, 0, 0

    def score(self, id):
        _, shows, clicks, *_ = self.rows[id]
        return 0.1 * max(float(shows) - float(clicks), 0) + float(clicks)

    def train(self, lists, clicks):
        self.step += 1
        seen, new = {}, {}
        for ids, click in zip(lists, clicks, strict=True):
            for id in ids:
                seen[id] = seen.get(id, 0) + np.array([1, click], np.float32)
        for id, (shows, clicked) in seen.items():
            row = self.rows.get(id) or self.waiting.pop(id, None) or [0.5, 0, 0, 0, 0]
            row[1:] = row[1] + shows, row[2] + clicked, self.step, 0
            if id not in self.rows:
                (new if not self.entry or row[1] >= self.entry.count_filter else self.waiting)[id] = row
        if self.entry and len(self.waiting) > (most := self.entry.max_waiting):
            for id in sorted(self.waiting, key=lambda id: (self.waiting[id][3], id))[: -(most - most // 4)]:
                del self.waiting[id]
        if (most := self.retention.max_rows) and (over := len(self.rows) + len(new) - most) > 0:
            unpinned = sorted(
                set(self.rows) - set(seen), key=lambda id: (np.float32(self.score(id)), self.rows[id][3], id)
            )
            self.drop(unpinned[: over + most // 16])
        self.rows |= new
        self.admitted += len(new)
        for id in seen.keys() & self.rows.keys():
            self.rows[id][0] += seen[id][0]

    def drop(self, ids):
        self.evicted += len([self.rows.pop(id) for id in ids])

    def shrink(self):
        for row in self.rows.values():
            row[1], row[2], row[4] = row[1] * np.float32(0.9), row[2] * np.float32(0.9), row[4] + 1
        self.drop([id for id, row in self.rows.items() if self.score(id) < 0.15 or row[4] > 2])


@pytest.mark.parametrize(
    ("count", "max_rows", "placement", "native"),
    [
        (None, None, {}, True),
        (2, 70, {}, True),
        (2, 70, {}, False),
        (None, 90, {"table_budget": 800}, True),
        (3, 60, {"devices": 3}, True),
        (2, 70, {"devices": 2, "table_budget": 600}, True),
    ],
)
def test_admission_eviction_and_growth_against_a_dict(
    count, max_rows, placement, native, program, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLOTGRAPH_NATIVE", str(int(native)))
    entry = count and sg.nn.CountFilterEntry(count, max_waiting=100)
    retention = sg.nn.Retention(max_rows=max_rows, decay=0.9, min_score=0.15, max_unseen_days=2)
    vectors, model = counter(entry=entry, retention=retention), Model(entry, retention)
    executor, scope, rng = sg.Executor(**placement), sg.global_scope(), np.random.default_rng(max_rows or 0)
    executor.run(program.startup)
    universe = np.append(np.array(EDGES, np.uint64), rng.integers(2**64, size=596, dtype=np.uint64))
    table = scope.table("table")
    for step in range(150):
        lists = universe[(rng.zipf(1.2, (6, 6)) + step * rng.integers(2, size=(6, 6))) % 600].tolist()
        clicks = rng.integers(2, size=6).tolist()
        (got,) = executor.run(program, {"ids": lists, "click": clicks}, [vectors])
        before = {id: row[0] for id, row in model.rows.items()}
        model.train(lists, clicks)
        expected = [before.get(id, 0.5) if id in model.rows else 0 for ids in lists for id in ids]
        assert got.values[:, 0].tolist() == expected
        if step % 20 == 19:
            held = len(model.rows)
            model.shrink()
            assert scope.shrink() == held - len(model.rows)
        if step == 75:
            sg.save(program, tmp_path / "saved")
            sg.load(program, tmp_path / "saved")
        if step % 10 == 9:
            ids, stats = table.ids().tolist(), table.stats()
            assert ids == sorted(model.rows)
            assert table.read(ids)[:, 1].tolist() == [model.rows[id][0] for id in ids]
            assert table.counts(ids).tolist() == [model.rows[id][1:3] for id in ids]
            assert stats[3:6] == (model.admitted, model.evicted, len(model.waiting))
    assert model.evicted > 50


def test_a_reused_row_starts_with_fresh_optimizer_state(program):
    ids = sg.data("ids", [-1, 1], "int64")
    vectors = sg.nn.sparse_embedding(ids, 3, retention=sg.nn.Retention(max_rows=1), param_attr="table")
    sg.optimizer.Adagrad(0.1, initial_accumulator_value=2).minimize(sg.sum(vectors))
    executor, scope, after = started(), sg.global_scope(), []
    for id in (-7, -7, 8, -7):
        executor.run(program, {"ids": [id]})
        after.append((scope.get("table").tolist(), scope.get("table@adagrad.squares").tolist()))
    assert after[0] == after[3] != after[1] and after[2][1] == [[3, 3, 3]]
    with pytest.raises(
        sg.DataError, match="a batch trains 2 rows of 'table', but its max_rows is 1; raise that"
    ):
        executor.run(program, {"ids": [1, 2]})


def test_admission_by_chance(program):
    counter(entry=sg.nn.ProbabilityEntry(0.2))
    executor, table = started(), sg.global_scope().table("table")
    for times, share in ((1, 0.2), (2, 1 - 0.8**3), (1, 1 - 0.8**4)):
        executor.run(program, feed_of(list(range(5000)) * times))
        assert table.stats().rows / 5000 == pytest.approx(share, abs=0.025)
    assert table.stats().waiting == 0


def test_recompilations_are_logarithmic(program):
    counter()
    executor = started()
    executor.train_from_dataset(
        program, dataset_of({"ids": np.arange(30_000), "click": np.zeros(30_000)}, 100)
    )
    assert sg.global_scope().table("table").stats().rows == 30_000
    assert len(executor.compiled(program, (), sg.global_scope())[0].runs) <= 5


@pytest.mark.parametrize("placement", [{}, {"table_budget": "1kB"}, {"devices": 2}], ids=str)
def test_evaluation_and_inference_add_no_rows(placement, program, tmp_path):
    vectors = counter(padding_idx=5)
    peek = sg.nn.sparse_embedding(sg.data("peek", [-1, 1], "uint64"), 2, param_attr="table")
    executor, test = sg.Executor(**placement), program.clone(for_test=True)
    executor.run(program.startup)
    assert not executor.run(test, {"peek": EDGES}, [peek])[0].any()
    feed = {"ids": [[*EDGES, 5], [2**63]], "click": [0, 1], "peek": [9, 0]}
    seen, (ids, rows) = executor.run(program, feed, [peek, "table@GRAD"])
    assert (seen[:, 0].tolist(), ids.tolist(), rows[:, 0].tolist()) == ([0, 0.5], EDGES, [-1, -1, -2, -1])
    sg.save_inference_model(tmp_path / "model", ["ids"], [vectors], executor)
    loaded, _, _ = sg.load_inference_model(tmp_path / "model")
    for each in (test, loaded):
        (got,) = executor.run(each, {"ids": [[1, *EDGES, 2**64 - 2]]}, [vectors.name])
        assert got.values[:, 0].tolist() == [0, 1.5, 1.5, 2.5, 1.5, 0]
        assert executor.scope_for(each).table("table").ids().tolist() == EDGES


def test_a_warm_start_keeps_ids_and_counts_under_another_optimizer_and_a_new_table(program, tmp_path):
    counter()
    started().run(program, {"ids": [[3, 3, 2**63]], "click": [1]})
    sg.save(program, tmp_path / "saved")
    main, scope = sg.Program(), sg.Scope()
    with sg.program_guard(main, sg.Program()):
        ids = sg.data("ids", [-1, 1], "uint64")
        both = sg.concat([growing(ids, 2, "table"), growing(ids, 1, "added")])
        sg.optimizer.Adagrad(1.0, epsilon=1e-20).minimize(-sg.sum(both))
    executor = sg.Executor(scope=scope)
    executor.run(main.startup)
    report = sg.warm_start(main, tmp_path / "saved", scope=scope)
    assert (report.loaded, sorted(report.left_over)) == (["table"], ["clock_0", "table@momentum.velocity"])
    executor.run(main, {"ids": [3]})
    assert scope.table("table").read([3, 2**63])[:, 0].tolist() == [3.5, 1.5]
    assert scope.table("table").counts([3]).tolist() == [[3, 2]]
    executor.run(main.startup)
    assert scope.table("table").stats().rows == 0


def test_what_cannot_fit_says_what_is_needed_what_is_there_and_the_remedy(program, monkeypatch, tmp_path):
    counter()
    executor = sg.Executor(table_budget=160)
    executor.run(program.startup)
    with pytest.raises(
        sg.DataError, match=r"needs 11 rows of 'table'.* 176 B.* 10 rows, or 160 B; raise table_b"
    ):
        executor.run(program, feed_of(list(range(11))))
    with pytest.raises(sg.ProgramError, match="budget of 8 B has no room for 'table', which needs 16 B"):
        sg.Executor(table_budget=8).run(program, feed_of([1]))
    (tmp_path / "file").touch()
    with pytest.raises(sg.StorageError, match=r"cannot keep the table 'table' in .*choose another table_dir"):
        sg.Executor(table_budget="1kB", table_dir=tmp_path / "file").run(program, feed_of([1]))
    executor = sg.Executor(devices=1)
    executor.run(program, feed_of([1]))
    monkeypatch.setattr(memory, "host_memory", lambda: (10**9, 5000))
    with pytest.raises(sg.ProgramError, match=r"'table' needs 8 kB more.* 5 kB of memory.* table_budget and"):
        executor.run(program, feed_of(list(range(300))))
    assert sg.global_scope().table("table").ids().tolist() == [1]  # a refused batch admits nothing


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ids: sg.nn.sparse_embedding(ids, [100, 8]), "needs no number of rows"),
        (lambda ids: sg.nn.sparse_embedding(ids, 8, entry=3), "entry is a CountFilterEntry"),
        (
            lambda ids: sg.nn.sparse_embedding(ids, 8, param_attr=sg.initializer.XavierUniform()),
            "XavierUniform",
        ),
        (
            lambda ids: sg.nn.sparse_embedding(ids, 2, entry=sg.nn.CountFilterEntry(2), param_attr="table"),
            "shared",
        ),
        (lambda ids: sg.nn.embedding(ids, [9, 2], param_attr="table"), r"float32\[ids, 2\]"),
        (lambda ids: sg.nn.ProbabilityEntry(0), "above 0"),
        (lambda ids: sg.Executor(table_budget="much"), "such as '512MB'"),
        (lambda ids: sg.Executor(table_dir="here"), "needs one"),
        (lambda ids: sg.global_scope().set("table", np.zeros((0, 2))), "Scope.table"),
        (lambda ids: sg.global_scope().table("clock_0"), "not an embedding table"),
        (lambda ids: sg.global_scope().table("table").write([4, 4], np.zeros((2, 2))), "id 4 is given twice"),
        (lambda ids: sg.global_scope().table("table").write([4], np.zeros((1, 3))), r"not \[n, 2\]"),
        (lambda ids: sg.global_scope().table("table").read([0.5]), "not a whole number"),
    ],
)
def test_mistakes(mistake, message, program):
    counter()
    started()
    with pytest.raises(sg.SlotgraphError, match=message):
        mistake(program.var("ids"))


@pytest.mark.parametrize("crash", ["in a pass", "after a shrink"])
def test_a_resumed_epoch_does_not_shrink_or_write_twice(crash, program, tmp_path):
    counter(retention=sg.nn.Retention(min_score=0, max_unseen_days=2))
    executor, scope = sg.Executor(), sg.global_scope()

    def run(folder, crash=None):
        def watch(step):
            assert (crash, day, step.steps) != ("in a pass", 2, 2)

        executor.run(program.startup)
        for _ in sg.train_epoch_range(
            1, tmp_path / folder, save_every_steps=1 if crash == "in a pass" else None
        ):
            scope.table("table").write([20], [[7, 7]])
            for day in range(3):
                today = dataset_of({"ids": 10 * day + np.arange(3), "click": np.zeros(3)}, 1)
                executor.train_from_dataset(program, today, callback=watch)
                scope.shrink()
                if (crash, day) == ("after a shrink", 1):
                    return None
        return state_by_id(scope)

    expected = run("plain")
    with pytest.raises(AssertionError) if crash == "in a pass" else contextlib.nullcontext():
        run("resumed", crash)
    assert_same_state(run("resumed"), expected)
    assert expected["table@ids"].tolist() == [10, 11, 12, 20, 21, 22]


def test_rows_without_counts_only_age(program):
    counter(retention=sg.nn.Retention(max_unseen_days=1))
    started()
    sg.global_scope().table("table").write([5], [[1, 2]])
    assert [sg.global_scope().shrink() for _ in range(2)] == [0, 1]
