"""The Executor, the loop over a dataset, checkpointed epochs and warm starts."""
