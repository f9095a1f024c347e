"""The `generate` verb. Scripts read its lines: see docs/cli.md before changing one."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from statistics import fmean

from torchchat.runner.api import Model
from torchchat.runner.bench.memory import driver_memory
from torchchat.runner.cli.flags.common import sampling_settings
from torchchat.runner.cli.loading import load_model
from torchchat.runner.cli.profile import trace_path, tracing
from torchchat.runner.cli.prompt import read_prompt, read_schema
from torchchat.runner.engine import Completion, Piece, Request

_DEFAULT_PROMPT = "Hello, my name is"
_OPENING, _CLOSING = "-" * 59, "=" * 40


def run(args: argparse.Namespace) -> int:
    # What can be refused without the model is refused before it loads.
    prompt = _DEFAULT_PROMPT if args.prompt is None else args.prompt
    if args.prompt_file is not None:
        prompt = read_prompt(args.prompt_file)
    schema = None if args.schema is None else read_schema(args.schema)
    sampling = sampling_settings(args)
    trace = None if args.profile is None else trace_path(args.profile)

    model = load_model(args)
    request = model.request(
        prompt,
        max_new_tokens=args.max_new_tokens,
        seed=args.seed,
        stop=args.stop,
        ignore_eos=args.ignore_eos,
        apply_chat_template=args.apply_chat_template,
        schema=schema,
        **asdict(sampling),
    )
    print(f"Time to load model: {model.load_s:.2f} sec", file=sys.stderr)
    print(f"Time to warm up: {model.warm_up(request):.2f} sec", file=sys.stderr)

    # A prompt must not add a line that scripts would take for the text's start or end.
    echo = "" if args.apply_chat_template or re.search(r"^(-{8}|={8})", prompt, re.MULTILINE) else prompt
    if not args.json:
        print(_OPENING, flush=True)
    completions = []
    for sample in range(args.num_samples):
        with tracing(trace) if trace and sample == args.num_samples - 1 else nullcontext():
            completion = _complete(model, replace(request, sample=sample), None if args.json else echo)
        request = replace(request, seed=completion.seed)  # so that one --seed repeats every sample
        completions.append(completion)
        if args.json:
            print(json.dumps(_record(model, sample, completion)), flush=True)
        _report_sample(model, request, sample, completion, args.verbose)
    if not args.json:
        print(_CLOSING)
        _report_averages(model, completions)
    return 0


def _complete(model: Model, request: Request, echo: str | None) -> Completion:
    """Streams `echo` and the text after it, unless it is None."""
    if echo is not None:
        print(echo, end="", flush=True)
    for event in model.engine.generate(request):
        if echo is not None:
            print(event.text if isinstance(event, Piece) else "\n", end="", flush=True)
    assert isinstance(event, Completion)
    return event


def _record(model: Model, sample: int, completion: Completion) -> dict[str, object]:
    return {
        "text": completion.text,
        "token_ids": completion.token_ids,
        "prompt_tokens": completion.prompt_tokens,
        "finish_reason": completion.finish_reason,
        "time_to_first_token_s": completion.time_to_first_token_s,
        "decode_tokens_per_s": completion.decode_tokens_per_s,
        "tokens_per_pass": completion.tokens_per_pass,
        "total_s": completion.total_s,
        "seed": completion.seed,
        "sample": sample,
        "random_weights": model.description.random_weights,
    }


def _report_sample(
    model: Model, request: Request, sample: int, completion: Completion, verbose: bool
) -> None:
    step_bytes = model.description.bytes_read_per_token(completion.prompt_tokens + completion.draws // 2)
    passes_per_s = completion.decode_tokens_per_s / completion.tokens_per_pass
    lines = [
        f"Time for inference {sample + 1}: {completion.total_s:.4f} sec total",
        f"Time to first token: {completion.time_to_first_token_s:.4f} sec",
        f"Bandwidth achieved: {step_bytes * passes_per_s / 1e9:.2f} GB/s",
    ]
    if model.engine.speculator:
        lines.append(f"Tokens per pass: {completion.tokens_per_pass:.2f}")
    if completion.finish_reason == "length" and completion.draws < request.max_new_tokens:
        context = model.description.context_length
        lines.append(f"Stopped after {completion.draws} tokens, as the context of {context} is full.")
    if verbose:
        counts = f"{completion.prompt_tokens} of prompt, {len(completion.token_ids)} new"
        lines.append(f"Tokens: {counts}; finish reason: {completion.finish_reason}; seed: {completion.seed}")
    print(*lines, sep="\n", file=sys.stderr)


def _report_averages(model: Model, completions: Sequence[Completion]) -> None:
    total = fmean(each.draws / each.total_s for each in completions)
    first = fmean(1 / each.time_to_first_token_s for each in completions)
    # A sample that ended at its first token decoded nothing, and has no speed to average.
    decode = fmean([each.decode_tokens_per_s for each in completions if each.draws > 1] or [0])
    for label, rate in (
        ("", total),
        (" (total)", total),
        (" (first token)", first),
        (" (next tokens)", decode),
    ):
        print(f"Average tokens/sec{label}: {rate:.2f}")
    if (device := model.engine.backend.device).type == "cuda":
        print(f"Memory used: {driver_memory(device) / 1e9:.2f} GB")
