"""The ops, each with its type rule and its meaning. graph/builder adds them to programs."""
