"""Compiles and runs windows of steps, and pipelines."""
