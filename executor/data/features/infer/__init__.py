"""Infers a feature spec from the data, and describes the data."""
