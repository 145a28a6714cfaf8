"""Turns raw columns into a model's inputs, by features that are declared or inferred, and then fitted."""
