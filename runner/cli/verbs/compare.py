"""`bench --compare`: every way to run one model, each in a fresh process so that none inherits memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchchat.models.artifact.routes import ROUTES
from torchchat.models.errors import TorchchatError
from torchchat.runner.bench.report import Report
from torchchat.runner.cli.flags.common import model_options, speculation_options
from torchchat.runner.model_names import is_artifact

_LAUNCH = "from torchchat.runner.cli.main import main; raise SystemExit(main())"
_BESIDE_ARTIFACT = ("device", "dtype", "quantize", "threads", "verbose")  # a recipe may name the GPU
_EXPERIMENT = ("prompt_tokens", "depth", "max_new_tokens", "repeats", "sequential_prefill")


def compare_modes(args: argparse.Namespace) -> list[Report]:
    for name in *(route.keyword for route in ROUTES), "compile", "baseline":
        if getattr(args, name):
            raise TorchchatError(
                f"--compare runs a model in all four ways, and takes no {_flag(name)}. Leave one of them out."
            )
    if args.model and is_artifact(args.model):
        raise TorchchatError("--compare exports a model itself. Name the model, not an artifact.")
    model = model_options(args) | {"verbose": args.verbose}
    experiment = (
        {name: getattr(args, name) for name in _EXPERIMENT} | speculation_options(args) | {"json": True}
    )
    compiled = {"compile": True, "compile_prefill": args.compile_prefill}
    outputs = [
        _run("eager", "bench", args.model, model | experiment),
        _run("compile", "bench", args.model, model | experiment | compiled),
    ]
    for mode in "static", "dynamic":
        with tempfile.TemporaryDirectory(prefix="torchchat-") as folder:
            path = Path(folder) / "model.so"
            _run(
                mode,
                "export",
                args.model,
                model | {"output_dso_path": path, "dynamic_shapes": mode == "dynamic"},
            )
            running = {name: model[name] for name in _BESIDE_ARTIFACT} | {"dso_path": path}
            outputs.append(_run(mode, "bench", None, running | experiment))
    return [json.loads(output) for output in outputs]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _run(mode: str, verb: str, model: str | None, options: Mapping[str, Any]) -> str:
    """A verb's stdout. Its progress and errors go to our stderr."""
    print(f"Running {verb} for {mode}", file=sys.stderr)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-c", _LAUNCH, verb, *([] if model is None else [model])]
    for name, value in options.items():
        if name == "hf_token" and value:
            environment["HF_TOKEN"] = value
        elif value is True:
            command.append(_flag(name))
        elif value is not None and value is not False:
            command += [f"{_flag(name)}={each}" for each in (value if isinstance(value, list) else [value])]
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise TorchchatError(f"--compare stopped: {verb} for {mode} ended with status {result.returncode}.")
    return result.stdout
