"""The `eval` verb."""

import argparse
import math
import sys
from dataclasses import asdict
from functools import partial
from typing import Any

from torchchat.models.description import Description
from torchchat.models.errors import TorchchatError
from torchchat.runner.api import Model
from torchchat.runner.cli.flags.common import model_options, run_options
from torchchat.runner.cli.loading import load_model
from torchchat.runner.cli.prompt import read_prompt
from torchchat.runner.cli.verbs.evaluate_output import format_json, format_scores, format_tasks
from torchchat.runner.engine.checks import overflow
from torchchat.runner.evaluation.limits import choose_window
from torchchat.runner.evaluation.tasks import evaluate_tasks, load_tasks
from torchchat.runner.evaluation.text import check_vocabulary, evaluate_text
from torchchat.runner.model_names import artifact_among, is_artifact, keyword_for

_NEEDS = {
    "reference": "text",
    "max_perplexity": "text",
    "max_kl": "reference",
    "reference_device": "reference",
}
_TASK_FLAGS = ("tasks", "include_path", "num_fewshot")
_SHARED_WITH_REFERENCE = ("model_directory", "hf_token", "threads")


def run(args: argparse.Namespace) -> int:
    given = {name: f"--{name.replace('_', '-')}" for name, value in vars(args).items() if value is not None}
    for name, flag in given.items():
        if name in _NEEDS and _NEEDS[name] not in given:
            raise TorchchatError(f"{flag} needs --{_NEEDS[name]}. Add it, or leave {flag} out.")
        if name in _TASK_FLAGS and "text" in given:
            raise TorchchatError(f"{flag} is for lm-eval's tasks, and --text scores a file. Leave one out.")
    artifact, window = _artifact(args), args.max_seq_length
    if artifact:  # its context is fixed, so the flag is only the window
        choose_window(window, artifact)
        args = argparse.Namespace(**vars(args) | {"max_seq_length": None})
    return _run_tasks(args, window) if args.text is None else _run_text(args, window, artifact)


def _artifact(args: argparse.Namespace) -> Description | None:
    artifact = artifact_among(vars(args))
    return artifact.manifest.model if artifact else None


def _run_tasks(args: argparse.Namespace, window: int | None) -> int:
    tasks = load_tasks(args.tasks or "wikitext", include_path=args.include_path, num_fewshot=args.num_fewshot)
    model = load_model(args)
    report = evaluate_tasks(model, tasks, window=window, limit=args.limit)
    print(format_json(model, report) if args.json else format_tasks(report))
    return 0


def _run_text(args: argparse.Namespace, window: int | None, artifact: Description | None) -> int:
    text = read_prompt(args.text, "text")
    if not text:
        raise TorchchatError(f"--text {args.text} is empty. Give a file with some text.")
    if args.reference is None:
        model, reference = load_model(args), None
    else:  # The reference first: a wrong one must not wait for the model to be calibrated.
        reference = _load_reference(args, window, artifact)
        choose_window(window, reference.description)
        model = load_model(args, check_text=partial(check_vocabulary, reference))
    scores = evaluate_text(model, text, reference=reference, window=window, limit=args.limit)
    figures = {"unit": "token", "reference": reference and reference.description.name} | asdict(scores)
    print(format_json(model, figures) if args.json else format_scores(scores), flush=True)

    failures = [
        f"{name} is {value:.6g}, and {flag} allows {most:g}."
        for name, value, flag, most in (
            ("Perplexity", scores.perplexity, "--max-perplexity", args.max_perplexity),
            ("Mean KL", scores.mean_kl, "--max-kl", args.max_kl),
        )
        if most is not None and not value <= most  # NaN fails
    ]
    for each, perplexity in (model, scores.perplexity), (reference, scores.reference_perplexity):
        if each and perplexity and not math.isfinite(perplexity):
            failures.append(f"{each.description.name}: {overflow(each.description)}")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


def _load_reference(args: argparse.Namespace, window: int | None, artifact: Description | None) -> Model:
    """None of the flags that describe the model apply to it."""
    options: dict[str, Any] = dict.fromkeys(["model", *model_options(args), *run_options(args)])
    options |= {name: getattr(args, name) for name in (*_SHARED_WITH_REFERENCE, "verbose")}
    options |= {keyword_for(args.reference): args.reference, "device": args.reference_device}
    if not is_artifact(args.reference):
        options |= {"dtype": "fp32", "device": args.reference_device or args.device}
        options["max_seq_length"] = choose_window(window, artifact) if artifact else window
        options["random_weights"] = (artifact or args).random_weights  # seeded, so they are the same ones
    return load_model(argparse.Namespace(**options))
