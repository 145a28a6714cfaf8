"""The metrics' accumulators, by what they keep: sums, histograms or whole examples."""
