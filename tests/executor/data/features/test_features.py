import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

from slotgraph.cli.check_data import check_data
from slotgraph.executor.data.features.fit import sampling
from slotgraph.executor.data.features.fit.fitting import fit_features, prepare, sample_rows
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.drafting import infer_features
from slotgraph.executor.data.features.plan import extraction
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.graph.errors import DataError, StorageError
from tests.executor.data.support import dataset, examples, plain, read, write


def fit_one(values, kind, **options):
    return fit_features({"features": [{"name": "x", "kind": kind, **options}]}, {"x": values})


def apply(features, values):
    return plain(features.transform({"x": values}).columns["x"])


def flat(features, values):
    return [value for (value,) in apply(features, values)]


def test_a_vocabulary_has_missing_unknown_then_values_by_frequency(either_parser):
    training = list("abbbccd") + [None] * 9
    features = fit_one(training, "categorical", min_count=2)
    assert flat(features, ["b", "c", "a", "new", None, " ", "NA"]) == [2, 3, 1, 1, 0, 0, 1]
    assert features.outputs[0].rows == 4
    assert features.count_unseen(features.transform({"x": ["b", "a", "new", None]})) == (2, 3)
    assert flat(fit_one(training, "categorical", min_count=1, max_size=1), ["b", "c"]) == [2, 1]


def test_hashed_rows_never_change(either_parser):
    assert flat(fit_one([1], "categorical", encoding="hash", rows=1000), ["a", 7, None]) == [397, 371, 0]


def test_raw_ids_are_kept_and_checked():
    features = fit_one([1], "categorical", encoding="raw", missing=0)
    assert flat(features, [2**64 - 1, None, "7"]) == [2**64 - 1, 0, 7]
    bounded = fit_one([1], "categorical", encoding="raw", rows=10)
    for value, message in [
        (10, "outside the table's 10 rows"),
        (-1, "negative"),
        (None, "`missing`"),
        (2.0**60, "rounded"),
    ]:
        with pytest.raises(DataError, match=f"the table, row 1: column 'x': .*{message}"):
            apply(bounded, [1, value])


@pytest.mark.parametrize(
    "values",
    [
        [5, -3, 1, None],
        [5.0, -3.0, 1.0, float("nan")],
        ["5.0", "-3.0", " 1", ""],
        [5, "-3", 1.0, None],
        np.array([5, -3, 1, np.nan], np.float32),
        pd.Series([5, -3, 1, None], dtype="Int16"),
        pd.Series(["5", "-3", "1", None], dtype="category"),
        pa.chunked_array([[b"5"], [b"-3", b"1", None]]),
        pa.array([[0], [5], [-3], [1], []])[1:],
        pa.array(["x", "5", "-3", "1", None], pa.large_string())[1:],
    ],
)
def test_a_value_gets_the_same_id_in_any_type(values):
    assert flat(fit_one(["5", "-3", "1"], "categorical", min_count=1), values) == [2, 3, 4, 0]


def test_fractions_get_the_same_id_and_bucket_in_any_precision():
    for features in (
        fit_one(["0.1", "0.7"], "categorical", min_count=1),
        fit_one([0], "numeric", buckets=[0.1, 0.7]),
    ):
        for values in (["0.1", "0.7"], [0.1, 0.7], np.array([0.1, 0.7], np.float32)):
            assert flat(features, values) == [2, 3]
    assert flat(features, ["0.10", "7e-1"]) == [2, 3]


def test_numbers_are_logged_and_standardised_by_the_training_data():
    training, values = np.array([0, 3, 10, -100.0]), np.array([5, -2.0])
    logged = np.sign(training) * np.log(1 + abs(training))
    expected = (np.sign(values) * np.log(1 + abs(values)) - logged.mean()) / logged.std()
    features = fit_one([*training, None], "numeric", log=True, standardize=True)
    assert flat(features, [*values, None]) == pytest.approx([*expected, 0], rel=1e-5)
    assert flat(fit_one([4, 4], "numeric", standardize=True), [4, 5]) == [0, 1]
    vectors = fit_one(["1|10", "3|30"], "numeric", standardize=True, width=2, separator="|")
    assert apply(vectors, [[3, 10], None]) == [[1, -1], [0, 0]]
    with pytest.raises(DataError, match="has 3 values, not 2"):
        apply(vectors, ["1|2|3"])


def test_buckets_share_out_what_a_common_value_leaves():
    values = [0] * 700 + list(range(1, 301))
    assert np.bincount(flat(fit_one(values, "numeric", buckets=4), values)).tolist() == [
        0,
        700,
        100,
        100,
        100,
    ]


def test_the_sample_for_statistics_is_bounded_and_ignores_chunking(either_parser, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_ROWS", 500)
    whole = fit_one(np.arange(20_000), "numeric", buckets=20_000).to_state()[1]["table_0"]
    monkeypatch.setattr(extraction, "_TABLE_CHUNK_CELLS", 541)
    pieces = fit_one(np.arange(20_000), "numeric", buckets=20_000).to_state()[1]["table_0"]
    assert whole.tolist() == pieces.tolist()
    assert 400 < len(whole) < 600 and 9000 < whole.mean() < 11_000


def test_sequences_keep_their_latest_items_with_their_weights():
    feature = {
        "name": "x",
        "kind": "sequence",
        "encoding": "raw",
        "separator": ",",
        "max_length": 2,
        "weights": "w",
    }
    features = FittedFeatures(FeatureSpec.of({"features": [feature]}), {})
    block = features.transform({"x": ["1,2,NA,3", "", "[4]"], "w": [[0.5, 1.5, 9, 2.5], [], [3]]})
    assert plain(block.columns["x"]) == [[2, 3], [], [4]]
    assert plain(block.columns["x_weight"]) == [[1.5, 2.5], [], [3]]
    with pytest.raises(DataError, match="row 1: column 'w' has 1 values, not one for each in 'x'"):
        features.transform({"x": ["1", "1,2"], "w": ["1", "1"]})


def test_printed_lists_are_read_whatever_the_separator():
    features = fit_one([["New York", "a,b", "1", "2"]], "sequence", min_count=1, separator="|")
    cells = ["['New York', 'a,b']", '["New York","a,b"]', "New York|a,b", "[1, 2]", "[ 1  2]", "[]"]
    assert apply(features, cells) == [[2, 3]] * 3 + [[4, 5]] * 2 + [[]]


def test_a_cross_tells_combinations_and_their_order_apart():
    spec = {"features": [{"name": "x", "kind": "cross", "columns": ["a", "b"], "min_count": 1}]}
    table = {"a": [1, 2, 1, 1, None, 0], "b": ["2", "1", "2.0", None, "1", "0"]}
    assert plain(fit_features(spec, table).transform(table).columns["x"]) == [[2], [3], [2], [4], [5], [6]]


def test_text_is_split_into_words_and_chinese_characters():
    words = ["hello", "wörld", "北", "京", "iphone15", "好"]
    features = fit_one(words, "text", min_count=1, unknown_rows=1)
    texts = ["Hello,  WÖRLD!", "北京\uff49Phone15好。", "", None, "?!", "hello null"]
    assert apply(features, texts) == [[2, 3], [4, 5, 6, 7], [], [], [], [2, 1]]
    assert apply(fit_one(words, "text", min_count=1, unknown_rows=1, max_length=1), texts[:2]) == [[2], [4]]


def test_pairs_share_a_vocabulary_and_new_words_still_overlap(tmp_path):
    path = write(tmp_path / "a", "q1\tthe cat\tthe dog\t1\n7\ta cat\ta bird\t0\n")
    features = fit_features(infer_features(path), path)
    query, title, label, group = features.outputs
    assert (query.table, query.rows) == (title.table, title.rows)
    assert (label.role, group.role, group.type.dtype) == ("label", "group", "uint64")
    block = features.transform([{"group": 7, "query": "cat zebra", "title": "zebra okapi cat", "label": 1}])
    (cat, zebra), (zebra_again, okapi, cat_again) = (
        plain(block.columns[name])[0] for name in ("query", "title")
    )
    assert (cat, zebra) == (cat_again, zebra_again) and len({cat, zebra, okapi}) == 3
    assert read(path, features=features)["group"][1] == plain(block.columns["group"])[0] == [7]


def test_a_shared_vocabulary_does_not_depend_on_chunks(tmp_path, request):
    path = write(tmp_path / "a", "".join(f"q\ta{n} a{n}\tb{n} a{n + 1} b{n}\t1\n" for n in range(30)))
    whole = fit_features(infer_features(path), path)
    request.getfixturevalue("tiny_chunks")
    assert fit_features(infer_features(path), path, thread_num=3).digest == whole.digest
    assert whole.outputs[0].rows == 1 + 2**14 + 60


def test_values_weight_their_features_in_libsvm_and_libffm(tmp_path):
    svm = write(tmp_path / "a", "# ranking\n1 qid:4 3:0.5 9:2 # note\n0 qid:5\n" * 5)
    found = read(svm, features=fit_features(infer_features(svm), svm), rows=(0, 2))
    assert found == {
        "label": [[1], [0]],
        "qid": [[4], [5]],
        "features": [[2, 3], []],
        "features_weight": [[0.5, 2], []],
    }
    ffm = write(tmp_path / "b", "1 0:3:0.5 2:9:2 0:4:1\n" * 5)
    found = read(ffm, features=fit_features(infer_features(ffm), ffm))
    assert (found["field_0_weight"][0], found["field_2_weight"][0]) == ([0.5, 1], [2])


TRAINING = f"id,click,w,position,site\n{2**64 - 1},1,2,1,a\n007,0,0.5,2,b\nx y,0,1,2,a\n"
SERVED = {
    "labels": ["click"],
    "id": "id",
    "weight": "w",
    "features": [
        {"name": "position", "kind": "categorical", "min_count": 1, "at_prediction": 1},
        {"name": "site", "kind": "categorical", "min_count": 1},
        {"name": "both", "kind": "cross", "columns": ["position", "site"], "min_count": 1},
    ],
}


def test_prediction_needs_no_labels_weights_or_training_only_columns(tmp_path):
    path = write(tmp_path / "train.csv", TRAINING)
    features = fit_features(SERVED, path)
    trained = read(path, features=features)
    assert trained["id"] == [[str(2**64 - 1)], ["007"], ["x y"]]
    assert (trained["w"], trained["position"]) == ([[2], [0.5], [1]], [[3], [2], [2]])
    assert read(path, features=features.for_prediction(labels=True))["position"] == trained["position"]
    source = dataset(
        write(tmp_path / "new.csv", "Site,extra,ID,click\na,1,r1,?\nnew,2,r2,?\n"),
        features=features.for_prediction(),
    )
    assert examples(source) == {
        "position": [[3], [3]],
        "site": [[2], [1]],
        "both": [[2], [1]],
        "id": [["r1"], ["r2"]],
    }
    assert (source.summary.unseen_values, source.summary.values) == (2, 6)
    assert features.transform([]).size == 0
    assert plain(features.for_prediction().transform([{"site": "a"}]).columns["id"]) == [[""]]


@pytest.mark.parametrize(
    ("format", "labelled", "unlabelled"),
    [
        ("criteo", "{}" + "\t1" * 39, "\t".join(["1"] * 39)),
        ("pairs", "q\ta b\tc a\t{}", "q\ta b\tc a"),
        ("libsvm", "{} 3:1", "3:1"),
        ("multislot", "2 5 6 1 {} 1 7", "2 5 6 1 7"),
        ("slot", "click:{} 1:5", "1:5 9:9"),
        ({"name": "csv", "header": False, "columns": "a,label,b"}, "5,{},x", "5,x"),
    ],
)
def test_prediction_reads_files_with_or_without_labels(tmp_path, format, labelled, unlabelled):
    path = write(tmp_path / "a", "".join(labelled.format(n % 2) + "\n" for n in range(6)))
    features = fit_features(infer_features(path, format=format), path).for_prediction()
    assert read(write(tmp_path / "b", unlabelled), features=features) == read(
        path, features=features, rows=(0, 1)
    )


def test_a_model_of_one_container_reads_the_others_alike(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"label": rng.random(300) < 0.5, "price": rng.random(300), "user_id": rng.integers(0, 9, 300)}
    )
    frame["tags"] = [rng.integers(0, 9, n % 4).tolist() for n in range(300)]
    frame.loc[::7, "user_id"] = None
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    sources, results = [tmp_path / "a.csv", tmp_path / "a.parquet", frame], []
    for source in sources:
        features = fit_features(infer_features(source), source)
        results += [read(path, features=features) for path in sources[:2]]
        results.append({name: plain(column) for name, column in features.transform(frame).columns.items()})
    assert all(result == results[0] for result in results)
    assert list(map(len, results[0]["tags"])) == [n % 4 for n in range(300)]


def test_validation_rows_are_not_fitted_on(tmp_path, tiny_chunks):
    path = write(tmp_path / "a.csv", "label,x\n" + "1,old\n" * 40 + "z,bad\n" + "0,new\n" * 10)
    spec = infer_features(path)
    source = RawSource(path, None, spec.format, max_bad_lines=1)
    assert sample_rows(prepare(spec, source).plan(), source)[1] == 50
    training, validation = (0, 40), (40, 50)
    features = fit_features(spec, path, rows=training, max_bad_lines=1)
    assert read(path, features=features, rows=validation, max_bad_lines=1) == {
        "label": [[0]] * 10,
        "x": [[1]] * 10,
    }


def test_labels_of_other_kinds():
    labels = [{"name": "rich", "column": "income", "positive": ">50K"}, {"name": "stars", "kind": "number"}]
    table = {"income": [">50K", "less"], "stars": [4.5, 2], "x": [1, 2]}
    features = fit_features(infer_features(table, label=labels), table)
    assert {name: plain(c) for name, c in features.transform(table).columns.items()} == {
        "rich": [[1], [0]],
        "stars": [[4.5], [2]],
        "x": [[1], [2]],
    }


def test_kinds_are_inferred_from_values():
    rng, size = np.random.default_rng(0), 5000
    words = [f"w{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(200)]

    def joined(separator, items, low, high):
        return [separator.join(map(str, rng.choice(items, rng.integers(low, high)))) for _ in range(size)]

    columns = {
        "price": ("numeric", rng.random(size)),
        "views": ("numeric", rng.lognormal(3, 2, size).astype(int)),
        "weekday": ("categorical", rng.integers(0, 7, size)),
        "userId": ("categorical", rng.integers(0, 10**6, size)),
        "campaign": (
            "categorical",
            rng.permutation(600)[rng.choice(600, size, p=(p := rng.lognormal(0, 2.5, 600)) / p.sum())],
        ),
        "device": ("categorical", rng.integers(0, 2**64, size, np.uint64)),
        "job": ("categorical", rng.choice(["Not in work, or retired", "Sales and office"], size)),
        "history": ("sequence", joined(" ", range(900), 0, 6)),
        "genres": ("sequence", joined("|", ["Film noir", "Drama", "Science fiction"], 1, 3)),
        "tags": ("sequence", joined(",", words, 1, 4)),
        "vector": ("numeric", joined(" ", rng.random(50), 3, 4)),
        "title": ("text", joined(" ", words, 3, 9)),
        "query": ("text", joined("", list("北京上海天气怎么样好"), 4, 9)),
    }
    spec = infer_features(
        {name: values for name, (_, values) in columns.items()} | {"click": [1] * size, "skip": [0] * size},
        ignore=["skip"],
    )
    assert {feature.name: feature.kind for feature in spec.features} == {
        name: kind for name, (kind, _) in columns.items()
    }
    assert "label: click\nnumeric (buckets=16): price, views\n" in str(spec)


def test_a_slot_that_first_appears_late_is_inferred(tmp_path):
    path = write(tmp_path / "a", "click:1 a:5\nclick:0 a:6\n" * 100_000 + "click:1 late:7\n")
    assert [feature.name for feature in infer_features(path).features] == ["a", "late"]


def test_an_unclear_or_misspelt_label_is_reported(tmp_path):
    path = write(tmp_path / "a", "1 0 1 1 1 5\n1 1 1 0 1 6\n")
    with pytest.raises(
        DataError, match="which of these is the label: slot_0, slot_1, slot_2; name it with `label`"
    ):
        infer_features(path)
    with pytest.raises(DataError, match=r"has no slot 'slot1'.*did you mean 'slot_1'"):
        infer_features(path, label="slot1")


def test_fitted_features_survive_json_and_arrays(tmp_path):
    path = write(tmp_path / "train.csv", TRAINING)
    more = [
        {"name": "n", "column": "w", "kind": "numeric", "standardize": True},
        {"name": "b", "column": "w", "kind": "numeric", "buckets": 2},
        {"name": "t", "column": "id", "kind": "text", "min_count": 99},
    ]
    features = fit_features(SERVED | {"features": SERVED["features"] + more}, path)
    document, arrays = features.to_state()
    np.savez(tmp_path / "arrays", **arrays)
    loaded = FittedFeatures.from_state(json.loads(json.dumps(document)), np.load(tmp_path / "arrays.npz"))
    assert (loaded.outputs, loaded.digest) == (features.outputs, features.digest)
    assert read(path, features=loaded) == read(path, features=features)
    for damaged, given, message in [
        (document | {"version": 4}, arrays, "version 4"),
        (document, {}, "damaged: 'table_0' is missing"),
        (document, arrays | {"table_0": arrays["table_0"][:1]}, "damaged: .*'position'"),
    ]:
        with pytest.raises(StorageError, match=message):
            FittedFeatures.from_state(damaged, given)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([{"kind": "categorical", "mincount": 1}], "did you mean 'min_count'"),
        ([{"kind": "categorical", "rows": 9}], "'rows' has no effect with encoding 'vocabulary'"),
        ([{"kind": "numeric", "buckets": 4, "log": True}], "'log' has no effect with buckets"),
        ([{"kind": "numeric", "buckets": [2, 1]}], "must rise"),
        ([{"kind": "words"}], "'words'"),
        ([{"kind": "text"}, {"kind": "numeric"}], "2 outputs are named 'x'"),
        (
            [{"kind": "text"}, {"kind": "sequence", "name": "y", "table": "x"}],
            "share a table but not its options",
        ),
    ],
)
def test_mistakes_in_a_spec_are_named(features, message):
    with pytest.raises(DataError, match=message):
        FeatureSpec.of({"features": [{"name": "x"} | feature for feature in features]})


@pytest.mark.parametrize(("loss", "means"), [("squared", {"stars": 3}), ("softmax", {})])
def test_check_data_follows_its_own_advice_on_a_label(loss, means, tmp_path):
    command = [write(tmp_path / "a.csv", "stars,site\n2,a\n3,b\n4,a\n"), "--label", "stars"]
    assert f"--loss {loss}" in str(CliRunner().invoke(check_data, command).exception)
    report = json.loads(CliRunner().invoke(check_data, [*command, "--loss", loss, "--json"]).stdout)
    assert (report["rows"], report["label_means"]) == (3, means)
    text = CliRunner().invoke(check_data, [*command, "--loss", loss]).stdout
    assert "rate" not in text and ("mean of stars: 3" in text) == bool(means)


def test_check_data(tmp_path):
    path = write(tmp_path / "a.csv", "click,site,tags\n1,a,1|2|3\n0,,\n0,b,1\nz,a,1\n0,a,4|1\n")
    report = json.loads(CliRunner().invoke(check_data, [path, "--json", "--max-bad-lines", "1"]).stdout)
    assert (report["rows"], report["skipped_lines"], report["label_means"]) == (4, 1, {"click": 0.25})
    assert [list(slot.values()) for slot in report["slots"]] == [
        ["site", "categorical", 0.75, 2, 0, 0.75, 1],
        ["tags", "sequence", 0.75, 4, 0, 1.5, 3],
    ]
    text = CliRunner().invoke(check_data, [path, "--max-bad-lines", "1"])
    assert "positive rate of click: 25.00%" in text.stdout and "sequence (separator='|'" in text.stderr
