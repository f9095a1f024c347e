"""Precompiled C++ headers, kept in the compile cache. They halve what each further CPU program costs."""

import fcntl
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch._inductor import codecache, config
from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions, get_compiler_version_info, is_gcc

from torchchat.exporter.aoti.patching import replace
from torchchat.exporter.compiled import cache_folder

_IN_EVERY_WRAPPER = "torch/csrc/inductor/aoti_runtime/model_container.h"


def share_headers() -> None:
    # clang fails on a kept header once torch's files have other times, as after each install in CI.
    config.aot_inductor.precompile_headers = is_gcc()
    replace(codecache, "_precompile_header", _precompiled)


def _precompiled(_: Any, header: str, command: str, **settings: Any) -> str | None:
    """Unlike torch's own, this needs no openssl, and goes without while another worker builds the header."""
    in_wrapper = "aoti_include" in header
    if settings.pop("use_mmap_weights") and in_wrapper:  # a macro differs, for the stock program alone
        return None
    options = CppTorchDeviceOptions(**settings, precompiling=True)
    compiler = get_compiler_version_info(options.get_compiler())
    identity = repr(
        (header, command, options.get_cflags(), compiler, torch.__version__, torch.version.git_version)
    )
    source = cache_folder() / "programs" / f"header-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.h"
    builder = CppBuilder(name=f"{source}.partial", sources=str(source), BuildOption=options)
    partial = Path(builder.get_target_file_path())  # its suffix is the compiler's
    built = partial.with_stem(source.name)
    with source.with_suffix(".lock").open("w") as lock:
        if not (source.exists() and built.exists()):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            included = [header, _IN_EVERY_WRAPPER] if in_wrapper else [header]
            source.write_text("".join(f"#include <{name}>\n" for name in included))
            builder.build()
            partial.replace(built)
    return str(source)
