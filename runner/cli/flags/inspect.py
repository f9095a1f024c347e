"""The flags of `inspect`."""

import argparse
from pathlib import Path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="an artifact")
    add("--dso-path", type=Path, metavar="FILE", help="the same")
    parser.add_argument("--json", action="store_true", help="print JSON")
