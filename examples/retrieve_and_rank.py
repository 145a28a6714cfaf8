"""Both stages of a recommender in one call: filter, retrieve, and rank with a click model.

    python examples/retrieve_and_rank.py FOLDER

It needs `pip install pandas`. The log is made up: each user keeps to one of 20 genres.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import slotgraph as sg

folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
items = pd.DataFrame({"item": range(500), "price": rng.uniform(5, 50, 500).round(2)})
items["genre"] = [f"genre {each % 20}" for each in items.item]
user, item = np.arange(24_000) % 400, rng.integers(20, size=24_000) * 20
item += np.where(rng.random(24_000) < 0.3, user % 20, rng.integers(20, size=24_000))
log = pd.DataFrame({"user": user, "item": item, "time": range(24_000), "click": (item % 20 == user % 20) * 1})

folder.mkdir(parents=True, exist_ok=True)
items[:400].to_csv(folder / "items.csv", index=False)
job = {"train": log, "user": "user", "item": "item", "time": "time", "label": "click", "epochs": 4}
job["join"] = [{"file": folder / "items.csv", "key": "item"}]
sg.train(job, model="two-tower", out=folder / "retrieval")
sg.train(job, model="din", out=folder / "ranking")

# Today's catalogue has lost 100 items, and gained 100 that training never saw.
predictor = sg.Predictor(folder / "retrieval", ranker=folder / "ranking", joins={"item": items[100:]})
asked = [{"user": each, "time": 24_000} for each in range(50)]
found = predictor.retrieve(asked, 5, where={"price": {"<": 40}}, candidates=40)
in_genre = [int(item) % 20 == int(user) % 20 for user, best, _ in found for item in best]
print(f"{np.mean(in_genre):.0%} of the top items are of their user's genre, where chance gives 5%")
