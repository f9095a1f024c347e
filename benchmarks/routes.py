"""Each export route on a CPU: its speed, and whether it gives what the .so and the eager twin give.

    python -m benchmarks.routes --folder WORK --text test.txt

Artifacts are kept in the folder and reused. A fp32 file's greedy tokens are compared with the .so's, and a
quantized file's KL from fp32 with that of eager mode under the same recipe.
"""

import argparse
import json
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.cpu import torchchat
from torchchat.models.artifact.routes import DSO, ONNX, PT2, PTE, Route
from torchchat.runner.api import load
from torchchat.runner.evaluation.text import evaluate_text

_MODEL, _CONTEXT, _WINDOW, _WINDOWS, _NEW_TOKENS = "smollm2", 2304, 512, 2, 64
_PROMPT_CHARACTERS = (4, 30, 600)


class Case(NamedTuple):
    route: Route
    scheme: str
    target: str = ""
    dynamic: bool = False

    @property
    def name(self) -> str:
        return (
            "-".join(filter(None, [self.target, self.scheme, "dynamic" * self.dynamic])) + self.route.suffix
        )


_CASES = (
    *(Case(route, scheme) for scheme in ("fp32", "int8", "int4") for route in (DSO, PT2)),
    *(Case(ONNX, scheme, "standard", scheme != "fp32") for scheme in ("fp32", "int8", "int4")),
    *(Case(ONNX, scheme, "ort", dynamic=True) for scheme in ("fp32", "int8", "int4")),
    *(Case(PTE, "fp32"), Case(PTE, "mobile"), Case(PTE, "mobile", dynamic=True)),
)


def exported(folder: Path, case: Case) -> Path:
    if not (path := folder / case.name).exists():
        flags = ["--dtype", "fp32"] if case.scheme == "fp32" else ["--quantize", case.scheme]
        flags += ["--onnx-target", case.target] * bool(case.target) + ["--dynamic-shapes"] * case.dynamic
        flags += ["--device", "cpu", "--max-seq-length", _CONTEXT, "--max-batch-size", 1]
        torchchat("export", _MODEL, *flags, case.route.output_flag, path)
    return path


@cache
def greedy(path: Path, text: str) -> list[list[int]]:
    model, options = load(path), {"max_new_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    return [model.generate(text[:length], **options).token_ids for length in _PROMPT_CHARACTERS]


@cache
def divergence(text: str, model: Path | str, **options: str) -> float:
    reference = load(_MODEL, device="cpu", dtype="fp32", max_seq_length=_WINDOW)
    scores = evaluate_text(load(model, **options), text, reference=reference, window=_WINDOW, limit=_WINDOWS)
    return scores.mean_kl


def agreement(folder: Path, case: Case, text: str) -> str:
    path = exported(folder, case)
    if case.scheme == "fp32":
        return "Same tokens" if greedy(path, text) == greedy(exported(folder, _CASES[0]), text) else "DIFFERS"
    twin = divergence(text, _MODEL, device="cpu", dtype="fp32", quantize=case.scheme)
    return f"{divergence(text, path) / twin:.2f}"


def speeds(path: Path) -> tuple[float, float]:
    flags = ["--prompt-tokens", 64, "--max-new-tokens", 32, "--repeats", 3, "--json"]
    report = json.loads(torchchat("bench", path, *flags))
    return report["prefill"][0]["tokens_per_s"], report["decode"][0]["tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--text", type=Path, help="to check agreement on, such as WikiText-2's test text")
    parser.add_argument("--rounds", type=int, default=3, help="of timing, in which the files take turns")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    paths = [exported(args.folder, case) for case in _CASES]
    rounds = [[speeds(path) for path in paths] for _ in range(args.rounds)]
    text = args.text and args.text.read_text(encoding="utf-8-sig")
    print("| File | Prefill | Decode | Agreement |\n|---|---|---|---|")
    for index, case in enumerate(_CASES):
        rates = [f"{median(each[index][part] for each in rounds):.1f}" if rounds else "" for part in (0, 1)]
        print(
            f"| {case.name} | {' | '.join(rates)} | {agreement(args.folder, case, text) if text else ''} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
