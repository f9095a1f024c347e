"""The `server` and `browser` verbs."""

import argparse
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import webbrowser

from torchchat.models.errors import TorchchatError
from torchchat.runner.cli.loading import load_model
from torchchat.runner.engine import Request
from torchchat.runner.server.guard import Access
from torchchat.runner.server.serving import Server, listen

# How long the engine may wait for the GIL while a request is prepared. Python's 5 ms is a GPU's whole step.
_SWITCH_INTERVAL_S = 2e-4
_WARM_UP_TOKENS = 2048


def run(args: argparse.Namespace) -> int:
    access = _access(args)
    with listen(args.host, args.port) as listener:  # a port in use is refused before the model loads
        address, port = listener.getsockname()[:2]
        engine = load_model(args).engine
        if args.verb == "browser" and engine.text.chat_template is None:
            raise TorchchatError("This model has no chat template. Use a chat model, or `server`.")
        slots, context = engine.reserve(args.max_batch_size), engine.backend.description.context_length
        engine.warm_up(Request([0] * (min(context, _WARM_UP_TOKENS) - 1)))
        server = Server(engine, slots, args.max_queue, access, with_page=args.verb == "browser")
        _tune_process(args.verbose)
        if engine.backend.device.type == "cuda":  # on a CPU, a thread that asks so often takes a core's time
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
        signal.signal(signal.SIGTERM, lambda *_: server.drain())

        print(f"Sequences at once: up to {slots}, of {context} tokens each", file=sys.stderr)
        if access.api_key is None and not ipaddress.ip_address(address).is_loopback:
            print("Anyone who can reach this address can use the model. Set --api-key.", file=sys.stderr)
        print(f"Listening on {_url(address, port)}", file=sys.stderr, flush=True)
        if args.verb == "browser":
            url = _url("localhost" if ipaddress.ip_address(address).is_unspecified else address, port)
            print(f"Chat at {url}/", file=sys.stderr, flush=True)
            if not args.no_open:  # in a thread, as some browsers return only when they are closed
                threading.Thread(target=webbrowser.open, args=(f"{url}/",), daemon=True).start()
        server.run(listener)
    return 0


def _access(args: argparse.Namespace) -> Access:
    key = os.environ.get("TORCHCHAT_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key == key.strip() and key.isascii() and key.isprintable()):
        raise TorchchatError(
            "The API key (--api-key or TORCHCHAT_API_KEY) must be printable ASCII, not empty, and with no "
            "space at either end. Give another, or none."
        )
    hosts = {name.lower() for name in (args.host, socket.gethostname(), *args.allow_host)}
    return Access(key, hosts, args.allow_origin)


def _tune_process(verbose: bool) -> None:
    gc.freeze()  # or each full collection walks all of torch's objects, while the engine waits
    if verbose:
        log = logging.getLogger("torchchat.server")
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
