"""A long wait for input notices a Ctrl-C that Python has noted, but that did not end the wait."""

import _thread
import signal
import threading
from concurrent.futures import Future

import pytest

from slotgraph.executor.system.interrupts import result_of
from slotgraph.executor.system.prefetch import read_ahead


@pytest.mark.parametrize("ahead", [False, True])
def test_an_interrupt_is_noticed_before_the_input_comes(ahead):
    coming = Future()
    late = threading.Timer(60, coming.set_result, ["too late"])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    items = read_ahead((coming.result() for _ in range(1)), 1, coming.cancel)
    try:
        with pytest.raises(KeyboardInterrupt):
            late.start()
            threading.Timer(0.1, _thread.interrupt_main).start()
            next(items) if ahead else result_of(coming)
    finally:
        late.cancel()
        signal.signal(signal.SIGINT, previous)
    assert coming.cancel()
