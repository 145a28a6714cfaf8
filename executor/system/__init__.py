"""What the other layers need of the machine: memory, signals, timing, atomic folders and threads."""
