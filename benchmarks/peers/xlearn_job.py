"""Trains an xLearn model for one epoch on all the cores, and saves it: fm|ffm FILE WIDTH MODEL."""

import os
import sys

import xlearn

os.environ.setdefault("USER", "peer")  # it names its log after this, and crashes without it
kind, file, width, out = sys.argv[1:]
model = xlearn.create_fm() if kind == "fm" else xlearn.create_ffm()
model.setTrain(file)
model.setQuiet()
model.fit({"task": "binary", "k": int(width), "epoch": 1, "opt": "adagrad"}, out)
