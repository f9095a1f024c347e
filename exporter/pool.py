"""Compiles the programs that the cache lacks, in parallel worker processes."""

import fcntl
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from torchchat.exporter.compiled import Compiled, cache_entry, cache_folder, prune_cache
from torchchat.exporter.worker import Jobs
from torchchat.models.artifact.manifest import Program, Target
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.devices import free_memory, require_tuned_kernels
from torchchat.models.machine.resources import available_memory, require_compiler, require_room, usable_cores
from torchchat.models.progress import track
from torchchat.quantize.plan import Plan

_WORKER_MEMORY = 2_000_000_000
_WORKER_GPU_MEMORY = 4_000_000_000
_SCRATCH_DISK = 500_000_000  # with the precompiled headers
_LOG_TAIL = 4000
_MOVE_CACHE = "Name another folder in the TORCHCHAT_CACHE variable."


def compile_programs(
    plan: Plan, target: Target, device: torch.device, programs: Sequence[Program]
) -> dict[Program, Compiled]:
    entries = {program: cache_entry(plan, target, program) for program in programs}
    cached = {program: Compiled.load(entry) for program, entry in entries.items()}
    results = {program: compiled for program, compiled in cached.items() if compiled is not None}
    if missing := {program: entry for program, entry in entries.items() if program not in results}:
        require_toolchain(device)
        prune_cache()
        with _scratch_folder() as scratch:
            jobs = Jobs(plan, target, device, missing, scratch)
            results |= dict(track(_run_workers(jobs), "Compiling", total=len(missing)))
    return {program: results[program] for program in programs}


def require_toolchain(device: torch.device) -> None:
    require_compiler("Export")
    if re.search(r"""[\s'"\\]""", str(cache_folder())):  # torch gives the compiler these paths unquoted
        raise TorchchatError(
            f"The compile cache {cache_folder()} has a space, a quote or a backslash in its path, "
            f"and torch cannot compile there. {_MOVE_CACHE}"
        )
    if device.type == "cuda":
        from torch.utils.cpp_extension import CUDA_HOME

        if CUDA_HOME is None:
            raise TorchchatError(
                "A CUDA export needs the CUDA toolkit's headers, and none were found. "
                f"Install the CUDA {torch.version.cuda} toolkit, or name its folder in CUDA_HOME."
            )
    require_tuned_kernels(device)
    require_room(_WORKER_MEMORY, available_memory(), "memory to compile", "Close other programs.")


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Exports share a lock on the parent, so whoever gets it alone may clear what killed ones left."""
    parent = cache_folder() / "scratch"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        (cache_folder() / "programs").mkdir(exist_ok=True)
        lock = (cache_folder() / "scratch.lock").open("w")
    except OSError as error:
        raise TorchchatError(
            f"Cannot write the compile cache {cache_folder()}: {error.strerror}. {_MOVE_CACHE}"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        else:
            for stale in parent.iterdir():
                shutil.rmtree(stale, ignore_errors=True)
        fcntl.flock(lock, fcntl.LOCK_SH)
        require_room(
            _SCRATCH_DISK, shutil.disk_usage(parent).free, f"disk space in {cache_folder()}", _MOVE_CACHE
        )
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def _worker_count(jobs: Jobs) -> int:
    limits = [
        len(jobs.entries),
        usable_cores(),
        torch.get_num_threads(),
        available_memory() // _WORKER_MEMORY,
    ]
    if jobs.device.type == "cuda":
        limits.append(free_memory(jobs.device) // _WORKER_GPU_MEMORY)
    return max(1, min(limits))


def _run_workers(jobs: Jobs) -> Iterator[tuple[Program, Compiled]]:
    """Yields each program as it is finished."""
    jobs_file = jobs.scratch / "jobs"
    jobs_file.write_bytes(pickle.dumps(jobs))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),  # noqa: PTH100
        "TMPDIR": str(jobs.scratch),
        "AOT_INDUCTOR_ENABLE_LINE_TABLES": "0",  # the sources are not kept
        "TORCHINDUCTOR_CACHE_DIR": str(jobs.scratch / "inductor"),
        "TRITON_CACHE_DIR": str(jobs.scratch / "triton"),
    }
    command = [sys.executable, "-c", "from torchchat.exporter.worker import main; main()", str(jobs_file)]
    with ExitStack() as stack:
        workers = {}
        for index in range(_worker_count(jobs)):
            log = jobs.scratch / f"worker-{index}.log"
            with log.open("wb") as output:
                worker = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    cwd=jobs.scratch,
                    start_new_session=True,
                )
            workers[stack.enter_context(worker)] = log  # leaving closes its stdin, which ends it
        pending = dict(jobs.entries)
        while pending:
            time.sleep(0.05)
            all_ended = all(worker.poll() is not None for worker in workers)
            for worker, log in workers.items():
                if worker.poll():
                    raise TorchchatError(
                        f"The compiler failed with status {worker.returncode}. Its last output:\n"
                        + log.read_text(errors="replace")[-_LOG_TAIL:]
                    )
            for program, entry in list(pending.items()):
                if compiled := Compiled.load(entry):
                    del pending[program]
                    yield program, compiled
            if pending and all_ended:
                raise TorchchatError(f"Compiled programs vanished from {cache_folder()}. Export again.")
