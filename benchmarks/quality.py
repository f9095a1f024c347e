"""Size, decode speed and KL of each preset's artifact beside llama.cpp's formats: a table and a plot.

    python -m benchmarks.quality --folder WORK --wikitext test.txt \\
        --llama-cpp LLAMA_CPP_SOURCE --peer-python PYTHON_WITH_LLAMA_CPP

Every row reads the same tokens, and is scored by `eval`'s code against transformers in fp32. The folder keeps
artifacts, GGUF files, references and results.json, and a rerun does only what is missing. To measure a row
afresh, delete or replace its file. The table goes to stdout, and the plot to quality.svg in the folder.
"""

import argparse
import colorsys
import fnmatch
import inspect
import itertools
import json
import shlex
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.cpu import checkpoint, gguf, peer, torchchat
from benchmarks.quality_report import plot, table
from torchchat.models.sources.source import open_model
from torchchat.models.text.tokenizer import load_tokenizer
from torchchat.runner.api import load
from torchchat.runner.evaluation.scores import Scores, score_windows
from torchchat.runner.evaluation.text import scored_logits
from torchchat.runner.evaluation.windows import cut_windows, first_scored

MODELS = ("135m", "360m", "1.7b")
PRESETS = {
    "bf16": "{}",
    "int8": "int8",
    "int8-g32": '{"linear:int8": {"groupsize": 32}}',
    "int4": "int4",
    "int4-g128": '{"linear:int4": {"groupsize": 128}}',
    "int4-best": "int4-best",
}
PEERS = ("Q8_0", "Q4_0", "Q4_K_M")
TEXTS = ("wikitext", "code")
_WINDOWS, _WINDOW, _CONTEXT = 8, 512, 1024
_NEW_TOKENS = 32


def windows_of(args: argparse.Namespace, size: str, text: str) -> list[list[int]]:
    """Kept, so that every row reads what the reference read, even under another Python's library."""
    path = args.folder / f"smollm2-{size}-{text}.json"
    if not path.exists():
        if text == "code":
            content = "".join(map(inspect.getsource, (fnmatch, colorsys, shlex)))
        else:
            content = args.wikitext.read_text(encoding="utf-8-sig")
        tokenizer = load_tokenizer(open_model(f"smollm2-{size}").text)
        path.write_text(json.dumps(cut_windows(tokenizer, content, _WINDOW, _WINDOWS)))
    return json.loads(path.read_text())


def rows_of(path: Path) -> Iterator[torch.Tensor]:
    return (torch.tensor(rows) for rows in np.load(path, mmap_mode="r"))


@torch.inference_mode()
def reference(args: argparse.Namespace, size: str, text: str) -> Iterator[torch.Tensor]:
    """Log-probabilities, kept as `[windows, scored tokens, vocabulary]`."""
    path = args.folder / f"smollm2-{size}-{text}.npy"
    if not path.exists():
        from transformers import AutoModelForCausalLM

        network = AutoModelForCausalLM.from_pretrained(checkpoint(size), dtype=torch.float32)
        tables = []
        for window in windows_of(args, size, text):
            kept = torch.arange(first_scored(window), _WINDOW - 1)
            tables.append(network(torch.tensor([window]), logits_to_keep=kept).logits[0].log_softmax(-1))
        np.save(partial := path.with_suffix(".partial.npy"), torch.stack(tables).numpy())
        partial.rename(path)
    return rows_of(path)


def peer_scores(args: argparse.Namespace, path: Path, size: str, text: str) -> tuple[Scores, int]:
    windows, expected = windows_of(args, size, text), reference(args, size, text)
    with tempfile.NamedTemporaryFile(dir=args.folder, suffix=".npy") as file:
        job = {"windows": windows, "first": first_scored(windows[0]), "target": file.name}
        weight_bytes = peer(args.peer_python, "llama_cpp_logits", model=path, threads=args.threads, **job)
        return score_windows(windows, rows_of(Path(file.name)), expected), weight_bytes


def artifact_scores(args: argparse.Namespace, path: Path, size: str, text: str) -> tuple[Scores, int]:
    windows, expected = windows_of(args, size, text), reference(args, size, text)
    model = load(path, threads=args.threads)
    logits = scored_logits(model.engine.backend, windows)
    return score_windows(windows, logits, expected), model.description.weight_bytes


def decode_rate(args: argparse.Namespace, path: Path) -> float:
    if path.suffix == ".gguf":
        job = {"prompt_tokens": 1, "depths": [0], "new_tokens": _NEW_TOKENS, "repeats": args.repeats}
        rates = peer(args.peer_python, "llama_cpp", model=path, threads=args.threads, context=_CONTEXT, **job)
        return rates["decode 0"]
    flags = ["--prompt-tokens", 1, "--depth", 0, "--max-new-tokens", _NEW_TOKENS, "--repeats", args.repeats]
    report = torchchat("bench", "--dso-path", path, "--threads", args.threads, *flags, "--json")
    return json.loads(report)["decode"][0]["tokens_per_s"]


def model_file(args: argparse.Namespace, size: str, preset: str) -> Path:
    if preset in PEERS:
        return gguf(args, size, preset)
    path = args.folder / f"smollm2-{size}-{preset}.so"
    if not path.exists():
        flags = [
            "--device",
            "cpu",
            "--dtype",
            "bf16",
            "--quantize",
            PRESETS[preset],
            "--threads",
            args.threads,
        ]
        flags += ["--max-seq-length", _CONTEXT, "--max-batch-size", 1]
        torchchat("export", f"smollm2-{size}", *flags, "--output-dso-path", path)
    return path


def kept_row(args: argparse.Namespace, path: Path) -> dict[str, Any]:
    """What has been measured of that very file."""
    row, stamp = read_results(args).get(path.stem, {}), path.stat().st_mtime_ns
    return row if row.get("stamp") == stamp else {"stamp": stamp}


def measure_quality(args: argparse.Namespace, size: str, preset: str) -> None:
    print(f"Scoring {size} {preset}", file=sys.stderr)
    row = kept_row(args, path := model_file(args, size, preset))
    score = peer_scores if preset in PEERS else artifact_scores
    for text in args.texts:
        if text not in row:
            scores, weight_bytes = score(args, path, size, text)
            row |= {"weight_bytes": weight_bytes, text: asdict(scores)}
            save_row(args, path.stem, row)


def measure_speeds(args: argparse.Namespace, size: str) -> None:
    """The presets take turns, since a shared host drifts."""
    paths = [model_file(args, size, preset) for preset in args.presets]
    rounds = [[decode_rate(args, path) for path in paths] for _ in range(args.rounds)]
    for path, *rates in zip(paths, *rounds, strict=True):
        save_row(args, path.stem, kept_row(args, path) | {"decode_tokens_per_s": median(rates)})


def read_results(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    path = args.folder / "results.json"
    return json.loads(path.read_text()) if path.exists() else {}


def save_row(args: argparse.Namespace, name: str, row: dict[str, Any]) -> None:
    partial = args.folder / f"{name}.partial"
    partial.write_text(json.dumps(read_results(args) | {name: row}, indent=2))
    partial.rename(args.folder / "results.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, presets, steps = parser.add_argument, [*PRESETS, *PEERS], ["quality", "speed"]
    add("--folder", type=Path, required=True)
    add("--wikitext", type=Path, required=True, help="WikiText-2's test text")
    add("--llama-cpp", type=Path, required=True, help="its source, for the GGUF converter")
    add("--peer-python", default=sys.executable, help="a Python with llama-cpp-python, built on this host")
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--presets", nargs="+", choices=presets, default=presets)
    add("--texts", nargs="+", choices=TEXTS, default=TEXTS)
    add("--steps", nargs="*", choices=steps, default=steps, help="none only reports; speed is always retaken")
    add("--threads", type=int, default=2)
    add("--repeats", type=int, default=3)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)
    for size in args.models:
        for preset in args.presets if "quality" in args.steps else ():
            measure_quality(args, size, preset)
        if "speed" in args.steps:
            measure_speeds(args, size)

    results = read_results(args)  # all that the folder holds, whichever rows this run chose
    rows = {
        (size, preset): row
        for size, preset in itertools.product(MODELS, presets)
        if (row := results.get(f"smollm2-{size}-{preset}"))
    }
    print(table(rows))
    plot(rows, PEERS, args.folder / "quality.svg")


if __name__ == "__main__":
    main()
