"""Scoring requests from an artifact."""
