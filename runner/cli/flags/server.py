"""The flags of `server` and `browser`."""

import argparse

from torchchat.runner.cli.flags.common import batch_flag, run_flags, speculation_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    run_flags(parser)
    speculation_flags(parser)
    add = parser.add_argument_group("serving").add_argument
    batch_flag(add, "the most requests decoded at once (what the artifact and free memory allow)")
