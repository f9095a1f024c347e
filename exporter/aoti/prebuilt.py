"""The C++ that all CPU programs share: torch's headers and C interface, built once for the compile cache."""

import fcntl
import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import codecache, config
from torch._inductor.codegen import cpp_wrapper_cpu
from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions, get_compiler_version_info, is_gcc

from torchchat.exporter.aoti.patching import replace
from torchchat.exporter.compiled import cache_folder

_INTERFACE = Path(cpp_wrapper_cpu.__file__).with_name("aoti_runtime") / "interface.cpp"
# With the interface, this class is two thirds of the time that a wrapper takes to compile.
_MODEL_BASE = (
    "template class torch::aot_inductor::AOTInductorModelBase<torch::aot_inductor::AOTInductorModel>;\n"
)


def share_headers() -> None:
    # clang fails on a kept header once torch's files have other times, as after each install in CI.
    config.aot_inductor.precompile_headers = is_gcc()
    replace(codecache, "_precompile_header", _precompiled)


@contextmanager
def shared_interface() -> Iterator[None]:
    """Links the interface in. Not for a program that maps weights: a macro changes its interface."""
    interface = _INTERFACE.read_text()
    write_header: Any = cpp_wrapper_cpu.CppWrapperCpu.write_header

    def write_header_alone(wrapper: Any) -> None:
        replace(
            wrapper.header,
            "splice",
            lambda splice, code, **how: splice(f"extern {_MODEL_BASE}" if code == interface else code, **how),
        )
        write_header(wrapper)

    def builder(sources: str | list[str], **settings: Any) -> CppBuilder:
        if isinstance(sources, list):  # objects to link
            options = CppTorchDeviceOptions(
                device_type="cpu", aot_mode=True, compile_only=True, min_optimize=True
            )
            _, built = _kept("interface.cpp", interface + _MODEL_BASE, options, fcntl.LOCK_EX)
            sources = [*sources, str(built)]
        return CppBuilder(sources=sources, **settings)

    with (
        patch.object(cpp_wrapper_cpu.CppWrapperCpu, "write_header", write_header_alone),
        patch.object(codecache, "CppBuilder", builder),
    ):
        yield


def _precompiled(_: Any, header: str, __: str, **settings: Any) -> str | None:
    """Unlike torch's own, this needs no openssl, and goes without while another worker builds the header."""
    if settings.pop("use_mmap_weights") and "aoti_include" in header:  # the stock program's wrapper
        return None
    options = CppTorchDeviceOptions(**settings, precompiling=True)
    try:
        source, _ = _kept("header.h", f"#include <{header}>\n", options, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    return str(source)


def _kept(name: str, code: str, options: CppTorchDeviceOptions, locking: int) -> tuple[Path, Path]:
    """The source file and what it compiles to, built now if the cache lacks sound ones."""
    command = CppBuilder(name=name, sources=name, BuildOption=options).get_command_line()
    compiler = get_compiler_version_info(options.get_compiler())
    identity = repr((code, command, compiler, torch.__version__, torch.version.git_version))
    source = cache_folder() / "programs" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}-{name}"
    builder = CppBuilder(name=f"{source}.partial", sources=str(source), BuildOption=options)
    partial = Path(builder.get_target_file_path())  # its suffix is the compiler's
    built = partial.with_stem(source.name)
    seal = source.with_suffix(".crc")

    def checksum() -> str:
        return str(zlib.crc32(built.read_bytes(), zlib.crc32(source.read_bytes())))

    def sound() -> bool:
        """A damaged object could link, and would then spoil every program that the cache keeps."""
        with suppress(FileNotFoundError):
            return seal.read_bytes() == checksum().encode()
        return False

    with source.with_suffix(".lock").open("w") as lock:
        if not sound():
            fcntl.flock(lock, locking)
            if not sound():  # or the worker that held the lock has built it
                source.write_text(code)
                builder.build()
                partial.replace(built)
                seal.write_text(checksum())
    return source, built
