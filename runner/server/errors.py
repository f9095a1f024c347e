"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400):
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, as a message may quote a client's lone surrogate."""
    return Response(json.dumps(body), status, headers, media_type="application/json")
