"""Makes glibc keep freed memory, so that large tensors are not paged in anew on every step."""

import ctypes
import math
import mmap
import platform
import sys
import time

from autotune.errors import warn

# Parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_INT_MAX = 2**31 - 1
_PROBE_PAGES = 256
_PROBES = 4


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system, or warn if there is no glibc.

    This lasts until the process ends: glibc cannot go back to adapting its thresholds.
    """
    if platform.libc_ver()[0] != "glibc":
        warn("keep_freed_memory is off: it needs glibc. Search again on this machine.")
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _INT_MAX)


def page_faults() -> int:
    """Return how many fresh pages this process has been given. Only Linux is asked."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def page_fault_s() -> float:
    """Return what it takes at best to get a fresh page and to return it, or infinity if unknown.

    A virtual machine can take several times as long for seconds on end, while its host finds the
    memory. The probe gets back the pages that it has just returned, and so never waits for that.
    """
    fastest_s = math.inf
    for _ in range(_PROBES):
        faults = page_faults()
        began = time.perf_counter()
        with mmap.mmap(-1, _PROBE_PAGES * mmap.PAGESIZE, access=mmap.ACCESS_COPY) as memory:
            memory[:: mmap.PAGESIZE] = bytes(_PROBE_PAGES)
        took_s = time.perf_counter() - began
        if faults := page_faults() - faults:
            fastest_s = min(fastest_s, took_s / faults)
    return fastest_s
