"""Counters built by hand with pandas, and LightGBM with its defaults, on the flights.

Usage: hand_counters.py TRAIN MODEL [TEST]. With TEST, it also prints the test AUC.
"""

import sys

import lightgbm
import numpy as np
import pandas as pd

DELAY_HOURS, WINDOW_HOURS = 3, (3, 24, 168, 9000)
ROUTE = ["origin", "destination"]
KEYS = [[], ["origin"], ["destination"], ROUTE, ["origin", "hour"], [*ROUTE, "hour"]]


def features(rows, overall):
    """Adds each key's count and smoothed label mean, over windows that end the delay before each row."""
    rows = rows.assign(hour=rows.date.dt.hour, weekday=rows.date.dt.day_of_week)
    rows = rows.astype({"origin": "category", "destination": "category"})
    minutes, columns = ((rows.date - rows.date.min()) // pd.Timedelta(minutes=1)).to_numpy(), {}
    for key in KEYS:
        groups = rows.groupby(key, observed=True).ngroup().to_numpy() if key else np.zeros(len(rows), int)
        # One sorted number for key and time makes every window two binary searches, which beats `rolling`.
        order = np.argsort(places := groups.astype(np.int64) * 2**24 + minutes, kind="stable")
        places, positives = places[order], np.append(0, rows.label.to_numpy()[order].cumsum())
        stops = places.searchsorted(places - 60 * DELAY_HOURS, "right")
        for hours in WINDOW_HOURS:
            starts = places.searchsorted(places - 60 * (DELAY_HOURS + hours), "right")
            counts, means = np.empty((2, len(rows)), np.float32)
            counts[order] = stops - starts
            means[order] = (positives[stops] - positives[starts] + overall) / (stops - starts + 1)
            columns |= {f"{'_'.join(key)}_count_{hours}": counts, f"{'_'.join(key)}_mean_{hours}": means}
    return rows.drop(columns=["date", "label"]).assign(**columns)


def main(train_file, model_file, test_file=None):
    train = pd.read_parquet(train_file)
    every = pd.concat([train, pd.read_parquet(test_file)], ignore_index=True) if test_file else train
    inputs = features(every, train.label.mean())
    model = lightgbm.LGBMClassifier(verbose=-1).fit(inputs[: len(train)], train.label)
    model.booster_.save_model(model_file)
    if test_file:
        from sklearn.metrics import roc_auc_score

        print(roc_auc_score(every.label[len(train) :], model.predict_proba(inputs[len(train) :])[:, 1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
