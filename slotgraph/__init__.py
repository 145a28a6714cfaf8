"""slotgraph: a static-graph compiler and executor for CTR and text-matching models."""
