"""File formats. Each module turns a file into jobs that parse a chunk; format.py lists them."""
