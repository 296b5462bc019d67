"""The routes, and what guards them: the key, and the limits on a body and on the queue."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hmac import compare_digest
from time import time

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..engine import Engine
from .answer import Answer, Endpoint
from .chat import Chat
from .choices import Served
from .completions import Completions
from .metrics import Metrics
from .protocol import MAX_BODY_BYTES, ApiError, Json

MAX_REQUESTS = 2048
"""That run or wait. Each choice counts as one."""

# The engine takes about this long to start a prompt, and should not share the GIL with the response's start meanwhile.
_HEAD_START_S = 0.001


def application(engine: Engine, name: str, api_key: str | None = None) -> FastAPI:
    served, server = Served(engine), _Server(engine, name, api_key)
    chat, completions = Chat(served), Completions(served)
    handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect, Exception], _error_response)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)  # type: ignore[arg-type]
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(server.check_key)])

    @v1.post("/chat/completions")
    async def complete_chat(request: Request) -> Response:
        return await server.answer(chat, request)

    @v1.post("/completions")
    async def complete_text(request: Request) -> Response:
        return await server.answer(completions, request)

    @v1.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [server.model(name)]}

    @v1.get("/models/{model:path}")
    async def show_model(model: str) -> Json:
        return server.model(model)

    @app.get("/health")
    async def health() -> Json:
        if not engine.is_open:
            raise ApiError(503, "The engine has stopped. The server's log has the cause.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(server.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(v1)
    return app


class _Server:
    def __init__(self, engine: Engine, name: str, api_key: str | None) -> None:
        self._engine, self._name, self._api_key, self._created = engine, name, api_key, int(time())
        self.metrics = Metrics(engine)
        self._requests = 0
        self._watchers: set[asyncio.Task[None]] = set()  # The event loop alone would not keep them alive.

    async def check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and compare_digest(key.encode("latin-1"), self._api_key.encode())
        ):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def model(self, name: str) -> Json:
        if name != self._name:
            raise ApiError(404, f"This server has only the model {self._name!r}.", "model", "model_not_found")
        about = {"object": "model", "created": self._created, "owned_by": "vdcores"}
        return {"id": name, **about, "max_model_len": self._engine.context}

    async def answer(self, endpoint: Endpoint, request: Request) -> Response:
        with ExitStack() as held:
            held.enter_context(self._queued(1))
            body = endpoint.body.parse(await _limited_body(request))
            self.model(body.model)
            held.callback((answer := Answer(endpoint, body, self.metrics)).close)
            choices = await asyncio.to_thread(list, endpoint.choices(body))
            held.enter_context(self._queued(len(choices) - 1))
            answer.submit(self._engine, choices)
            self._watchers.add(watcher := asyncio.create_task(_release_at_the_end(request, held.pop_all())))
            watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            await asyncio.sleep(_HEAD_START_S)
            return StreamingResponse(
                answer.events(), media_type="text/event-stream", headers={"cache-control": "no-cache"}
            )
        return Response(json.dumps(await answer.whole()), media_type="application/json")

    @contextmanager
    def _queued(self, count: int) -> Iterator[None]:
        if self._requests + count > MAX_REQUESTS:
            raise ApiError(
                429, f"The queue is full, with {MAX_REQUESTS:,} requests. Try again later.", code="queue_full"
            )
        self._requests += count
        try:
            yield
        finally:
            self._requests -= count


async def _limited_body(request: Request) -> bytearray:
    body, stated_bytes = bytearray(), int(request.headers.get("content-length", 0))
    if stated_bytes <= MAX_BODY_BYTES:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                break
        else:
            return body
    raise ApiError(413, f"A request's body may have at most {MAX_BODY_BYTES >> 20} MiB.")


async def _release_at_the_end(request: Request, held: ExitStack) -> None:
    """After the body, the next message comes when the client has gone or the response is complete."""
    with held:
        await request.receive()


async def _error_response(_: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers, error = error.headers, ApiError(error.status_code, error.detail)
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server has failed. Its log has the cause.")
    return Response(json.dumps(error.body), error.status, headers, "application/json")
