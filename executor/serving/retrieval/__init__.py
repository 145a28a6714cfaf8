"""Finds items for users: filter, search, and rank again."""
