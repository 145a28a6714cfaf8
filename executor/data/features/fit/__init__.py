"""Fits vocabularies, buckets and statistics on the training data."""
