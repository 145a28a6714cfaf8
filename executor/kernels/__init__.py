"""The inner loops of a step behind one interface, with a native CPU version and a plain XLA one."""
