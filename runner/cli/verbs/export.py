"""The `export` verb."""

import argparse
import sys
import time

from torchchat.runner import api
from torchchat.runner.cli.loading import api_options
from torchchat.runner.cli.summary import RANDOM_WEIGHTS, format_sizes


def run(args: argparse.Namespace) -> int:
    started = time.perf_counter()
    outputs = {name: value for name, value in vars(args).items() if name.startswith("output_") and value}
    manifest = api.export(
        args.model,
        **outputs,
        onnx_target=args.onnx_target,
        dynamic_shapes=args.dynamic_shapes,
        max_batch_size=args.max_batch_size,
        **api_options(args),
    )
    model, target = manifest.model, manifest.target
    print(format_sizes(model), *model.notices, sep="\n")
    if model.random_weights:
        print(RANDOM_WEIGHTS)
    if args.verbose:
        print("Programs:", ", ".join(program.name for program in manifest.programs), file=sys.stderr)
    shapes = "dynamic" if manifest.dynamic_shapes else "static"
    print(
        f"Exported {model.name} for {target.device_type} ({target.instruction_set}, {shapes} shapes) "
        f"to {''.join(outputs.values())} in {time.perf_counter() - started:.1f} sec"
    )
    return 0
