"""A shop's eight days of impressions: the shared cases' week where that is at hand, or else a plainer one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd


def week(folder):
    script = Path(os.environ.get("SLOTGRAPH_DATA", "")).parent / "cases/make-week.py"
    if os.environ.get("SLOTGRAPH_DATA") and script.exists():
        subprocess.run([sys.executable, script, folder], check=True)
        return folder
    rng = np.random.default_rng(0)
    appeal, taste, categories = rng.normal(size=200), rng.normal(size=(300, 4)), np.arange(200) % 4
    pd.DataFrame({"item": range(200), "category": list("abcd") * 50}).to_csv(
        folder / "items.csv", index=False
    )
    pd.DataFrame({"user": range(300), "age": list("xyz") * 100}).to_csv(folder / "users.csv", index=False)
    for day in range(8):
        rows = pd.DataFrame(
            {"request": np.arange(6000) // 5 + 1200 * day, "position": np.arange(6000) % 5 + 1}
        )
        rows["time"] = 1_780_272_000 + 86_400 * day + np.sort(rng.integers(86_400, size=1200)).repeat(5)
        rows["user"], rows["item"] = rng.integers(300, size=1200).repeat(5), rng.integers(200, size=6000)
        logits = appeal[rows.item] + taste[rows.user, categories[rows.item]] - 1.5
        rows.assign(click=(rng.logistic(size=6000) < logits) * 1).to_csv(
            folder / f"day{day + 1}.csv", index=False
        )
    return folder
