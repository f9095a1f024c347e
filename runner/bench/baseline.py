"""Holds a report against a stored one."""

import json
import logging
import math
from pathlib import Path
from typing import cast

from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object
from torchchat.runner.bench.report import FORMAT_VERSION, Experiment, Report

_log = logging.getLogger("torchchat")
_TOLERANCE = 0.1
_MAX_BYTES = 1_000_000
_PEAK_MEMORY = "peak memory in bytes"
_REMEDY = "Write a new one with `bench --json`."


class Baseline:
    def __init__(self, path: Path, tolerance: float | None = None) -> None:
        self._path = path
        self._tolerance = _TOLERANCE if tolerance is None else tolerance
        if not 0 <= self._tolerance < 1:
            raise TorchchatError(f"--tolerance is {tolerance}, but must be from 0 to below 1: 0.05 is 5%.")
        if path.is_file() and path.stat().st_size > _MAX_BYTES:
            raise TorchchatError(f"{path} is too large to be a bench report. {_REMEDY}")
        stored = read_json_object(path)
        version = stored.get("format_version")
        if type(version) is not int:
            raise TorchchatError(f"{path} is not a bench report: it has no integer format_version. {_REMEDY}")
        if version > FORMAT_VERSION:
            raise TorchchatError(
                f"{path} has format version {version}, and this torchchat reads up to {FORMAT_VERSION}. "
                "Upgrade torchchat."
            )
        try:
            self._experiment, self._hardware = dict(stored["experiment"]), stored["hardware"]
            self._figures = _figures(cast(Report, stored))
        except (KeyError, TypeError, ValueError) as error:
            raise TorchchatError(f"{path} is not a bench report ({error!r}). {_REMEDY}") from error
        for name, value in self._figures.items():
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise TorchchatError(f"{path}: {name} must be a positive number, not {value!r}. {_REMEDY}")

    def require_same(self, experiment: Experiment) -> None:
        differences = [
            f"{key} is {json.dumps(self._experiment.get(key))} there and {json.dumps(value)} here"
            for key, value in experiment.items()
            if self._experiment.get(key) != value
        ]
        if differences:
            raise TorchchatError(
                f"{self._path} is from another experiment: {'; '.join(differences)}. "
                "Give the same flags, or write a new baseline with `bench --json`."
            )

    def regressions(self, report: Report) -> list[str]:
        """A line for each figure that is worse by more than the tolerance."""
        if report["hardware"] != self._hardware:
            _log.warning(f"{self._path} was measured on other hardware: {json.dumps(self._hardware)}.")
        lines = []
        for name, now in _figures(report).items():
            if (before := self._figures.get(name)) is None:
                raise TorchchatError(f"{self._path} has no figure for {name}. {_REMEDY}")
            change = now / before - 1
            if (change if name == _PEAK_MEMORY else -change) > self._tolerance:
                lines.append(
                    f"Regression: {name} went from {before:,.1f} to {now:,.1f} "
                    f"({change:+.1%}, with a tolerance of {self._tolerance:.1%})."
                )
        return lines


def _figures(report: Report) -> dict[str, float]:
    """Those that are held to a baseline. Load and warm-up are not: they happen once, and follow the disk."""
    figures = {
        f"tokens/s in a prefill of {row['prompt_tokens']}": row["tokens_per_s"] for row in report["prefill"]
    }
    figures |= {
        f"tokens/s in decode at depth {row['depth']}": row["tokens_per_s"] for row in report["decode"]
    }
    if (plain := report["plain_callable_tokens_per_s"]) is not None:
        figures["tokens/s of the plain callable"] = plain
    return figures | {_PEAK_MEMORY: report["peak_memory_bytes"]}
