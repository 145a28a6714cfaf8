"""Times a Predictor for whole_jobs.py: MODEL ROWS.json. It prints two numbers.

They are the clock at the first score, and then the median seconds for one raw row.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import slotgraph as sg

rows = json.loads(Path(sys.argv[2]).read_text())
predictor = sg.Predictor(sys.argv[1])
predictor.predict(rows[:1])
print(time.time())
time.sleep(3)  # so that nothing is still being compiled
seconds = []
for row in rows:
    start = time.perf_counter()
    predictor.predict([row])
    seconds.append(time.perf_counter() - start)
print(statistics.median(seconds))
