"""torchchat's verbs and flags that are refused by name, and its hints, which change nothing."""

import argparse
import sys
from typing import NoReturn

from torchchat.models.errors import TorchchatError

_ONE_TURN = "For one turn of a chat, use `generate --apply-chat-template`."
_SERVING = "Use `generate --json`, or stream from Python with torchchat.runner.api."
_WRITE_SO = "Use --output-dso-path MODEL.so."
_RUN_SO = "Write a .so with `export --output-dso-path`, and run it with --dso-path."
_SCORING = "`bench` measures speed and memory, and `generate --json` gives tokens to compare."
_ONE_DEVICE = "A model runs on one device: shrink it with --quantize."
_NO_DRAFT = "Decoding is not speculative: for speed, export with --quantize."

VERBS = {
    "chat": _ONE_TURN,
    "server": _SERVING,
    "browser": _ONE_TURN,
    "eval": _SCORING,
}
_FLAGS = {
    ("--output-aoti-package-path", "--output-pte-path", "--output-onnx-path"): _WRITE_SO,
    ("--aoti-package-path", "--pte-path", "--onnx-path"): _RUN_SO,
    ("--output-snapshot-path",): f"Snapshots are pickles. {_WRITE_SO}",
    ("--snapshot-path",): f"Snapshots are pickles. {_RUN_SO}",
    ("--dcp-dir",): "Name the model's Hub id, or give safetensors with --checkpoint-path.",
    ("--draft-checkpoint-path", "--draft-quantize", "--speculate-k"): _NO_DRAFT,
    ("--distributed", "--pp", "--pipeline-parallel", "--tp", "--tensor-parallel", "--chpt-from"): _ONE_DEVICE,
    ("--image-prompts",): "Prompts are text: use --prompt or --prompt-file.",
    ("--chat", "--gui"): _ONE_TURN,
    ("--tasks", "--limit"): _SCORING,
    ("--max-batch-size",): "Sequences run one at a time: use --num-samples for several.",
    ("--host", "--port", "--api-key"): _SERVING,
}
_HINTS = {
    "--max-autotune": "the kernels are tuned already",
    "--attention-backend": "attention has its own kernels",
    "--accumulate-tokens": "text is printed as soon as it is final",
    "--is-chat-model": "--apply-chat-template formats a prompt for a chat model",
}


def refusal(name: str, nearest: str) -> TorchchatError:
    return TorchchatError(f"{name} is not supported. {nearest}")


class _Refuse(argparse.Action):
    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise refusal(self.option_strings[0], self.const)


class _Hint(argparse.Action):
    def __call__(self, *_: object, **__: object) -> None:
        flag = self.option_strings[0]
        print(f"{flag} has no effect here: {_HINTS[flag]}.", file=sys.stderr)


def _speculation(value: str) -> str:
    if value != "off":
        raise refusal(f"--speculate {value}", f"{_NO_DRAFT} `--speculate off` is accepted.")
    return value


def add_unsupported_flags(parser: argparse.ArgumentParser) -> None:
    hidden = argparse.SUPPRESS
    for flags, nearest in _FLAGS.items():
        for flag in flags:
            parser.add_argument(flag, action=_Refuse, nargs="?", const=nearest, default=hidden, help=hidden)
    for flag in "--max-autotune", "--is-chat-model":
        parser.add_argument(flag, action=_Hint, nargs=0, default=hidden, help=hidden)
    for flag in "--attention-backend", "--accumulate-tokens":
        parser.add_argument(flag, action=_Hint, default=hidden, help=hidden)
    parser.add_argument("--speculate", type=_speculation, default=hidden, help=hidden)
