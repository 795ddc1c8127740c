"""Two `cuda` devices for a CPU-only torch. README.md says how to use them, and what they model."""

import os


def is_active() -> bool:
    return "SIMULATED_GPU_LIBRARY" in os.environ
