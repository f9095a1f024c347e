"""Reads a request's body within the stated limits, and checks it against its fields."""

import json
from typing import NoReturn

from fastapi import Request
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from torchchat.runner.server.errors import ApiError
from torchchat.runner.server.fields import UNSUPPORTED, WITHOUT_EFFECT, Body
from torchchat.runner.structured.schemas import nests_past

MAX_DEPTH = 64
_TOO_DEEP = f"The body nests deeper than {MAX_DEPTH} levels. Flatten it."


def body_limit(context_length: int) -> int:
    return max(1 << 20, 32 * context_length)


async def read_body(request: Request, limit: int) -> bytes:
    data, size = bytearray(), int(request.headers.get("content-length", 0))
    try:
        if size <= limit:
            async for chunk in request.stream():
                data += chunk
                if (size := len(data)) > limit:
                    break
    except ClientDisconnect:
        raise ApiError("The client left before it had sent the body.") from None
    if size > limit:
        raise ApiError(
            f"The body is larger than {limit} bytes. Send less.", code="body_too_large", status=413
        )
    return bytes(data)


def parse_body[Fields: Body](data: bytes, fields: type[Fields]) -> Fields:
    try:
        body = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise ApiError(_TOO_DEEP) from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON ({error}). Send a JSON object.") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    if nests_past(body, MAX_DEPTH):
        raise ApiError(_TOO_DEEP)

    given = {name: value for name, value in body.items() if value is not None and name not in WITHOUT_EFFECT}
    for name, value in given.items():
        harmless, remedy = UNSUPPORTED.get(name, (None, "Leave it out."))
        if name not in fields.model_fields and value != harmless:
            raise ApiError(f"`{name[:100]}` is not supported. {remedy}", name[:100], "unsupported_parameter")
    try:
        return fields.model_validate(given)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])[1:200]
        raise ApiError(f"`{path}`: {fault['msg'].removeprefix('Value error, ')}.", path) from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")
