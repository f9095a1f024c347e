"""Times decode at each level of an ONNX export's optimisation, beside llama.cpp, and prints a table.

    python -m benchmarks.onnx_levels --gguf Q4_0_FILE --peer-python PYTHON_WITH_LLAMA_CPP --folder WORK

The exports are kept in the folder and reused. As with the peer, there is no sampling and no text.
"""

import argparse
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.cpu import peer
from benchmarks.cpu_peers import rates
from torchchat.runner import api
from torchchat.runner.backends import onnx as backend

_LEVELS = {  # the target, whether the generic optimiser runs, and whether the runtime's does at load
    "As traced": ("standard", False, False),
    "Generic optimisation (`standard`)": ("standard", True, False),
    "As traced, optimised at load": ("standard", False, True),
    "`standard`, optimised at load": ("standard", True, True),
    "`ort`, optimised at load": ("ort", True, True),
}
_CONTEXT = 2304


def exported(args: argparse.Namespace, target: str, generic: bool) -> Path:
    shapes = "dynamic" if args.dynamic_shapes else "static"
    path: Path = args.folder / f"{args.model}-{args.quantize}-{shapes}-{target if generic else 'traced'}.onnx"
    if not path.exists():
        recipe = None if args.quantize == "fp32" else args.quantize
        options = {"quantize": recipe, "dynamic_shapes": args.dynamic_shapes, "max_seq_length": _CONTEXT}
        with nullcontext() if generic else patch("torchchat.exporter.onnx.graph.optimize_ir"):
            api.export(args.model, output_onnx_path=path, onnx_target=target, device="cpu", **options)
    return path


def unoptimised(options: Any, usual: Any = backend.session_options) -> Any:
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
    return usual(options)


def ours(path: Path, at_load: bool, threads: int, **experiment: Any) -> dict[str, float]:
    with nullcontext() if at_load else patch.object(backend, "session_options", unoptimised):
        return rates(api.load(path, threads=threads).engine.backend.read, **experiment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--folder", type=Path, required=True)
    add("--gguf", type=Path, required=True, help="the same model for llama.cpp, as cpu.py leaves it")
    add("--peer-python", default=sys.executable, help="a Python with llama-cpp-python, built on this host")
    add("--model", default="smollm2-360m", help="an alias")
    add("--quantize", choices=("int4", "int8", "fp32"), default="int4")
    add("--dynamic-shapes", action="store_true")
    add("--threads", type=int, default=2)
    add("--new-tokens", type=int, default=32, help="the levels that are not optimised at load take 4")
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    shared = {"prompt_tokens": 1, "depths": [0], "repeats": 1, "threads": args.threads}
    llama = partial(peer, args.peer_python, "llama_cpp", model=args.gguf, context=_CONTEXT)
    jobs = {"llama.cpp": partial(llama, new_tokens=args.new_tokens)}
    for name, (target, generic, at_load) in _LEVELS.items():
        path = exported(args, target, generic)
        jobs[name] = partial(ours, path, at_load, new_tokens=args.new_tokens if at_load else 4)
    rounds = [{name: job(**shared)["decode 0"] for name, job in jobs.items()} for _ in range(args.rounds)]
    speeds = {name: median(each[name] for each in rounds) for name in jobs}
    print("| Level | Decode, tokens/s | Against llama.cpp |\n|---|---|---|")
    for name, speed in speeds.items():
        print(f"| {name} | {speed:.1f} | {speed / speeds['llama.cpp']:.2f} |")


if __name__ == "__main__":
    main()
