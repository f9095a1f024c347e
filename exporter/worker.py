"""A compile worker: a process that takes programs from a shared list until none is left."""

import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from torchchat.models.artifact.manifest import Program, Target
from torchchat.quantize.plan import Plan


class Jobs(NamedTuple):
    plan: Plan
    target: Target
    device: torch.device
    entries: dict[Program, Path]  # where each result goes
    scratch: Path


def _die_with_parent() -> None:
    """The parent holds our stdin open. Our process group includes the compilers that we started."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Ends without tearing torch down, which takes seconds and buries an error under reports of leaks."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        _compile_unclaimed()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _compile_unclaimed() -> None:
    from torchchat.exporter.aoti import build
    from torchchat.exporter.views import traceable

    gc.freeze()  # or each full collection walks all of torch's objects
    jobs: Jobs = pickle.loads(Path(sys.argv[1]).read_bytes())
    if jobs.device.type == "cuda":
        torch.cuda.set_device(jobs.device)
    build.prepare(jobs.target)
    for program, entry in jobs.entries.items():
        folder = jobs.scratch / program.name
        try:
            folder.mkdir()
        except FileExistsError:  # another worker has claimed it
            continue
        view = traceable(jobs.plan.decoder(tuned=True), jobs.plan, program)
        build.compile_program(view, jobs.device, folder).save(folder / "entry")
        (folder / "entry").replace(entry)
        torch.cuda.empty_cache()  # the workers share one GPU
