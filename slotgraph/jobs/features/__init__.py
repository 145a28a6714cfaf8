"""From raw columns to the inputs of a job's model."""
