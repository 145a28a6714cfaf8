"""Keeps the counters and histories of a served model up to date with live events."""
