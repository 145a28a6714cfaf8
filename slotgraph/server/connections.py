"""Limits on a request's headers, which uvicorn does not have: how long they take, and how large they are."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from slotgraph.server.settings import MOST_HEADER_BYTES


class LimitedProtocol(HttpToolsProtocol):
    """Closes a connection whose headers are too large, or that stalls while it has no request in progress."""

    def __init__(self, *arguments: Any, timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timeout, self._header_bytes = timeout, 0
        self._reads_headers = True
        self._stall: asyncio.TimerHandle | None = None

    def _start_waiting(self) -> None:
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and not self._stall and not self.transport.is_closing():
            self._stall = self.loop.call_later(self._timeout, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._stall:
            self._stall.cancel()
        self._stall = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data) * self._reads_headers
        super().data_received(data)
        if self._header_bytes > MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MOST_HEADER_BYTES:,} bytes.")
        self._start_waiting()

    def on_headers_complete(self) -> None:
        self._reads_headers, self._header_bytes = False, 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._reads_headers = True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._reads_headers:  # it was refused before its body was read
            self._start_waiting()
