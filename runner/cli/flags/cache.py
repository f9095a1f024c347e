"""The flags of `download`, `where`, `remove` and `list`."""

import argparse

from torchchat.runner.cli.flags.common import cache_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument("model", metavar="MODEL", help="an alias such as smollm2, or a Hub id")
    cache_flags(parser.add_argument)


def add_list_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    cache_flags(parser.add_argument)
