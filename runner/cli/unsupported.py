"""torchchat's flags that are refused by name, and its hints, which change nothing."""

import argparse
import sys
from contextlib import suppress
from typing import NoReturn

from torchchat.models.errors import TorchchatError

_WRITE_SO = "Use --output-dso-path MODEL.so."
_RUN_SO = "Write a .so with `export --output-dso-path`, and run it with --dso-path."
_GENERATING = "It belongs to `generate`, `chat`, `server` and `bench`."
_ONE_DEVICE = "A model runs on one device: shrink it with --quantize."

_FLAGS = {
    ("--output-snapshot-path",): f"Snapshots are pickles. {_WRITE_SO}",
    ("--snapshot-path",): f"Snapshots are pickles. {_RUN_SO}",
    ("--dcp-dir",): "Name the model's Hub id, or give safetensors with --checkpoint-path.",
    ("--distributed", "--pp", "--pipeline-parallel", "--tp", "--tensor-parallel", "--chpt-from"): _ONE_DEVICE,
    ("--image-prompts",): "Prompts are text: use --prompt or --prompt-file.",
    ("--chat",): "Use the verb `chat`.",
    ("--gui",): "Use the verb `browser`.",
    ("--tasks", "--limit"): "It belongs to `eval`.",
    ("--draft-checkpoint-path", "--draft-quantize", "--speculate", "--speculate-k"): _GENERATING,
    ("--max-batch-size",): "It belongs to `export` and `server`.",
    ("--host", "--port", "--api-key"): "It belongs to `server` and `browser`.",
}
_HINTS = {
    "--max-autotune": "the kernels are tuned already",
    "--attention-backend": "attention has its own kernels",
    "--accumulate-tokens": "text is printed as soon as it is final",
    "--is-chat-model": "--apply-chat-template formats a prompt for a chat model",
}


class _Refuse(argparse.Action):
    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise TorchchatError(f"{self.option_strings[0]} is not supported here. {self.const}")


class _Hint(argparse.Action):
    def __call__(self, *_: object, **__: object) -> None:
        flag = self.option_strings[0]
        print(f"{flag} has no effect here: {_HINTS[flag]}.", file=sys.stderr)


def add_unsupported_flags(parser: argparse.ArgumentParser) -> None:
    hidden = argparse.SUPPRESS
    for flags, nearest in _FLAGS.items():
        for flag in flags:
            with suppress(argparse.ArgumentError):  # this verb has it
                parser.add_argument(
                    flag, action=_Refuse, nargs="?", const=nearest, default=hidden, help=hidden
                )
    for flag in "--max-autotune", "--is-chat-model":
        parser.add_argument(flag, action=_Hint, nargs=0, default=hidden, help=hidden)
    for flag in "--attention-backend", "--accumulate-tokens":
        parser.add_argument(flag, action=_Hint, default=hidden, help=hidden)
