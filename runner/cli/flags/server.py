"""The flags of `server` and `browser`."""

import argparse
import re

from torchchat.runner.cli.flags.common import batch_flag, count, run_flags, speculation_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    run_flags(parser)
    speculation_flags(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", type=int, default=5000, metavar="N", help="0 picks a free one (5000)")
    batch_flag(add, "the most requests decoded at once (what the artifact and free memory allow)")
    add("--max-queue", type=count, default=256, metavar="N", help="how many more may wait, before 429 (256)")
    add("--api-key", metavar="KEY", help="the bearer token that clients must send (TORCHCHAT_API_KEY)")
    add(
        "--allow-host",
        type=_host_name,
        action="append",
        default=[],
        metavar="NAME",
        help="a further name that clients may call this server by; repeatable",
    )
    add(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="URL",
        help="a site whose pages may call this server; repeatable",
    )
    if parser.prog.endswith("browser"):
        add("--no-open", action="store_true", help="print the page's address, and open no browser")


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text):
        raise argparse.ArgumentTypeError(f"must be a name with no port, such as llm.example, not {text!r}")
    return text


def _origin(text: str) -> str:
    if not re.fullmatch(r"[\w+.-]+://[^/*\s]+/?", text):
        raise argparse.ArgumentTypeError(f"must be an origin, such as http://localhost:3000, not {text!r}")
    return text.lower().removesuffix("/")
