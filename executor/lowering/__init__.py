"""Lowers a plan to one XLA program: a pull of rows, a pure dense function, and a push of updates."""
