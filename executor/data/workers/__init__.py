"""Shares a dataset's examples among the workers of a job."""
