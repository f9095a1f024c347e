"""The routes, and the layers around them."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from torchchat.runner.engine import Engine
from torchchat.runner.server.answer import Answer
from torchchat.runner.server.body import body_limit, parse_body, read_body
from torchchat.runner.server.errors import ApiError, json_response
from torchchat.runner.server.fields import Body, ChatBody, CompletionBody, TokenizeBody
from torchchat.runner.server.guard import Access, Guard
from torchchat.runner.server.metrics import Counting
from torchchat.runner.server.prepare import Preparer
from torchchat.runner.server.worker import Worker

_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build_app(engine: Engine, worker: Worker, access: Access, with_page: bool) -> ASGIApp:
    api = _Api(engine, worker)
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # its own pages fetch scripts from elsewhere
    posts = {"/v1/chat/completions": api.chat, "/v1/completions": api.completion, "/tokenize": api.tokenize}
    gets = {"/v1/models": api.models, "/v1/models/{name:path}": api.model}
    gets |= {"/health": api.health, "/metrics": api.metrics} | dict.fromkeys(
        _PAGE if with_page else (), _page
    )
    for method, routes in ("POST", posts), ("GET", gets):
        for path, endpoint in routes.items():
            app.add_route(path, endpoint, [method])
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, _error_response)

    guarded: ASGIApp = Guard(app, access, keyless_paths={"/health", *_PAGE})
    if access.origins:  # outside the guard, as a browser's preflight carries no key
        guarded = CORSMiddleware(guarded, list(access.origins), ["GET", "POST"], allow_headers=["*"])
    return Counting(guarded, worker.metrics, {*posts, *gets})


class _Api:
    def __init__(self, engine: Engine, worker: Worker) -> None:
        self._worker, self._preparer = worker, Preparer(engine)
        self._threads = ThreadPoolExecutor(2, "prepare")  # one long prompt does not hold up all the others
        self._preparing = 0
        description = engine.backend.description
        self._body_limit = body_limit(description.context_length)
        self._card = {
            "id": description.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "torchchat",
            "max_model_len": description.context_length,
        }

    async def chat(self, request: Request) -> Response:
        return Answer(self._worker, await self._prepare(request, ChatBody, self._preparer.chat))

    async def completion(self, request: Request) -> Response:
        return Answer(self._worker, await self._prepare(request, CompletionBody, self._preparer.completion))

    async def tokenize(self, request: Request) -> Response:
        return json_response(await self._prepare(request, TokenizeBody, self._preparer.tokenize))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        if request.path_params["name"] != self._card["id"]:
            raise ApiError(
                f"This server's only model is {self._card['id']}.", "model", "model_not_found", 404
            )
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        return json_response({"status": "ok", **self._worker.status()})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _prepare[Fields: Body, Prepared](
        self, request: Request, fields: type[Fields], prepare: Callable[[Fields], Prepared]
    ) -> Prepared:
        data = await read_body(request, self._body_limit)
        self._worker.admit(self._preparing + 1)
        self._preparing += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(lambda: prepare(parse_body(data, fields))))
        finally:
            self._preparing -= 1


async def _page(request: Request) -> Response:
    name, media_type = _PAGE[request.scope["path"]]
    content = files("torchchat.runner.server").joinpath("page", name).read_bytes()
    return Response(content, headers=_PAGE_HEADERS, media_type=media_type)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = (
            f"{error.detail}: {request.method} {request.scope['path'][:200]}. Of OpenAI's API, "
            "this server has POST /v1/chat/completions, POST /v1/completions and GET /v1/models."
        )
        return json_response(ApiError(message).body(), error.status_code, error.headers)
    return ApiError(f"The server failed ({type(error).__name__}). See its log.", status=500).response()
