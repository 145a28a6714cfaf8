"""A real server process on loopback, a plain client, and models that can be told apart."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import slotgraph as sg
from slotgraph.cli.serving import serve
from slotgraph.executor.export.chains import SeenManifest
from slotgraph.executor.export.reading import PrivateCopy, model_folder
from slotgraph.server import loading
from slotgraph.server.orders import ChainChange, Copied, Load
from slotgraph.server.routes import Service
from slotgraph.server.settings import ServerOptions
from tests.support import started


def wait_until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Server:
    def __init__(self, process, log, headers):
        self.process, self._log, self.headers = process, log, headers
        wait_until(lambda: "http://" in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port = int(re.search(r"http://127.0.0.1:(\d+)", self.log)[1])

    @property
    def log(self):
        return self._log.read_text()

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None, headers=None, connection=None):
        """The status, and the answer's JSON or text."""
        with contextlib.nullcontext(connection) if connection else self.connection() as connection:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            is_json, text = response.getheader("content-type") == "application/json", response.read().decode()
        return response.status, json.loads(text) if is_json else text

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {(each.name.removeprefix("slotgraph_"), *each.labels.values()): each.value for each in samples}


class Routes:
    """A worker's routes in this process, with no socket, and with one size to compile."""

    def __init__(self, folder, *arguments, contexts=()):
        given = serve.make_context("serve", [str(folder), *map(str, arguments)]).params
        with mock.patch.object(loading, "USUAL_SIZES", [1024]):
            del given["join"], given["join_key"]
            service = self.service = Service(ServerOptions(**given | {"contexts": contexts, "joins": {}}))
        folder, manifest, saved_at = SeenManifest.read(model_folder(folder))
        copy, loader = PrivateCopy.of(folder, manifest), service.loader
        loader._current = loader._loaded(
            Load([ChainChange([Copied(folder, manifest, copy.places)], False)], {}, saved_at), [[copy]]
        )
        self._application = service.application()

    def ask(self, path, body, headers=None):
        """The status, and the answer's JSON."""
        body, sent = json.dumps(body).encode() if isinstance(body, dict) else body, []
        headers = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]

        async def receive():
            return {"type": "http.request", "body": body}

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
        asyncio.run(self._application(scope, receive, send))
        return sent[0]["status"], json.loads(sent[1]["body"])


def is_refused(server):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", server.port)) != 0


class Versions:
    """Models without features, whose score says which version gave its table's rows, and which its bias."""

    def __init__(self):
        self.ids = sg.data("ids", [-1, 1], "int64", lod_level=1)
        vectors = sg.nn.sequence_pool(sg.nn.embedding(self.ids, [50_000, 1], param_attr="table"), "sum")
        self.score = vectors + sg.create_parameter([1], attr="bias")
        self.executor, self.scores = started(), {}

    def save(self, folder, base=None):
        number = len(self.scores) + 1
        sg.global_scope().set("table", np.full((50_000, 1), number))
        sg.global_scope().set("bias", [1000 * number])
        sg.save_inference_model(folder, [self.ids], [self.score], self.executor, base=base)
        digest = json.loads((folder / "manifest.json").read_text())["identity"]
        self.scores[digest] = 1002 * number
        return digest


@contextlib.contextmanager
def serving(*arguments, status=0, **variables):
    command = [
        sys.executable,
        "-m",
        "slotgraph",
        "serve",
        *map(str, arguments),
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    token = variables.get("SLOTGRAPH_TOKEN")
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=os.environ | variables) as process,
    ):
        try:
            yield (
                server := Server(
                    process, Path(log.name), {"Authorization": f"Bearer {token}"} if token else {}
                )
            )
            process.terminate()
            assert process.wait(60) == status, server.log
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()
