"""The server's routes: the Open Inference Protocol under /v2, and plain JSON for people."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from slotgraph.executor.serving.explaining import Explainer, Explanation, encoded
from slotgraph.executor.serving.limits import TooLarge, check_items
from slotgraph.executor.serving.ranking import best_first
from slotgraph.executor.serving.retrieval.query import Query
from slotgraph.executor.serving.retrieval.retriever import Retriever, row_reader
from slotgraph.executor.serving.version import Version
from slotgraph.graph.errors import DataError, StorageError
from slotgraph.server import bodies, protocol
from slotgraph.server.batching import Batcher, Work
from slotgraph.server.loading import Loader
from slotgraph.server.monitoring import Monitor
from slotgraph.server.settings import MOST_COMPARISONS, Refusal, ServerOptions, token
from slotgraph.server.traffic import Kind

Endpoint = Callable[[Request], Awaitable[Response]]
_LONGEST_MESSAGE = 2000
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    503: {"retry-after": "1"},
}
log = logging.getLogger("slotgraph")


def _json(document: Any, status: int = 200) -> Response:
    return Response(bodies.to_json(document), status, _ERROR_HEADERS.get(status), "application/json")


def _error(error: Exception) -> Response:
    if isinstance(error, Refusal | DataError):
        status = error.status if isinstance(error, Refusal) else 413 if isinstance(error, TooLarge) else 400
        return _json({"error": str(error)[:_LONGEST_MESSAGE]}, status)
    if isinstance(error, ClientDisconnect):
        return _json({"error": "the client left before its body was whole"}, 400)
    log.error("a request failed", exc_info=error)
    return _json({"error": "the server failed on this request; its log says why"}, 500)


def _digest(version: Version) -> str:
    return version.model.artifact.identity


class Service:
    """One worker's model, queue and metrics."""

    def __init__(self, settings: ServerOptions) -> None:
        self._settings, self._token = settings, token()
        self._monitor = Monitor(lambda: self.loader.current)
        self.loader: Loader = Loader(settings, lambda result: self._monitor.loads.labels(result).inc())
        self._batcher = Batcher(
            lambda: self.loader.version, settings.max_queue, self._monitor.batch_rows.observe
        )
        # Events have a queue and a thread of their own, so that no score waits for the disk.
        self._event_batcher = Batcher(lambda: self.loader.version, settings.max_queue, lambda rows: None)
        # So do explanations, which are slow.
        self._explainer = Batcher(lambda: self.loader.version, settings.max_queue, lambda rows: None)

    def application(self) -> Starlette:
        models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        routes = [
            self._route("POST", "/predict", self._predict),
            self._route("POST", "/rank", self._rank),
            self._route("POST", "/explain", self._explain),
            self._route("POST", "/retrieve", self._retrieve),
            self._route("POST", "/similar", self._similar),
            self._route("POST", "/events", self._events),
            *(self._route("POST", f"{model}/infer", self._infer) for model in models),
            *(
                self._route("GET", f"/v2/health/{state}", self._health, is_open=True)
                for state in ("live", "ready")
            ),
            *(self._route("GET", f"{model}/ready", self._model_ready, is_open=True) for model in models),
            *(self._route("GET", model, self._model_metadata) for model in models),
            self._route("GET", "/v2", self._server_metadata),
            self._route("GET", "/metrics", self._metrics),
        ]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys((404, 405), self._no_route))

    def _route(self, method: str, path: str, endpoint: Endpoint, *, is_open: bool = False) -> Route:
        name = endpoint.__name__.removeprefix("_")

        async def guarded(request: Request) -> Response:
            started = time.perf_counter()
            try:
                if self._token and not is_open:
                    self._check_token(request)
                response = await endpoint(request)
            except Exception as error:
                response = _error(error)
            self._monitor.answered(name, response.status_code, time.perf_counter() - started)
            return response

        return Route(path, guarded, methods=[method])

    async def _no_route(self, request: Request, error: Any) -> Response:
        self._monitor.answered("unknown", error.status_code, 0)
        asked, name = f"{request.method} {request.scope['path'][:200]}", self._settings.name
        message = f"there is no {asked}; POST to /predict, /rank or /v2/models/{name}/infer"
        return _json({"error": message}, error.status_code)

    def _check_token(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            given.strip().encode("latin-1"), self._token
        ):
            raise Refusal(401, "this server needs its token, as `Authorization: Bearer TOKEN`")

    def _check_model(self, request: Request, version: Version) -> None:
        if (name := request.path_params["name"]) != self._settings.name:
            raise Refusal(404, f"this server has the model {self._settings.name!r}, not {name!r}")
        if (asked := request.path_params.get("version", _digest(version))) != _digest(version):
            raise Refusal(404, f"the model is at version {_digest(version)}, not {asked!r}")

    async def _body(self, request: Request) -> bytes:
        self._batcher.check_room()  # before any work is spent on it
        body = await bodies.read_body(request, self._settings)
        for follower in self.loader.current.followers if self._settings.workers > 1 else ():
            if follower.is_behind():
                await asyncio.to_thread(follower.catch_up)
        return body

    def _check_names(self, rows: list[Any], body: bytes) -> None:
        bodies.check_names(rows, body, self.loader.version.model.columns, self._settings)

    def _note(self, kind: Kind, rows: list[Any], **arguments: Any) -> None:
        if self._settings.watch:
            self.loader.traffic.note(kind, rows, **arguments)

    async def _scored(self, rows: list[Any], body: bytes) -> tuple[Version, dict[str, Any]]:
        version, outputs = await self._batcher.answer(Work(len(rows), rows, body_bytes=len(body)))
        self._monitor.sample(version.model, rows, outputs)
        self._note("predict", rows)
        return version, outputs

    async def _predict(self, request: Request) -> Response:
        body = await self._body(request)
        rows = bodies.parsed(body, bodies.Predict).rows
        bodies.check_rows(len(rows), self._settings)
        self._check_names(rows, body)
        version, outputs = await self._scored(rows, body)
        return _json(
            {
                "model": _digest(version),
                "scores": {name: bodies.for_each_row(output) for name, output in outputs.items()},
            }
        )

    async def _explain(self, request: Request) -> Response:
        body = await self._body(request)
        asked = bodies.parsed(body, bodies.Explain)
        bodies.check_rows(len(asked.rows), self._settings)
        self._check_names(asked.rows, body)

        def explain(version: Version) -> Explanation:
            explainer, rows = (
                Explainer.of(version.model, asked.output),
                encoded(version.model, asked.rows),
            )
            advice = "each row is scored many times over, so send fewer rows"
            check_items(explainer.cost(rows), version.model.compiling.most_items, advice)
            return explainer.explain(rows)

        version, found = await self._explainer.answer(
            Work(len(asked.rows), call=explain, body_bytes=len(body))
        )
        parts = {name: each.tolist() for name, each in found.parts.items()}
        answer = {"model": _digest(version), "scores": found.scores, "base": found.base, "parts": parts}
        return _json(answer if found.classes is None else answer | {"classes": found.classes.tolist()})

    async def _rank(self, request: Request) -> Response:
        body = await self._body(request)
        asked = bodies.parsed(body, bodies.Rank)
        bodies.check_rows(len(asked.candidates), self._settings)
        self._check_names([asked.context, *asked.candidates], body)
        version, scores = await self._batcher.answer(
            Work(
                len(asked.candidates),
                call=lambda version: version.ranker.scores(asked.context, asked.candidates, asked.output),
                body_bytes=len(body),
            )
        )
        indices, best = best_first(scores, asked.k)
        outputs = {asked.output or version.model.artifact.output_names[0]: scores}
        self._monitor.sample(version.model, asked.candidates, outputs, asked.context)
        self._note("rank", asked.candidates, context=asked.context, output=asked.output)
        return _json({"model": _digest(version), "indices": indices, "scores": best})

    def _query(self, asked: bodies.Search) -> Query:
        options = {
            key: getattr(asked, key) for key in asked.__struct_fields__ if key not in ("events", "items")
        }
        query, most = Query.of(**options), self._settings.max_rows
        if len(query.exclude) + len(query.among or ()) + sum(len(each.values) for each in query.where) > most:
            raise Refusal(413, f"the filters' values and ids are over the limit of {most:,} (--max-rows)")
        return query

    def _check_search(self, retriever: Retriever, query: Query, searches: int, ranked: int = 0) -> None:
        items, most = len(retriever.search.ids), self._settings.max_rows
        if searches * max(query.k, ranked) > most:
            raise Refusal(
                413,
                f"k, or the candidates, for each of the users or items "
                f"is over the limit of {most:,} (--max-rows)",
            )
        # Each item that a limit lets in may take a search of its own.
        searches *= query.k if query.at_most else 1
        if searches > (most := max(MOST_COMPARISONS // items, 100 if query.at_most else 1)):
            raise Refusal(
                413,
                f"a search of {items:,} items takes at most {most:,} users at once, "
                "or with `at_most` as many results",
            )

    async def _retrieve(self, request: Request) -> Response:
        body = await self._body(request)
        asked = bodies.parsed(body, bodies.Retrieve)
        bodies.check_rows(len(asked.events), self._settings)
        self._check_names(asked.events, body)
        query = self._query(asked)

        def retrieve(version: Version) -> list[dict[str, Any]]:
            log = (retriever := version.retriever).read(asked.events)
            ranked = retriever.pool_size(query) if retriever.second_stage else 0
            self._check_search(retriever, query, len(set(log.users.tolist())), ranked)
            return [each._asdict() for each in retriever.retrieve(log, query, row_reader(asked.events))]

        version, users = await self._batcher.answer(
            Work(len(asked.events), call=retrieve, body_bytes=len(body))
        )
        self._note("retrieve", asked.events, query=query._replace(k=1, exclude=[], among=None))
        return _json({"model": _digest(version), "users": users})

    async def _similar(self, request: Request) -> Response:
        body = await self._body(request)
        asked = bodies.parsed(body, bodies.Similar)
        query = self._query(asked)

        def similar(version: Version) -> list[dict[str, Any]]:
            self._check_search(version.retriever, query, len(asked.items))
            return [each._asdict() for each in version.retriever.similar(asked.items, query)]

        version, items = await self._batcher.answer(
            Work(len(asked.items), call=similar, body_bytes=len(body))
        )
        self._note("similar", [{}], query=query._replace(exclude=[], among=None))
        return _json({"model": _digest(version), "items": items})

    async def _events(self, request: Request) -> Response:
        if not self._settings.events:
            raise Refusal(404, "this server takes no events; start it with --events")
        self._event_batcher.check_room()
        body = await bodies.read_body(request, self._settings)
        rows = bodies.parsed(body, bodies.Predict).rows
        bodies.check_rows(len(rows), self._settings)
        self._check_names(rows, body)
        work = Work(len(rows), call=lambda _: self.loader.accept(rows, body), body_bytes=len(body))
        try:
            _, answer = await self._event_batcher.answer(work)
        except StorageError as error:
            log.warning(f"warning: {error}")
            raise Refusal(503, "the events could not be stored; send them again, with their ids") from None
        self._note("events", rows)
        return _json(answer)

    async def _infer(self, request: Request) -> Response:
        self._check_model(request, self.loader.version)
        length = request.headers.get(protocol.HEADER_LENGTH)
        sent = await self._body(request)
        asked, columns = protocol.read_request(sent, length, self._settings)
        self._check_names([dict.fromkeys(columns)], sent)
        version, outputs = await self._scored(protocol.as_rows(columns), sent)
        self._check_model(request, version)
        head = {"model_name": self._settings.name, "model_version": _digest(version)}
        body, json_length = protocol.write_response(asked, head, outputs)
        if json_length is None:
            return Response(body, media_type="application/json")
        return Response(
            body, headers={protocol.HEADER_LENGTH: str(json_length)}, media_type="application/octet-stream"
        )

    async def _health(self, request: Request) -> Response:
        return _json({"live": True, "ready": True})

    async def _model_ready(self, request: Request) -> Response:
        self._check_model(request, self.loader.version)
        return _json({"name": self._settings.name, "ready": True})

    async def _model_metadata(self, request: Request) -> Response:
        self._check_model(request, version := self.loader.version)
        head = {"name": self._settings.name, "versions": [_digest(version)], "platform": "slotgraph_model"}
        return _json(head | protocol.signature(version.model))

    async def _server_metadata(self, request: Request) -> Response:
        return _json(
            {
                "name": "slotgraph",
                "version": metadata.version("slotgraph"),
                "extensions": ["binary_tensor_data"],
            }
        )

    async def _metrics(self, request: Request) -> Response:
        return Response(self._monitor.text(), media_type=CONTENT_TYPE_LATEST)
