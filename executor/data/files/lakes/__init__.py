"""Tables whose rows are decided by a log, and not by the files that lie in their folder."""
