"""Times torchchat's CPU artifacts against llama.cpp and transformers, and prints the table of docs/cpu.md.

    python benchmarks/cpu.py --llama-cpp LLAMA_CPP_SOURCE --peer-python PYTHON_WITH_LLAMA_CPP --folder WORK

Artifacts and GGUF files are kept in the folder and reused: empty it after changing the kernels.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from huggingface_hub import snapshot_download

_HERE = Path(__file__).resolve().parent
_SIZES = {"135m": "135M", "360m": "360M", "1.7b": "1.7B"}
_FORMATS = {  # our recipe, and llama.cpp's format
    "bf16": ("{}", "F16"),
    "int8": ('{"linear:int8": {}}', "Q8_0"),
    "int4": ('{"linear:int4": {}}', "Q4_0"),
}
_PROMPT_TOKENS, _FEW_TOKENS, _CONTEXT = 256, 4, 2304


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def torchchat(*arguments: object) -> str:
    return run(sys.executable, _HERE.parent / "torchchat.py", *arguments)


def peer(python: str, job: str, **arguments: object) -> Any:
    return json.loads(run(python, _HERE / "cpu_peers.py", job, json.dumps(arguments, default=str)))


def checkpoint(size: str) -> str:
    return snapshot_download(
        f"HuggingFaceTB/SmolLM2-{_SIZES[size]}-Instruct",
        allow_patterns=["*.safetensors", "config.json", "tokenizer*"],
    )


def artifact(folder: Path, size: str, name: str, recipe: str, dtype: str = "bf16") -> Path:
    path = folder / f"smollm2-{size}-{name}.so"
    if not path.exists():
        flags = ["--device", "cpu", "--dtype", dtype, "--quantize", recipe, "--max-seq-length", _CONTEXT]
        torchchat("export", f"smollm2-{size}", *flags, "--output-dso-path", path)
    return path


def gguf(args: argparse.Namespace, size: str, form: str) -> Path:
    path: Path = args.folder / f"smollm2-{size}-{form}.gguf"
    if not path.exists() and form == "F16":
        converter = args.llama_cpp / "convert_hf_to_gguf.py"
        run(sys.executable, converter, checkpoint(size), "--outtype", "f16", "--outfile", path)
    elif not path.exists():
        peer(args.peer_python, "quantize", source=gguf(args, size, "F16"), target=path, form=form)
    return path


def bench(args: argparse.Namespace, path: Path, depths: list[int]) -> dict[str, float]:
    """Rates under the peers' names, and the figures that only we have."""

    def measure(*flags: object) -> Any:
        shared = ["--dso-path", path, "--threads", args.threads, "--repeats", args.repeats, "--json"]
        return json.loads(torchchat("bench", *shared, *flags))

    # Prefill and decode apart, as the peers are timed.
    prompts = measure("--prompt-tokens", _PROMPT_TOKENS, "--max-new-tokens", 2)
    report = measure(
        "--prompt-tokens", 1, _FEW_TOKENS, "--max-new-tokens", args.new_tokens, "--depth", *depths
    )
    one, few = report["prefill"]
    rates = {"prefill": prompts["prefill"][0]["tokens_per_s"]}
    rates |= {f"decode {row['depth']}": row["tokens_per_s"] for row in report["decode"]}
    peak = max(prompts["peak_memory_bytes"], report["peak_memory_bytes"])
    held = report["weight_bytes"] + report["cache_bytes"]
    cost = few["time_to_first_token_s"] / one["time_to_first_token_s"]
    return rates | {"few": cost, "peak": peak, "held": held}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--folder", type=Path, required=True)
    add("--llama-cpp", type=Path, required=True, help="its source, for the GGUF converter")
    add("--peer-python", default=sys.executable, help="a Python with llama-cpp-python, built on this host")
    add("--models", nargs="+", choices=_SIZES, default=list(_SIZES))
    add("--formats", nargs="*", choices=_FORMATS, default=list(_FORMATS))
    add("--threads", type=int, default=2)
    add("--depth", type=int, default=2000, help="also decode after this many tokens; 0 for none")
    add("--new-tokens", type=int, default=32)
    add("--repeats", type=int, default=3)
    add("--rounds", type=int, default=3)
    add("--transformers", action="store_true", help="also time transformers, in bf16 and fp32")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    depths = sorted({0, args.depth})
    experiment = {"prompt_tokens": _PROMPT_TOKENS, "depths": depths}
    experiment |= {name: getattr(args, name) for name in ("threads", "new_tokens", "repeats")}

    def row(
        size: str, name: str, path: Path, peer_name: str, time_peer: Callable[[], dict[str, float]]
    ) -> None:
        """The two take turns, since a shared host drifts. A ratio is the median of the rounds' ratios."""
        rounds = [(time_peer(), bench(args, path, depths)) for _ in range(args.rounds)]

        def middle(key: str) -> float:
            return median(ours[key] for _, ours in rounds)

        cells = [
            f"{middle(key):.1f} / {median(theirs[key] for theirs, _ in rounds):.1f} = "
            f"**{median(ours[key] / theirs[key] for theirs, ours in rounds):.2f}**"
            for key in rounds[0][0]
        ]
        cells += [f"{middle('few'):.2f}", f"{middle('peak') / 1e9:.2f} / {middle('held') / 1e9:.2f}"]
        print(f"| {_SIZES[size]} | {name} / {peer_name} | {' | '.join(cells)} |", flush=True)

    columns = ["Model", "Ours / peer", "Prefill", *(f"Decode at {depth}" for depth in depths)]
    columns += ["4 tokens / 1", "Peak / held, GB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for size in args.models:
        for name in args.formats:
            recipe, form = _FORMATS[name]
            path, model = artifact(args.folder, size, name, recipe), gguf(args, size, form)
            timer = partial(peer, args.peer_python, "llama_cpp", model=model, context=_CONTEXT, **experiment)
            row(size, name, path, form, timer)
        for name, dtype in [("bf16", "bfloat16"), ("fp32", "float32")] * args.transformers:
            timer = partial(
                peer, sys.executable, "transformers", model=checkpoint(size), dtype=dtype, **experiment
            )
            row(size, name, artifact(args.folder, size, name, "{}", dtype), "transformers", timer)


if __name__ == "__main__":
    main()
