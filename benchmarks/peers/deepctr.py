"""DeepCTR-Torch's DeepFM on ids that slotgraph's features made. It prints a JSON result for each seed."""

import contextlib
import copy
import json
import sys
import time
import types

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score

# Importing the package would otherwise ask PyPI for a newer release.
sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)

from deepctr_torch.inputs import DenseFeat, SparseFeat  # noqa: E402
from deepctr_torch.models import DeepFM  # noqa: E402

OPTIMIZERS = ("adagrad", "adam")  # chosen between on the validation set


def train(settings, parts, optimizer, seed):
    started = time.perf_counter()
    columns = [SparseFeat(name, rows, settings["dim"]) for name, rows in settings["rows"].items()]
    columns += [DenseFeat(f"{name}_place") for name in settings["buckets"]]
    model = DeepFM(columns, columns, seed=seed)
    model.compile(optimizer, "binary_crossentropy")

    def predict(part):
        return model.predict(dict(parts[part]), batch_size=2048).ravel()

    best, best_epoch, weights, epoch = -1.0, 0, None, 0
    while epoch < settings["epochs"] and epoch - best_epoch < settings["patience"]:
        model.fit(dict(parts["train"]), parts["train"]["label"], settings["batch_size"], verbose=0)
        epoch += 1
        if (auc := roc_auc_score(parts["valid"]["label"], predict("valid"))) > best:
            best, best_epoch, weights = auc, epoch, copy.deepcopy(model.state_dict())
    seconds = time.perf_counter() - started
    model.load_state_dict(weights)
    label, scores = parts["test"]["label"], predict("test")
    test = {"auc": roc_auc_score(label, scores), "log_loss": log_loss(label, scores)}
    return {"optimizer": optimizer, "valid": best, "test": test, "epoch": best_epoch, "seconds": seconds}


def main():
    settings = json.loads(sys.argv[1])
    parts = {part: dict(np.load(f"{settings['folder']}/{part}.npz")) for part in ("train", "valid", "test")}
    for part in parts.values():
        for name in settings["buckets"]:  # slotgraph's models get these too
            ids = part[name]
            part[f"{name}_place"] = np.where(ids > 0, (ids - 0.5) / (settings["rows"][name] - 1) - 0.5, 0)
    first, *others = settings["seeds"]
    with contextlib.redirect_stdout(sys.stderr):
        tried = [train(settings, parts, optimizer, first) for optimizer in OPTIMIZERS]
        best = max(tried, key=lambda result: result["valid"])
        results = [best, *(train(settings, parts, best["optimizer"], seed) for seed in others)]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
