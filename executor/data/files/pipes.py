"""Runs a user's command on a file, and makes sure that nothing it starts is left behind."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress

from slotgraph.executor.data.files.exit_status import verdict
from slotgraph.executor.data.files.opening import open_text
from slotgraph.graph.errors import DataError

MAX_SPOOL_BYTES = 1 << 30
_PIECE_BYTES = 1 << 16
_STDERR_TAIL_BYTES = 2000


class Command:
    """A shell command with a file's content on its standard input, so the shell never sees the name.

    Files are read in order. So that commands still run side by side, the output of one whose turn has
    not come goes to a temporary file.
    """

    def __init__(self, command: str, path: str, encoding: str | None) -> None:
        self._name = f"pipe_command {command!r}"
        self._command, self._path = command, path
        self._failure: Exception | None = None
        self._has_turn = threading.Event()
        self._is_replaying = False
        with ExitStack() as stack:
            self._stderr = stack.enter_context(tempfile.TemporaryFile())
            self._spool = stack.enter_context(tempfile.TemporaryFile())
            # The guard's input ends when this process does, even by SIGKILL; it then kills its group.
            watch = ["/bin/sh", "-c", "read _; kill -9 0"]
            guard = stack.enter_context(subprocess.Popen(watch, stdin=subprocess.PIPE, process_group=0))
            # Without pipefail, a failure early in a pipeline would pass for a short file.
            shell = [bash, "-o", "pipefail"] if (bash := shutil.which("bash")) else ["/bin/sh"]
            self._statuses = stack.enter_context(tempfile.TemporaryFile())
            if bash:  # only bash reports each stage's exit status
                command = f"trap 'echo ${{PIPESTATUS[@]}} >&{self._statuses.fileno()}' EXIT; {command}"
            self._process = stack.enter_context(
                subprocess.Popen(
                    [*shell, "-c", command],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._stderr,
                    bufsize=0,
                    pass_fds=[self._statuses.fileno()],
                    process_group=guard.pid,
                )
            )
            self._group = guard.pid
            self._feeder = threading.Thread(target=self._feed, args=[encoding], daemon=True)
            self._spooler = threading.Thread(target=self._spool_ahead, daemon=True)
            for thread in (self._feeder, self._spooler):
                thread.start()
                stack.callback(thread.join)
            stack.callback(self.kill)
            self._cleanup = stack.pop_all()

    def _feed(self, encoding: str | None) -> None:
        assert self._process.stdin
        try:
            with open_text(self._path, encoding, maybe_binary=True) as stream, suppress(BrokenPipeError):
                while data := memoryview(stream.read(1 << 20)):
                    while data:
                        data = data[self._process.stdin.write(data) :]
        except Exception as error:
            self._failure = error
        finally:
            self._process.stdin.close()
        # A failed command's background processes would keep its output open.
        if not self._verdict()[0]:
            self.kill()

    def _verdict(self) -> tuple[bool, str | None]:
        status, stages = self._process.wait(), os.pread(self._statuses.fileno(), 4096, 0).split()
        return verdict(self._command, status, [int(code) for code in stages if code.isdigit()])

    def _output(self) -> bytes:
        assert self._process.stdout
        return self._process.stdout.read(_PIECE_BYTES)

    def _spool_ahead(self) -> None:
        try:
            while (
                not self._has_turn.is_set()
                and self._spool.tell() < MAX_SPOOL_BYTES
                and (data := self._output())
            ):
                self._spool.write(data)
            self._spool.flush()
        except OSError as error:
            self._failure = DataError(
                f"cannot keep the output of {self._name} in {tempfile.gettempdir()}: {error}"
            )
            self.kill()

    def read(self, size: int) -> bytes:
        """Returns the next bytes of output. A failure raises before the end, so no half line is parsed."""
        if not self._has_turn.is_set():
            self._has_turn.set()
            self._spooler.join()
            self._is_replaying = True
            if self._failure:
                raise self._failure
            self._spool.seek(0)
        if self._is_replaying and (data := self._spool.read(size)):
            return data
        self._is_replaying = False
        data = self._output()
        if not data:
            self._check_exit()
        return data

    def _check_exit(self) -> None:
        status = self._process.wait()
        self.kill()
        self._feeder.join()
        if self._failure:
            raise self._failure
        succeeded, remark = self._verdict()
        if succeeded:
            if remark:
                logging.getLogger("slotgraph").warning(f"{self._name} on {self._path}: {remark}")
            self._stderr.seek(0)
            while data := self._stderr.read(_PIECE_BYTES):
                sys.stderr.write(data.decode(errors="replace"))
            self._stderr.truncate(0)
            return
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES))
        said = self._stderr.read().decode(errors="replace").strip()
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        detail = f"its stderr ends:\n{said}" if said else "its stderr is empty"
        raise DataError(f"{self._name} {ending} on {self._path}; {f'{remark}; ' if remark else ''}{detail}")

    def kill(self) -> None:
        """Kills the command's process group, and is safe from any thread.

        Until `close` reaps the guard, the group's id cannot be reused.
        """
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, signal.SIGKILL)

    def close(self) -> None:
        self._cleanup.close()
