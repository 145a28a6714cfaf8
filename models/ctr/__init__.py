"""Click-through-rate models. Their score is a probability."""

from slotgraph.models.ctr.factorization import deepfm, fm, lr
from slotgraph.models.ctr.wide_deep import wide_deep

MODELS = {"lr": lr, "fm": fm, "wide-deep": wide_deep, "deepfm": deepfm}
