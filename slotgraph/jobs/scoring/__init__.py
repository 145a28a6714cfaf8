"""Scoring and evaluating rows with a job's model."""
