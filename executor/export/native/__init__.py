"""Compiles an artifact for the native scorer, which runs without Python."""
