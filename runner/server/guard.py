"""Who may call: checks of Host, Origin and the API key, before any body is read."""

import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from torchchat.runner.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: Collection[str] = ()  # names beside localhost, in lower case
    origins: Collection[str] = ()  # of other sites' pages, in lower case


class Guard:
    def __init__(self, app: ASGIApp, access: Access, keyless_paths: Collection[str]) -> None:
        self._app, self._access, self._keyless_paths = app, access, keyless_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope), scope["path"])
        await (self._app if error is None else error.response())(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if not self._is_ours(host):
            message = f"This server does not answer to the name {host[:200]!r}. Start it with --allow-host."
            return ApiError(message, code="host_not_allowed", status=403)
        if origin and origin not in (f"http://{host}", f"https://{host}", *self._access.origins):
            message = f"Pages of {origin[:200]!r} may not call this server. Start it with --allow-origin."
            return ApiError(message, code="origin_not_allowed", status=403)
        if (key := self._access.api_key) is not None and path not in self._keyless_paths:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), key.encode()):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                return ApiError(message, code="invalid_api_key", status=401)
        return None

    def _is_ours(self, host: str) -> bool:
        """Another site can point its own name at this machine, but cannot make an address its name."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name != "localhost" and name not in self._access.hosts:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
