"""File formats. Each module cuts a file into chunks and parses them; format.py lists them."""
