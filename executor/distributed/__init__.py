"""Runs on several devices and processes: the process group, its collectives, meshes and the launcher."""
