"""When glibc gives freed memory back to the system. Elsewhere these do nothing."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def trim_heap() -> None:
    """glibc keeps the gaps that freed tensors leave, and the next ones seldom fit into them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_heap() -> None:
    """Or else each pass frees its pages and faults them in again. It acts on the whole process,
    so only our own processes call it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**29)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)
