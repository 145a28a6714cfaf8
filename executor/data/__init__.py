"""From files, generators and arrays to batches of columns."""
