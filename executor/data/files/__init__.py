"""Finds, opens and identifies input files, and cuts them into chunks."""
