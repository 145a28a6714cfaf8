"""The benchmark workloads, and timing them."""
