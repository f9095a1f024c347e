"""The flags of `export`."""

import argparse

from torchchat.runner.cli.flags.common import batch_flag, model_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    model_flags(parser)
    add = parser.add_argument_group("the artifact").add_argument
    add("--output-dso-path", required=True, metavar="FILE", help="the file to write")
    add("--dynamic-shapes", action="store_true", help="let stock PyTorch pass any number of tokens a call")
    batch_flag(add, "the most sequences that a server can decode at once (32 on CUDA, 8 on a CPU)")
