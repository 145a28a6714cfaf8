"""The server's live events: their rate, how soon they show, what they cost scoring, and memory.

`make bench-live` runs it, on a made-up log with a fixed set of keys. The load comes from wrk, on loopback.
"""

import contextlib
import http.client
import itertools
import json
import math
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd

import slotgraph as sg
from benchmarks.serving import server
from tests.kafka import Cluster

START, USERS, ITEMS, EVENTS_EACH_SECOND = 1_700_000_000, 50_000, 5000, 2000
TRAINING_ROWS, ROUNDS = 200_000, 5
SCRIPT = f"""
local stamped, started = request, os.time()
function request() return (stamped():gsub("{START}", string.format("%d", first + os.time() - started))) end
"""


def events(first: int, count: int) -> list[dict[str, Any]]:
    rng, numbers = np.random.default_rng(first), np.arange(first, first + count)
    users, items = rng.integers(USERS, size=count), rng.integers(ITEMS, size=count)
    clicks = rng.random(count) < 0.05 + 0.03 * (items % 7)
    columns = (numbers, START + numbers / EVENTS_EACH_SECOND, users, items, clicks * 1)
    return [
        {
            "event_id": id,
            "time": at,
            "user": f"u{user}",
            "item": f"i{item}",
            "category": f"c{item % 20}",
            "click": click,
        }
        for id, at, user, item, click in zip(*(each.tolist() for each in columns), strict=True)
    ]


class Client:
    """Sends the log's next events over one connection."""

    def __init__(self, url: str) -> None:
        self._connection, self.sent = http.client.HTTPConnection(url.removeprefix("http://")), TRAINING_ROWS

    def post(self, route: str, body: bytes) -> Any:
        self._connection.request("POST", route, body)
        answer = json.load(response := self._connection.getresponse())
        assert response.status == 200, answer
        return answer

    def bodies(self, size: int) -> Iterator[bytes]:
        while True:
            self.sent += size
            yield orjson.dumps({"rows": events(self.sent - size, size)})


def seconds_to_show(client: Client) -> float:
    """The longest of 20 waits, from sending an event until the score of its user has changed."""
    waits = []
    for body in itertools.islice(client.bodies(1), 20):
        (event,) = json.loads(body)["rows"]
        asked = orjson.dumps({"rows": [event | {"time": event["time"] + 61}]})
        before, start = client.post("/predict", asked), time.perf_counter()
        client.post("/events", body)
        while client.post("/predict", asked) == before:
            assert time.perf_counter() < start + 10
        waits.append(time.perf_counter() - start)
    return max(waits)


@contextlib.contextmanager
def steady_events(client: Client, each_second: int, size: int) -> Iterator[None]:
    bodies = list(itertools.islice(client.bodies(size), server.SECONDS * each_second // size))

    def send() -> None:
        start = time.perf_counter()
        for number, body in enumerate(bodies):
            time.sleep(max(start + number * size / each_second - time.perf_counter(), 0))
            client.post("/events", body)

    (thread := threading.Thread(target=send)).start()
    yield
    thread.join()


def p99(url: str, client: Client, folder: Path, connections: int, *, with_events: bool) -> float:
    """Requests carry the time of the latest events, as live ones do."""
    now = math.ceil(START + client.sent / EVENTS_EACH_SECOND)
    (folder / "load.lua").write_text(f"{server.SCRIPT}local first = {now}\n{SCRIPT}")
    with steady_events(client, EVENTS_EACH_SECOND, 100) if with_events else contextlib.nullcontext():
        return server.load(url, folder, "predict", connections)[2]


def cost_to_scoring(url: str, client: Client, folder: Path) -> None:
    asked = ({"rows": [row | {"time": START}]} for row in events(0, 1000))
    (folder / "predict").write_text("\n".join(map(json.dumps, asked)))
    for connections in (1, server.CONNECTIONS):
        rounds = [
            [p99(url, client, folder, connections, with_events=each) for each in (False, True)]
            for _ in range(ROUNDS)
        ]
        quiet, busy = np.median(rounds, 0)
        print(
            f"p99 on {connections} connections: {busy:.2f} ms at 2,000 events a second, {quiet:.2f} at none"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, counters = Path(scratch), ["user", "item", {"key": ["user", "category"]}]
        log = pd.DataFrame(events(0, TRAINING_ROWS)).drop(columns="event_id")
        sg.train(train=log, time="time", label_delay="1m", counters=counters, epochs=1, out=folder / "run")
        with server.ours(folder / "run", "--events", folder / "events", "--watch") as (url, process):
            client, rates = Client(url), []
            print(f"an event shows within {1e3 * seconds_to_show(client):.0f} ms")
            cost_to_scoring(url, client, folder)
            for million in range(1, 11):
                bodies, start = list(itertools.islice(client.bodies(1000), 1000)), time.perf_counter()
                assert sum(client.post("/events", body)["counted"] for body in bodies) == 10**6
                rates.append(10**6 / (time.perf_counter() - start))
                print(f"after {million} million events: {server.resident_bytes(process) / 1e6:.0f} MB")
            print(f"{statistics.median(rates):,.0f} events a second, in batches of 1,000")
        with (
            contextlib.closing(Cluster()) as cluster,
            server.ours(folder / "run", "--events", cluster.url) as (url, _),
        ):
            print(f"through Kafka, an event shows within {1e3 * seconds_to_show(Client(url)):.0f} ms")


if __name__ == "__main__":
    main()
