"""Saving and restoring a program's state."""
