"""The flags of `chat`."""

import argparse

from torchchat.runner.cli.flags.common import run_flags, sampling_flags, speculation_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    run_flags(parser)
    sampling_flags(parser)
    speculation_flags(parser)
