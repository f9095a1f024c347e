"""The flags of `generate`."""

import argparse

from torchchat.runner.cli.flags.common import count, run_flags, sampling_flags, speculation_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    run_flags(parser)
    group = parser.add_argument_group("the text")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="completed as it is (Hello, my name is)")
    add("--prompt-file", metavar="FILE", help="the prompt, in UTF-8; - is stdin")
    add = group.add_argument
    add("--apply-chat-template", action="store_true", help="send the prompt as a user's message")
    add("--max-new-tokens", type=count, default=200, metavar="N", help="for each sample (%(default)s)")
    add("--num-samples", type=count, default=1, metavar="N", help="completions of the prompt (%(default)s)")
    add(
        "--stop",
        type=_nonempty,
        action="append",
        default=[],
        metavar="TEXT",
        help="end before it; repeatable",
    )
    add("--ignore-eos", action="store_true", help="go on past the model's end-of-sequence token")
    add("--schema", metavar="SCHEMA", help="write JSON that fits this JSON Schema, or the one in this file")
    add("--json", action="store_true", help="print only JSON, a line for each sample")
    add("--profile", metavar="PATH", help="write a Chrome trace of the last sample to PATH.json")
    sampling_flags(parser)
    speculation_flags(parser)


def _nonempty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("cannot be empty")
    return text
