"""Turns batches into the arrays of a window: host ops, deduplication, padding and routing."""
