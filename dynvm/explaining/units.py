"""How any report writes times and bytes."""


def in_seconds(time: float) -> str:
    for unit, scale in ("µs", 1e6), ("ms", 1e3):
        if time * scale < 999.5:
            return f"{time * scale:.3g} {unit}"
    return f"{time:.3g} s"


def in_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 999.5:  # anything more would round to 1e+03
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
