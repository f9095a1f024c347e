"""The flags of `export`."""

import argparse

from torchchat.models.artifact.routes import ROUTES
from torchchat.runner.cli.flags.common import batch_flag, model_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    model_flags(parser)
    add = parser.add_argument_group("the artifact").add_argument
    for route in ROUTES:
        add(route.output_flag, metavar="FILE", help=f"write a {route.suffix}: {route.title}")
    add(
        "--onnx-target",
        choices=("standard", "ort"),
        help="standard operators alone (the default), or ONNX Runtime's faster ones too",
    )
    add(
        "--dynamic-shapes",
        action="store_true",
        help="let the file's own runtime pass any number of tokens a call",
    )
    batch_flag(add, "the most sequences that a server can decode at once (32 on CUDA, 8 on a CPU)")
