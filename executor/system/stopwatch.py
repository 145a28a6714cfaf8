"""Divides a thread's time among its activities."""

import time


class Stopwatch:
    """The seconds that one thread has spent on each activity."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, activity: str | None) -> None:
        """Charges the time since the last lap to an activity, or to none."""
        now = time.perf_counter()
        if activity is not None:
            self.seconds[activity] = self.seconds.get(activity, 0.0) + now - self._last
        self._last = now

    def set_apart(self, activity: str, seconds: float) -> None:
        """Charges part of the current lap to another activity."""
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds
        self._last += seconds
