"""How many threads torch computes with on the CPU."""

import logging
import os

import psutil
import torch

from torchchat.models.errors import TorchchatError
from torchchat.models.machine.resources import usable_cores

_log = logging.getLogger("torchchat")
_MOST = 1024  # OpenMP aborts the process when it cannot start a thread


def default_threads() -> int | None:
    """None where the environment has chosen, which torch honours by itself."""
    return None if os.environ.get("OMP_NUM_THREADS") else usable_cores()


def set_threads(threads: int | None) -> None:
    """With None, only torch's own choice is replaced: a thread for each core, whatever a container allows."""
    if threads is None:
        current, threads = torch.get_num_threads(), default_threads()
        cores = psutil.cpu_count(logical=False) or current
        if (
            threads is None
            or current <= threads
            or current not in (cores, min(cores, len(os.sched_getaffinity(0))))
        ):
            return
        _log.warning(f"Using {threads} threads, not torch's {current}: this process may use no more cores.")
    if not 1 <= threads <= _MOST:
        raise TorchchatError(f"--threads is {threads}, but must be from 1 to {_MOST}.")
    torch.set_num_threads(threads)
