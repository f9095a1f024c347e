"""The verbs, each with its flags and the module under verbs/ that runs it."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from torchchat.models.errors import TorchchatError
from torchchat.runner.cli.flags import bench, cache, chat, evaluate, export, generate, inspect, server
from torchchat.runner.cli.unsupported import add_unsupported_flags

_VERBS = (
    ("export", export.add_flags, "compile a model into one self-contained file"),
    ("generate", generate.add_flags, "complete a prompt with an artifact or a model"),
    ("chat", chat.add_flags, "talk to a model in the terminal"),
    ("server", server.add_flags, "serve OpenAI's API"),
    ("browser", server.add_flags, "serve that API and a chat page"),
    ("eval", evaluate.add_flags, "measure perplexity, KL divergence or lm-eval's tasks"),
    ("bench", bench.add_flags, "measure speed and memory"),
    ("inspect", inspect.add_flags, "print an artifact's manifest"),
    ("download", cache.add_flags, "fetch a model's files"),
    ("list", cache.add_list_flags, "show the aliases, and the models on disk"),
    ("where", cache.add_flags, "print a downloaded model's folder"),
    ("remove", cache.add_flags, "delete a downloaded model"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TorchchatError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="torchchat", description="Compile an open LLM into one file, and run it.")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name, add_flags, summary in _VERBS:
        verb = verbs.add_parser(name, help=summary, description=summary, usage="%(prog)s [MODEL] [options]")
        verb.set_defaults(module=add_flags.__module__.rpartition(".")[2])
        add_flags(verb)
        verb.add_argument("-v", "--verbose", action="store_true", help="print detail and tracebacks")
        add_unsupported_flags(verb)
    args, unknown = parser.parse_known_args(argv or ["--help"])
    if unknown:
        verbs.choices[args.verb].error(f"unrecognized arguments: {' '.join(unknown)}")
    return args
