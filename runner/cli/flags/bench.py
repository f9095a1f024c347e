"""The flags of `bench`."""

import argparse
from pathlib import Path
from typing import Any

from torchchat.runner.cli.flags.common import count, run_flags, speculation_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    run_flags(parser)
    add = parser.add_argument_group("the experiment").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "N"}
    add("--prompt-tokens", type=count, help="the prompt lengths to read (512)", **several)
    add("--depth", type=int, help="also decode after this many tokens of context", **several)
    add("--max-new-tokens", type=count, metavar="N", help="the tokens of each decode run (128)")
    add("--repeats", type=count, default=5, metavar="N", help="runs behind each median (%(default)s)")
    add(
        "--compare", action="store_true", help="run eager, compile, static and dynamic, each in a new process"
    )
    add("--json", action="store_true", help="print JSON, which --baseline reads")
    add("--baseline", type=Path, metavar="FILE", help="exit 1 if a figure is worse than in this report")
    add("--tolerance", type=float, metavar="SHARE", help="how much worse is allowed (0.1, which is 10%%)")
    speculation_flags(parser, default="off")
