"""Everything that runs a program: lowering, the feed, tables, metrics and storage."""
