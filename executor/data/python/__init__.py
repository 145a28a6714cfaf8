"""Reads examples that Python code gives: feeds, rows and generators."""
