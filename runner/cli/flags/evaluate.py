"""The flags of `eval`."""

import argparse
import math

from torchchat.runner.cli.flags.common import count, run_flags


def _threshold(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of at least 0, not {text!r}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    run_flags(parser)
    note = "--max-seq-length is the window. Beside an artifact it may be anything up to its context."
    add = parser.add_argument_group("the evaluation", note).add_argument
    add("--limit", type=count, metavar="N", help="the first N windows of a text, or documents of each task")
    add("--json", action="store_true", help="print JSON")
    add = parser.add_argument_group("on a text").add_argument
    add("--text", metavar="FILE", help="give perplexity on this UTF-8 file; - is stdin")
    add("--reference", metavar="MODEL", help="add KL divergence from this model in fp32, or this artifact")
    add("--reference-device", metavar="DEVICE", help="where the reference runs (as --device)")
    add("--max-perplexity", type=_threshold, metavar="X", help="exit 1 if perplexity is above X")
    add("--max-kl", type=_threshold, metavar="X", help="exit 1 if the mean KL is above X")
    add = parser.add_argument_group("on lm-eval's tasks, which need the eval extra").add_argument
    add("--tasks", nargs="+", action="extend", metavar="NAME", help="tasks, groups or tags (wikitext)")
    add("--include-path", metavar="FOLDER", help="a folder of your own task files")
    add("--num-fewshot", type=int, metavar="N", help="examples before each question (the task's own)")
