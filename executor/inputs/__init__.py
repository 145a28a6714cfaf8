"""From batches to the arrays of a window: host ops, deduplication, padding and routing."""
