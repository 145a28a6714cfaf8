"""From raw columns to a model's inputs: declared or inferred, fitted on training data, then applied."""
