"""From parsed flags to calls of the Python API."""

import argparse
import sys
from typing import Any

from torchchat.runner import api
from torchchat.runner.cli.flags.common import model_options, run_options, speculation_options
from torchchat.runner.cli.summary import RANDOM_WEIGHTS, format_sizes
from torchchat.runner.threads import default_threads


def api_options(args: argparse.Namespace) -> dict[str, Any]:
    """The command owns its process, so it always chooses a thread count."""
    return model_options(args) | {"threads": args.threads or default_threads()}


def load_model(args: argparse.Namespace, **options: Any) -> api.Model:
    model = api.load(
        args.model, **api_options(args), **run_options(args), **speculation_options(args), **options
    )
    held, device = model.description, model.engine.backend.device
    print(f"Loaded {held.name} ({model.mode}, {held.dtype}, {device})", file=sys.stderr)
    if args.verbose:
        print(format_sizes(held), file=sys.stderr)
    for notice in held.notices:
        print(notice, file=sys.stderr)
    if held.random_weights:
        print(RANDOM_WEIGHTS, file=sys.stderr)
    return model
