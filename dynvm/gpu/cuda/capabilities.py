"""One PTX text for every GPU.

A file's PTX is for compute capability 7.5. Where a later GPU has a better instruction, the text holds both: the
sequence that every GPU can run, between comments that carry the instruction. The loader swaps that in.
"""

import re

NEWER = (8, 0)  # the capability that every marked instruction needs
_OPEN, _CLOSE = "// from sm_80:", "// end of sm_75"
_MARKED = re.compile(rf"{_OPEN}([^\n]*)\n.*?{_CLOSE}".encode(), re.DOTALL)


def either(newer: str, older: str) -> str:
    """PTX that is `older` as it stands, and the single line `newer` once it is specialised."""
    return f"{_OPEN} {newer}\n{older}\n{_CLOSE}"


def specialised(ptx: bytes, capability: tuple[int, ...]) -> bytes:
    """`ptx`, with the best instructions that a GPU of this capability has."""
    if capability < NEWER:
        return ptx
    swapped, count = _MARKED.subn(rb"\1", ptx)
    return swapped.replace(b".target sm_75", b".target sm_80", 1) if count else ptx
