"""Figures as people read them."""


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:,.1f}x"


def duration(seconds: float) -> str:
    units = (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1))
    for unit, size, least in units:
        if seconds >= size * least:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1e6)} us" if seconds > 0 else "0 s"


def size(count: float) -> str:
    power = min(3, max(0, (int(count).bit_length() - 1) // 10))
    return f"{number(count / 1024**power)} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"
