"""Streaming metrics' accumulators. They live on the host in float64, so they stay exact at any count."""
