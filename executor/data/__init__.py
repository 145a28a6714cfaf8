"""Turns files, generators and arrays into batches of columns."""
