"""Measures the table in docs/gpu.md on one GPU: its bandwidth, transformers, and our artifacts.

    python benchmarks/gpu.py results.json            measures what the file lacks, then prints the tables
    python benchmarks/gpu.py results.json --plot docs/gpu.svg

It needs transformers, 80 GB of GPU memory and 55 GB of disk. All weights are random.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))

import gpu_peer  # noqa: E402
import gpu_report  # noqa: E402
import torch  # noqa: E402

from torchchat.exporter.pool import compile_programs  # noqa: E402
from torchchat.exporter.programs import list_programs  # noqa: E402
from torchchat.models.artifact.target import host_target  # noqa: E402
from torchchat.models.sources.source import open_model  # noqa: E402
from torchchat.quantize.plan import make_plan  # noqa: E402
from torchchat.quantize.recipe import parse_recipe, resolve_settings  # noqa: E402
from torchchat.runner import api  # noqa: E402

CLI = [sys.executable, str(CHECKOUT / "torchchat.py")]
DEVICE = torch.device("cuda", 0)
PROMPT = ["--prompt", "Once upon a time,"]
BENCH = ["--prompt-tokens", "16", "100", "2048", "--max-new-tokens", "256", "--repeats", "3", "--json"]
BENCH_DEEP = [*BENCH[:4], "7000", *BENCH[4:], "--depth", "7680"]


def int4(group_size: int = 128) -> dict[str, Any]:
    return {"linear:int4": {"groupsize": group_size}}


# Beside the bf16 checkpoint: the model, its recipe, and whether shapes are dynamic.
ROWS: dict[str, tuple[str, dict[str, Any], bool]] = {
    "int8": ("llama3", {"linear:int8": {}}, False),
    "int4": ("llama3", int4(), False),
    "fp8": ("llama3", {"linear:fp8": {}}, False),
    "bf16, dynamic": ("llama3", {}, True),
    "int4, groups of 32": ("llama3", int4(32), False),
    "int4, groups of 64": ("llama3", int4(64), False),
    "int4, groups of 256": ("llama3", int4(256), False),
    "int4, fp16": ("llama3", int4() | {"precision": {"dtype": "fp16"}}, False),
    "Llama-3.2-1B, bf16": ("llama3.2-1b", {}, False),
    "Llama-2-7B, int4": ("llama2", int4(), False),
    "Qwen2.5-7B, int4": ("qwen2.5-7b", int4(), False),
    "Qwen3-8B, bf16": ("qwen3-8b", {}, False),
    "Gemma-3-4B, bf16": ("gemma3-4b", {}, False),
    "Llama-3-70B, int4": ("llama3-70b", int4(), False),
}


def cli(*words: object) -> str:
    return subprocess.check_output([*CLI, *map(str, words)], text=True)


def bench(artifact: Path, flags: list[str]) -> dict[str, Any]:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    report: dict[str, Any] = json.loads(cli("bench", "--dso-path", artifact, *flags))
    report["peak_memory_bytes"] -= total - free  # the driver's count includes this script
    return report


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure_checkpoint(
    checkpoint: Path, tokens: list[int], exact: torch.Tensor, rounded: torch.Tensor
) -> dict[str, Any]:
    """The ordinary path, from a folder that transformers saved, beside transformers' logits."""
    artifact = checkpoint / "model.so"
    os.sync()
    exports = []
    for _ in range(2):  # with nothing cached, then with the compiled code cached
        artifact.unlink(missing_ok=True)
        exports.append(seconds(lambda: cli("export", checkpoint, "--output-dso-path", artifact)))
    launches = [seconds_to_first_token(artifact) for _ in range(3)]
    report = bench(artifact, BENCH_DEEP)
    backend = api.load(artifact).engine.backend
    first = len(tokens) - len(exact) + 1  # a prompt, then single tokens
    ours = [backend.read(tokens[:first], 0)]
    ours += [backend.read([tokens[position]], position) for position in range(first, len(tokens))]
    errors = [float((logits - exact).norm() / exact.norm()) for logits in (torch.cat(ours), rounded)]
    shutil.rmtree(checkpoint)
    return report | {"export_s": exports, "launch_s": median(launches), "logit_errors": errors}


def seconds_to_first_token(artifact: Path) -> float:
    started = time.perf_counter()
    command = [*CLI, "generate", "--dso-path", str(artifact), *PROMPT, "--max-new-tokens", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        json.loads(process.stdout.readline())
        return time.perf_counter() - started


def precompile(name: str, cores: list[int]) -> None:
    """Fills the compile cache on cores of its own, so that all rows compile side by side."""
    os.sched_setaffinity(0, cores)
    alias, recipe, dynamic = ROWS[name]
    settings, _ = resolve_settings(parse_recipe(recipe), None, "cuda")
    plan = make_plan(open_model(alias, random_weights=True).config, settings, DEVICE, None)
    # The stock program takes the most GPU memory to compile, so half of the rows leave it for last.
    programs = list_programs(plan, dynamic)[:: -1 if cores[0] % 2 else 1]
    compile_programs(plan, host_target(DEVICE), DEVICE, programs)


def measure_row(name: str, artifact: Path) -> dict[str, Any]:
    alias, recipe, dynamic = ROWS[name]
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    api.export(alias, artifact, device="cuda", quantize=recipe, dynamic_shapes=dynamic, random_weights=True)
    export_bytes = torch.cuda.max_memory_allocated() - held
    report = bench(artifact, BENCH_DEEP if name in ("int8", "int4") else BENCH)
    artifact.unlink()
    return report | {"export_gpu_bytes": export_bytes}


def measure(wanted: list[str], folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """All that needs no quiet machine is done first, side by side."""
    rows, cores = [name for name in wanted if name in ROWS], sorted(os.sched_getaffinity(0))
    os.environ["TORCHCHAT_CACHE"] = str(folder / "cache")
    with ThreadPoolExecutor(len(cores)) as pool:
        largest_first = [name for name in reversed(ROWS) if name in rows]
        shares = [cores[index % len(cores) :: len(rows)] for index in range(len(rows))]
        jobs = [pool.submit(precompile, *job) for job in zip(largest_first, shares, strict=True)]
        logits = gpu_peer.save_llama3(folder / "llama3") if "bf16" in wanted else None
        torch.cuda.empty_cache()
        peer = gpu_peer.CompiledPeer() if "transformers" in wanted else None
    for job in jobs:
        job.result()
    if peer:
        yield "transformers", peer.measure()
        del peer
    if logits:
        os.environ["TORCHCHAT_CACHE"] = str(folder / "empty-cache")
        yield "bf16", measure_checkpoint(folder / "llama3", *logits)
        os.environ["TORCHCHAT_CACHE"] = str(folder / "cache")
    for name in rows:
        yield name, measure_row(name, folder / "model.so")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", nargs="+", choices=["bf16", "transformers", *ROWS], metavar="ROW")
    parser.add_argument("--plot", type=Path, help="draw the results, and measure nothing")
    args = parser.parse_args()
    results = json.loads(args.results.read_bytes()) if args.results.exists() else {}
    wanted = [name for name in args.only or ["bf16", "transformers", *ROWS] if name not in results]
    if args.plot:
        gpu_report.plot(results, args.plot)
    elif wanted:
        with tempfile.TemporaryDirectory() as folder:
            for name, figures in measure(wanted, Path(folder)):
                results[name] = figures
                args.results.write_text(json.dumps(results, indent=1))
                print(f"Measured {name}", file=sys.stderr)
    print(gpu_report.tables(results))


if __name__ == "__main__":
    main()
