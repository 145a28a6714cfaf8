"""Other people's files, against a few lines of plain Python each."""

import csv
from collections import defaultdict

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.data.features.fit.fitting import fit_features
from slotgraph.executor.data.features.infer.drafting import infer_features
from tests.executor.data.support import dataset, read, var


def token_lines(real_data, name):
    path = real_data / "formats" / name
    return path, [line.split() for line in path.read_text().splitlines() if line.strip()]


def read_raw(path, **roles):
    """With the inferred format and features, less their vocabularies and scaling."""
    spec = infer_features(path, **roles).to_json()
    for feature in spec["features"]:
        feature |= {"encoding": "raw"} if feature["kind"] == "sequence" else {"standardize": False}
    return read(path, features=spec, batch_size=64, thread_num=2)


def test_multislot(real_data, either_parser):
    path, lines = token_lines(real_data, "multislot.txt")
    expected = {f"slot_{i}": [] for i in range(102)}
    for tokens in map(iter, lines):
        for values in expected.values():
            values.append([int(next(tokens)) for _ in range(int(next(tokens)))])
    assert read(path, use_var=[var(name, ragged=True) for name in expected]) == expected
    assert read_raw(path) == expected


@pytest.mark.parametrize(
    ("name", "step", "label"),
    [("slot_value.txt", 1, None), ("simnet_slot.txt", 1, []), ("feasign_slot.txt", -1, "1")],
)
def test_slots(real_data, either_parser, name, step, label):
    path, lines = token_lines(real_data, name)
    expected = defaultdict(lambda: [[] for _ in lines])
    for row, tokens in enumerate(lines):
        for slot, value in (token.split(":")[::step] for token in tokens):
            number = float(np.float32(value)) if "." in value else int(value)
            expected[slot][row].append(number)
    assert read_raw(path, label=label) == expected


@pytest.mark.parametrize("name", ["agaricus.libsvm", "criteo.ffm"])
def test_libsvm_and_libffm(real_data, either_parser, name):
    path, lines = token_lines(real_data, name)
    expected = defaultdict(lambda: [[] for _ in lines], label=[[int(tokens[0])] for tokens in lines])
    for row, tokens in enumerate(lines):
        for *field, index, value in (token.split(":") for token in tokens[1:]):
            slot = f"field_{field[0]}" if field else "features"
            expected[slot][row].append(int(index))
            expected[f"{slot}_weight"][row].append(float(np.float32(value)))
    assert read_raw(path) == expected


def test_avazu_keeps_its_ids_and_its_codes_are_categories(real_data):
    path = real_data / "avazu/avazu_10k.csv"
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    features = fit_features(infer_features(path, label="click", id="id"), path)
    assert {feature.kind for feature in features.spec.features} == {"categorical"}
    found = read(path, features=features, batch_size=4096)
    assert found["id"] == [[row["id"]] for row in rows]
    assert found["click"] == [[int(row["click"])] for row in rows]


def test_inferred_features_serve_logistic_regression_on_criteo(real_data, core):
    training, validation = real_data / "criteo/train-*", real_data / "criteo/valid.tsv"
    features = fit_features(infer_features(training), training)

    def one_hot(files):
        block = dataset(files, InMemoryDataset, features=features).to_block()
        parts = [
            scipy.sparse.eye_array(output.rows, format="csr")[block.columns[output.name][:, 0]]
            for output in features.outputs
            if output.role == "ids"
        ]
        return scipy.sparse.hstack(parts), block.columns["label"][:, 0]

    model = LogisticRegression(C=0.05, max_iter=300).fit(*one_hot(training))
    inputs, labels = one_hot(validation)
    assert roc_auc_score(labels, model.decision_function(inputs)) >= 0.7555
