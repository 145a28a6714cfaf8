"""Decides whether a new model may go live, and publishes it."""
