"""The flags of `eval`."""

import argparse

from torchchat.runner.cli.flags.common import run_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    run_flags(parser)
