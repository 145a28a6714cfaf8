"""Inference artifacts."""
