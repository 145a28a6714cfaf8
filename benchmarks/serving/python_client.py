"""Times a Predictor: MODEL ROWS.jsonl [RANKINGS.jsonl]. Any release can run it.

It prints the clock at the first score, the median seconds for one raw row, and those for a ranking.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import slotgraph as sg


def median_seconds(call: Callable[[Any], object], path: str, rounds: int) -> float:
    with open(path) as lines:
        requests, seconds = list(map(json.loads, lines)), []
    for request in requests * rounds:
        start = time.perf_counter()
        call(request)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


predictor = sg.Predictor(sys.argv[1])
with open(sys.argv[2]) as lines:
    predictor.predict([json.loads(next(lines))])
print(time.time())
time.sleep(3 * ("jax" in sys.modules))  # so that nothing is still being compiled
print(median_seconds(lambda row: predictor.predict([row]), sys.argv[2], 1))
if sys.argv[3:]:
    print(median_seconds(lambda request: predictor.rank(**request), sys.argv[3], 10))
