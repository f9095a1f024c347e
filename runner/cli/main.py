"""The entry point: parse, run one verb, and turn what ends it into an exit status."""

import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from torchchat.models.errors import TorchchatError
from torchchat.runner.cli.parser import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes characters that a terminal's encoding lacks
    verbose = False
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        verbose = args.verbose
        status: int = importlib.import_module(f"torchchat.runner.cli.verbs.{args.module}").run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes both streams again as it exits.
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        if verbose:
            traceback.print_exc()
        print(f"torchchat: error: {message}", file=sys.stderr)
        return 2


def _explain(error: Exception) -> str | None:
    """None for a fault of ours, which keeps its traceback."""
    if isinstance(error, TorchchatError | OSError):  # the second, such as a full disk, names its cause
        return str(error)
    # Native code reports these as a plain RuntimeError, so the words are all there is to go by.
    exhausted = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and exhausted):
        detail = ". ".join(str(error).partition("\n")[0].split(". ")[:3]).rstrip(".") or "Out of memory"
        return f"{detail}. Shrink the model with --quantize, or its cache with --max-seq-length."
    return None
