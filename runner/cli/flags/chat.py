"""The flags of `chat`."""

import argparse

from torchchat.runner.cli.flags.common import count, run_flags, sampling_flags, speculation_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    run_flags(parser)
    add = parser.add_argument_group("the conversation").add_argument
    add("--system-prompt", metavar="TEXT", help="instructions that stay through the whole chat")
    add("--max-new-tokens", type=count, metavar="N", help="for each answer (as many as the context holds)")
    sampling_flags(parser)
    speculation_flags(parser)
