"""Searching for a better model."""
