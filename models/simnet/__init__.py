"""Text-matching models. Their score ranks a query's titles, and is not a probability."""

from slotgraph.models.simnet.bow import bow

MODELS = {"simnet-bow": bow}
