"""Runs a command, and writes its seconds and its peak megabytes to a file: FILE COMMAND..."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

start = time.perf_counter()
status = subprocess.run(sys.argv[2:]).returncode
seconds, kilobytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
Path(sys.argv[1]).write_text(json.dumps([seconds, kilobytes * 1024 / 1e6]))
sys.exit(status)
