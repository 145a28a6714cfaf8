"""From a plan to one XLA program: pull, a pure dense function, push."""
