"""The socket, and the two threads of a running server."""

import socket
import threading

import uvicorn

from torchchat.models.errors import TorchchatError
from torchchat.runner.engine import Engine
from torchchat.runner.server.app import build_app
from torchchat.runner.server.guard import Access
from torchchat.runner.server.worker import Worker

DRAIN_S = 120


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:  # the last for a name that IDNA cannot encode
        raise TorchchatError(f"Cannot listen on {host}:{port}: {error}. Change --host or --port.") from error
    # Connections inherit this. asyncio sets it only on sockets that it made, and tokens must not wait.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server:
    def __init__(self, engine: Engine, slots: int, max_queue: int, access: Access, with_page: bool) -> None:
        self._worker = Worker(engine, slots, max_queue)
        config = uvicorn.Config(
            build_app(engine, self._worker, access, with_page),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,  # it would show query strings
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # past that of clients, which would else send into a closing connection
            timeout_graceful_shutdown=DRAIN_S,
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Returns once drained. The engine stays on this thread: in another, OpenMP would start a second
        team, and with more threads than cores it sleeps at each barrier where it would spin."""
        threading.Thread(target=self._answer, args=(listener,), name="http", daemon=True).start()
        self._worker.run()

    def drain(self) -> None:
        """Takes no more connections, and finishes the requests in progress. Safe in a signal handler."""
        self._http.should_exit = True

    def _answer(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        finally:
            self._worker.stop()
