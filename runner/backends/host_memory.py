"""Requests to glibc and the kernel that speed a CPU model up. Each may be turned down."""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536
_MADV_COLLAPSE = 25  # Linux 6.1
_LOADERS_OWN_BYTES = 16 << 20

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


@contextmanager
def heap_for_model(size: int) -> Iterator[None]:
    """Readies huge pages for the loader's `malloc`. Collapsing small ones would triple a load's time."""
    size += _LOADERS_OWN_BYTES
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _libc.mallopt(_M_MMAP_MAX, 0)
    if start := _libc.malloc(ctypes.c_size_t(size)):
        _advise(start, start + size, mmap.MADV_HUGEPAGE)
        _libc.free(ctypes.c_void_p(start))
    _libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    try:
        yield
    finally:
        # A prompt's buffers are freed after each layer. Handed back, their pages would fault in every time.
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc takes
        _libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def return_freed_memory() -> None:
    """`free` alone keeps a block that lies within the heap."""
    _libc.malloc_trim(0)


def use_huge_pages(neighbours: Iterable[Tensor]) -> None:
    """For tensors in one allocation. Prefetching stops at the end of a page, so large ones stream faster."""
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in neighbours]
    _advise(min(spans)[0], max(spans)[1], _MADV_COLLAPSE)


def _advise(start: int, end: int, advice: int) -> None:
    start -= start % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
