"""Compiling and running windows of steps, and pipelines."""
