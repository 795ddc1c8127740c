"""Figures as people read them."""

# Each unit with its length in seconds, and the least count that is given in it.
_TIME_UNITS = (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1))


def number(value: float) -> str:
    """Format a number to three significant digits, or as a whole number from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    """Format a ratio, such as `1.25x`."""
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:,.1f}x"


def duration(seconds: float) -> str:
    """Format a time in the unit that suits it, from microseconds to days."""
    for unit, unit_s, least in _TIME_UNITS:
        if seconds >= unit_s * least:
            return f"{number(seconds / unit_s)} {unit}"
    return f"{number(seconds * 1e6)} us" if seconds > 0 else "0 s"


def size(count: float) -> str:
    """Format a number of bytes in the unit that suits it, up to GiB."""
    power = min(3, max(0, (int(count).bit_length() - 1) // 10))
    return f"{number(count / 1024**power)} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"
