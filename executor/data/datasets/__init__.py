"""Datasets, which stream or hold examples, and shuffle and batch them."""
