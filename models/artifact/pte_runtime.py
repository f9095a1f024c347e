"""Finds ExecuTorch's runtime, which both exporting and running a .pte need."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
from torch.torch_version import TorchVersion

from torchchat.models.artifact.routes import PTE
from torchchat.models.errors import TorchchatError, how_to_install

# Private APIs are used, so only tested releases are admitted, here and in pyproject.toml.
_NATIVE_MODULES = {"1.4.1": "_portable_lib", "1.7.0": "_C"}
_OLDEST_TORCH = "2.13.0a0"  # that any of them admits


def require_executorch() -> None:
    if TorchVersion(torch.__version__) < _OLDEST_TORCH:
        raise TorchchatError(
            f"ExecuTorch needs torch 2.13 or later, and this is torch {torch.__version__}. "
            f"{how_to_install('executorch')} 'torch>=2.13'"
        )
    PTE.require("executorch")
    if _release() not in _NATIVE_MODULES:
        raise TorchchatError(
            f"A .pte needs executorch {' or '.join(_NATIVE_MODULES)}, not {_release()}. "
            "Run: pip install executorch==1.4.1 beside torch 2.13, or executorch==1.7.0 beside torch 2.16."
        )


def _release() -> str:
    return metadata.version("executorch").partition("+")[0]


@cache
def bindings() -> Any:
    """The native module, with the attention kernels. Its public wrapper imports the compiler, for seconds."""
    module = import_module(f"executorch.extension.pybindings.{_NATIVE_MODULES[_release()]}")
    extensions = Path(str(module.__file__)).parents[1]
    torch.ops.load_library(str(next(extensions.glob("llm/custom_ops/*custom_ops_aot_lib.*"))))
    return module


@contextmanager
def silenced() -> Iterator[None]:
    """ExecuTorch logs to stderr as it loads, from native code and with no setting to stop it."""
    sys.stderr.flush()
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original.fileno(), 2)
