"""Embedding tables: the maps from ids to rows on the host, and the stores that hold the rows."""
