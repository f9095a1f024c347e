"""The flags of `inspect`."""

import argparse
from pathlib import Path

from torchchat.models.artifact.routes import ROUTES


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="an artifact")
    for route in ROUTES:
        add(route.flag, type=Path, metavar="FILE", help=f"the same, for a {route.suffix}")
    parser.add_argument("--json", action="store_true", help="print JSON")
