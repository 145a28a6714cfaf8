"""Reads lake tables, whose rows are decided by a log, and not by the files in their folder."""
