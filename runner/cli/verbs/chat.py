"""The `chat` verb. The transcript goes to stdout, and everything else to stderr."""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict

from torchchat.models.errors import TorchchatError
from torchchat.runner.cli.flags.common import sampling_settings
from torchchat.runner.cli.loading import load_model
from torchchat.runner.cli.terminal import inert, line_reader, on_interrupt
from torchchat.runner.conversation import Conversation, Dropped, check_template
from torchchat.runner.engine import Completion, Piece

_USER, _MODEL = "User: ", "Model: "
_HELP = "/clear forgets the conversation, /bye or Ctrl-D leaves, and Ctrl-C stops an answer."


def run(args: argparse.Namespace) -> int:
    sampling = sampling_settings(args)
    model = load_model(args, check_text=lambda text: check_template(text, args.system_prompt))

    def start(system_prompt: str | None) -> Conversation:
        return Conversation(
            model, system_prompt, max_new_tokens=args.max_new_tokens, seed=args.seed, **asdict(sampling)
        )

    conversation = start(args.system_prompt)
    model.warm_up(model.request("Hello", apply_chat_template=True))
    piped = not sys.stdin.isatty()
    if not piped:
        _note(_HELP)
    failed = stopped = False
    lines = _lines(piped)
    for number, line in enumerate(lines):
        command = line.strip()
        if number == 0 and piped and args.system_prompt is None and command.lower() in ("y", "n", "no"):
            _note("That line answers torchchat's question of whether a system prompt follows.")
            if command.lower() == "y":
                conversation = start(next(lines, None))
        elif command == "/bye":
            break
        elif command == "/clear":
            conversation.clear()
            _note("The conversation is forgotten.")
        elif re.fullmatch(r"/(\w+|\?)", command):
            _note(_HELP)
        elif command:
            try:
                before, stopped = stopped, not _answer(conversation, line, args)
            except TorchchatError as error:
                _note(f"torchchat: error: {error}")
                failed = True
                continue
            if piped and before and stopped:  # there is no prompt at which to leave
                raise KeyboardInterrupt
    return 2 if failed and piped else 0


def _lines(piped: bool) -> Iterator[str]:
    read_line = line_reader(_USER)
    while True:
        try:
            line = read_line()
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            if piped:
                raise
            _note("/bye or Ctrl-D leaves.")
            continue
        yield line


def _answer(conversation: Conversation, message: str, args: argparse.Namespace) -> bool:
    """Whether the answer reached its end."""
    event, label = None, _MODEL
    with on_interrupt(conversation.stop):
        try:
            for event in conversation.events(message):
                if isinstance(event, Dropped):
                    _note(_dropped(event.turns, conversation))
                    continue
                print(label + (inert(event.text) if isinstance(event, Piece) else ""), end="", flush=True)
                label = ""
        finally:
            if not label:
                print(flush=True)
    if not isinstance(event, Completion):
        _note("Stopped.")
        return False
    if event.finish_reason == "length":
        limited = event.draws == args.max_new_tokens
        _note(f"The answer was cut off {'by --max-new-tokens' if limited else 'as the context is full'}.")
    if args.verbose:
        _note(f"Tokens: {event.prompt_tokens} of prompt ({event.cached_tokens} cached), {event.draws} new")
        first, rate = event.time_to_first_token_s, event.decode_tokens_per_s
        _note(f"Time to first token: {first:.2f} sec; then {rate:.2f} tokens/sec")
    return True


def _dropped(turns: int, conversation: Conversation) -> str:
    oldest = "the oldest turn" if turns == 1 else f"the {turns} oldest turns"
    kept = "" if conversation.system_prompt is None else ", and kept the system prompt"
    return f"The context is nearly full: dropped {oldest}{kept}."


def _note(text: str) -> None:
    print(inert(text), file=sys.stderr)
