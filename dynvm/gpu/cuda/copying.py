"""The kernel by which the runtime copies. It is written in PTX, so that running a file needs no compiler.

It takes several *segments*, each as its target, its source, its bytes, and the first of the blocks that copy it. A
thread moves 16 bytes, in the widest pieces that their alignment allows.
"""

SYMBOL = b"dynvm_copy"
SEGMENTS = 8
THREADS = 256
BLOCK_BYTES = 16 * THREADS
_FIELDS = ("target", "source", "size", "first")


def _choose(segment: int) -> str:
    """Take this segment's fields if the block is at or past its first."""
    loads = "".join(f"    @%p ld.param.u64 %{field}, [{field}{segment}];\n" for field in _FIELDS)
    return f"    ld.param.u64 %t, [first{segment}];\n    setp.le.u64 %p, %t, %block;\n{loads}"


def _loop(label: str, width: int) -> str:
    return f"""{label}:
    ld.global.u{8 * width} %w0, [%source];
    st.global.u{8 * width} [%target], %w0;
    add.u64 %source, %source, {width};
    add.u64 %target, %target, {width};
    sub.u64 %size, %size, {width};
    setp.ne.u64 %p, %size, 0;
    @%p bra {label};
    ret;
"""


_PARAMETERS = ", ".join(f".param .u64 {field}{segment}" for segment in range(SEGMENTS) for field in _FIELDS)
PTX = f""".version 7.0
.target sm_75
.address_size 64
.visible .entry {SYMBOL.decode()}({_PARAMETERS})
.maxntid {THREADS}, 1, 1
{{
    .reg .pred %p;
    .reg .b32 %w<4>;
    .reg .b64 %target, %source, %size, %first, %block, %at, %t, %bits;
    mov.u32 %w0, %ctaid.x;
    mov.u32 %w1, %tid.x;
    cvt.u64.u32 %block, %w0;
    cvt.u64.u32 %at, %w1;
{"".join(map(_choose, range(SEGMENTS)))}
    sub.u64 %t, %block, %first;
    mad.lo.u64 %at, %t, {THREADS}, %at;
    shl.b64 %at, %at, 4;
    setp.ge.u64 %p, %at, %size;
    @%p ret;
    add.u64 %target, %target, %at;
    add.u64 %source, %source, %at;
    sub.u64 %size, %size, %at;
    min.u64 %size, %size, 16;
    or.b64 %bits, %target, %source;
    or.b64 %bits, %bits, %size;
    and.b64 %t, %bits, 3;
    setp.ne.u64 %p, %t, 0;
    @%p bra BYTES;
    and.b64 %t, %bits, 15;
    setp.ne.u64 %p, %t, 0;
    @%p bra WORDS;
    ld.global.v4.u32 {{%w0, %w1, %w2, %w3}}, [%source];
    st.global.v4.u32 [%target], {{%w0, %w1, %w2, %w3}};
    ret;
{_loop("WORDS", 4)}{_loop("BYTES", 1)}}}
""".encode()
