"""Scores requests with an artifact."""
