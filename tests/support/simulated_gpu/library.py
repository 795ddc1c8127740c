"""The compiled device, and the types of those of its C functions that take or give no `int`."""

import ctypes
import os

DEVICES = 2


class Counts(ctypes.Structure):
    """One device's memory, in bytes. `Counts` in device/memory.cpp explains the fields."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "allocated",
            "reserved",
            "peak_allocated",
            "peak_reserved",
            "ever_allocated",
            "cached",
            "total",
        )
    )


native = ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"])
native.memory_counts.restype = ctypes.POINTER(Counts)
native.idle_at_s.restype = ctypes.c_double
native.keep_busy.argtypes = [ctypes.c_int, ctypes.c_double]
native.set_product_s.argtypes = [ctypes.c_double]
