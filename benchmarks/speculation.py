"""Measures the tables of docs/speculation.md from an artifact.

    python benchmarks/speculation.py model.so passes     the cost of a step of each size
    python benchmarks/speculation.py model.so open       `auto` beside `off`, on open-ended prompts
    python benchmarks/speculation.py model.so reuse --gguf model.gguf --peer-python PYTHON_WITH_LLAMA_CPP

`reuse` needs real weights: random ones fall into loops that flatter any drafter.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from speculation_prompts import OPEN_ENDED, REUSING

from torchchat.models.sampling.row import Row
from torchchat.runner.api import Model, load
from torchchat.runner.engine import Completion, Request

_LONGEST_ANSWER, _PLAIN_TOKENS = 160, 24  # plain decoding runs at one speed, whatever it writes
_OPEN_REPEATS = 5


@torch.inference_mode()
def passes(model: Model, depths: list[int], rounds: int) -> None:
    """From handing over the rows to knowing the first draw, as the engine pays it for a draft."""
    backend = model.engine.backend
    print(f"| Depth | One token, ms | {' | '.join(map(str, backend.step_sizes[1:]))} |")
    for depth in depths:
        backend.read([index % 1000 for index in range(depth)], 0)
        seconds: dict[int, list[float]] = {size: [] for size in backend.step_sizes}
        for size in backend.step_sizes * (1 + rounds):
            rows = [Row(100 + index, depth + index) for index in range(size)]
            started = time.perf_counter()
            backend.drawer.start(rows, draw_at_once=True).token(0)
            seconds[size].append(time.perf_counter() - started)
        one, *others = (median(times[1:]) for times in seconds.values())
        print(
            f"| {depth} | {one * 1e3:.2f} | {' | '.join(f'{each / one:.2f}' for each in others)} |",
            flush=True,
        )


def both_ways(model: Model, request: Request, plain_tokens: int) -> tuple[Completion, Completion]:
    """Plain, then with drafts."""
    engine, request = model.engine, replace(request, reuse_prefix=True)
    speculator, engine.speculator = engine.speculator, None
    *_, plain = engine.generate(replace(request, max_new_tokens=plain_tokens))
    engine.speculator = speculator
    *_, drafted = engine.generate(request)
    assert isinstance(plain, Completion) and isinstance(drafted, Completion)
    return plain, drafted


def open_ended(model: Model, new_tokens: int) -> None:
    ratios = []
    for seed, prompt in enumerate(OPEN_ENDED):
        template = model.engine.text.chat_template is not None
        request = model.request(prompt, apply_chat_template=template, max_new_tokens=new_tokens, seed=seed)
        pairs = [both_ways(model, request, new_tokens) for _ in range(_OPEN_REPEATS)]
        ratios.append(median(on.decode_tokens_per_s / off.decode_tokens_per_s for off, on in pairs))
        print(f"{ratios[-1]:.3f} at {pairs[0][1].tokens_per_pass:.2f} tokens a pass: {prompt}", flush=True)
    print(f"auto over off: median {median(ratios):.3f}, least {min(ratios):.3f}")


def reusing(model: Model, args: argparse.Namespace) -> None:
    from cpu import peer

    rows: dict[str, list[dict[str, float]]] = {}
    for kind, prompts in REUSING.items():
        options = {"apply_chat_template": True, "temperature": 0, "max_new_tokens": _LONGEST_ANSWER}
        for request in (model.request(prompt, **options) for prompt in prompts):
            plain, drafted = both_ways(model, request, _PLAIN_TOKENS)
            ours, fast = plain.decode_tokens_per_s, drafted.decode_tokens_per_s
            row = {"Plain": ours, "auto": fast, "Tokens a pass": drafted.tokens_per_pass, "Gain": fast / ours}
            if args.gguf:
                theirs, their_lookup = peer(
                    args.peer_python,
                    "llama_cpp_lookup",
                    model=args.gguf,
                    threads=torch.get_num_threads(),
                    prompt=request.prompt,
                    stop_ids=model.engine.text.stop_ids,
                    lengths=[_PLAIN_TOKENS, _LONGEST_ANSWER],
                )
                row |= {"llama.cpp": theirs, "Its lookup": their_lookup, "Over its plain": fast / theirs}
            rows.setdefault(kind, []).append(row)
            print(kind, {name: round(value, 2) for name, value in row.items()}, file=sys.stderr)
    rows["all"] = [row for group in rows.values() for row in group]
    print(f"| Prompts | {' | '.join(row)} |")
    for kind, group in rows.items():
        cells = (f"{median(each[name] for each in group):.2f}" for name in row)
        print(f"| {kind} ({len(group)}) | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("artifact")
    add("parts", nargs="+", choices=["passes", "open", "reuse"])
    add("--depths", type=int, nargs="+", default=[128])
    add("--rounds", type=int, default=15)
    add("--new-tokens", type=int, default=100, help="for each open-ended prompt")
    add("--gguf", help="the same model for llama.cpp")
    add("--peer-python", default=sys.executable)
    args = parser.parse_args()
    model = load(args.artifact, speculate="auto")
    model.warm_up(model.request([0] * 16))
    if "passes" in args.parts:
        passes(model, args.depths, args.rounds)
    if "open" in args.parts:
        open_ended(model, args.new_tokens)
    if "reuse" in args.parts:
        reusing(model, args)


if __name__ == "__main__":
    main()
