"""Two requests to the C library and the kernel that speed a CPU model up. Either may be turned down."""

import ctypes
import mmap
from collections.abc import Iterable

from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MADV_COLLAPSE = 25  # Linux 6.1


def keep_freed_memory() -> None:
    """A prompt's buffers are freed after each layer. Handed back, their pages would fault in every time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc takes
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def use_huge_pages(neighbours: Iterable[Tensor]) -> None:
    """For tensors in one allocation. Prefetching stops at the end of a page, so large ones stream faster."""
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in neighbours]
    start = min(spans)[0] // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(spans)[1] - start), _MADV_COLLAPSE)
