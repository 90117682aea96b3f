"""LLVM IR for the functions that check an address and turn it into a host pointer, or else stop the launch.

Each byte of shared memory has a stamp for its latest writer and one for its readers. A stamp is an epoch plus a
thread. The epoch rises whenever a warp begins to run, and at a barrier within the warp. An earlier access is *settled*
if it came before the block's latest barrier, or from this warp before its own latest barrier, or from this thread.
Two accesses race when the earlier is not settled and either writes, so a race is found whichever thread runs first.
"""

from dynvm.gpu.emulator import memory
from dynvm.gpu.emulator.state import MOST_THREADS, Access, Fault, fields

EPOCH = 2 * MOST_THREADS
SEVERAL = MOST_THREADS  # in place of a thread: several readers
ATOMICS = MOST_THREADS + 1  # in place of a thread: atomic operations, by any threads
UNWRITTEN = 0
IN_FLIGHT = 2**31 - 2  # the writer of the bytes that an asynchronous copy has yet to fill
GAP = 2**31 - 1  # the writer of the bytes between variables

SIZES = (1, 2, 4, 8, 16)
SPACES = ("global", "shared", "local", "generic")


def name(space: str, access: Access, size: int) -> str:
    """A function of the state, an address and a site."""
    return f"{space}_{access.name.lower()}_{size}"


NAMES = ["fault", *(name(space, access, size) for space in SPACES for access in Access for size in SIZES)]

DECLARE_FAULT = "declare void @fault(ptr, i32, i64, i32, i32) noreturn"

_FAULT = f"""
declare void @_longjmp(ptr, i32) noreturn

define void @fault(ptr %state, i32 %kind, i64 %what, i32 %where, i32 %bytes) cold noinline noreturn {{
  {fields("fault", "detail", "site", "size", "escape")}
  store i32 %kind, ptr %fault.at
  store i64 %what, ptr %detail.at
  store i32 %where, ptr %site.at
  store i32 %bytes, ptr %size.at
  call void @_longjmp(ptr %escape.at, i32 1)
  unreachable
}}
"""


def _require(label: str, fault: Fault, size: int) -> str:
    """Go on only if `%label` holds."""
    return f"""br i1 %{label}, label %{label}.yes, label %{label}.no
{label}.no:
  call void @fault(ptr %state, i32 {fault}, i64 %address, i32 %site, i32 {size})
  unreachable
{label}.yes:"""


def _within(offset: str, limit: str, fault: Fault, size: int) -> str:
    return f"""%end = call i64 @llvm.uadd.sat.i64(i64 {offset}, i64 {size})
  %inside = icmp ule i64 %end, {limit}
  {_require("inside", fault, size)}
  %excess = and i64 %address, {size - 1}
  %aligned = icmp eq i64 %excess, 0
  {_require("aligned", Fault.MISALIGNED, size)}"""


def _global(access: Access, size: int) -> str:
    return f"""{fields("allocations")}
  %relative = sub i64 %address, {memory.FIRST}
  %wanted = lshr i64 %relative, {memory.SLOT_BITS}
  %slot = call i64 @llvm.umin.i64(i64 %wanted, i64 {memory.SLOTS - 1})
  %host.at = getelementptr [2 x i64], ptr %allocations, i64 %slot, i64 0
  %length.at = getelementptr [2 x i64], ptr %allocations, i64 %slot, i64 1
  %host = load ptr, ptr %host.at
  %length = load i64, ptr %length.at
  %low = and i64 %address, {(1 << memory.SLOT_BITS) - 1}
  %offset = sub i64 %low, {memory.MIDDLE}
  {_within("%offset", "%length", Fault.GLOBAL_BOUNDS, size)}
  %pointer = getelementptr i8, ptr %host, i64 %offset
  ret ptr %pointer"""


def _local(access: Access, size: int) -> str:
    return f"""{fields("frame", "local_size")}
  {_within("%address", "%local_size", Fault.LOCAL_BOUNDS, size)}
  %pointer = getelementptr i8, ptr %frame, i64 %address
  ret ptr %pointer"""


def _shared(access: Access, size: int) -> str:
    stamps, flags = f"<{size} x i32>", f"<{size} x i1>"

    def spread(result: str, scalar: str) -> str:
        return f"""%{result}.one = insertelement {stamps} poison, i32 {scalar}, i32 0
  %{result} = shufflevector {stamps} %{result}.one, {stamps} poison, {stamps} zeroinitializer"""

    def settled(kind: str) -> str:
        return f"""%{kind}.old = icmp slt {stamps} %{kind}, %barrier
  %{kind}.other.warp = icmp slt {stamps} %{kind}, %warp
  %{kind}.past = icmp slt {stamps} %{kind}, %now
  %{kind}.mine = icmp eq {stamps} %{kind}, %me
  %{kind}.behind = or {flags} %{kind}.past, %{kind}.mine
  %{kind}.settled = select {flags} %{kind}.other.warp, {flags} %{kind}.old, {flags} %{kind}.behind"""

    # Most reads are of a tile that was filled before the barrier and that others have read since, and change no stamp.
    # Each condition is left in a sign bit, which is far quicker than a vector of flags.
    shortcut = f"""%was.written = sub {stamps} zeroinitializer, %write
  %was.settled = sub {stamps} %write, %barrier
  %is.stale = sub {stamps} %read, %barrier
  %is.fresh = xor {stamps} %is.stale, splat (i32 -1)
  %is.other.warp = sub {stamps} %read, %warp
  %difference = xor {stamps} %read, %several
  %is.several = sub {stamps} %difference, splat (i32 1)
  %is.crowd = or {stamps} %is.other.warp, %is.several
  %is.marked = and {stamps} %is.fresh, %is.crowd
  %was.filled = and {stamps} %was.written, %was.settled
  %signs = and {stamps} %was.filled, %is.marked
  %sign = call i32 @llvm.vector.reduce.and.v{size}i32({stamps} %signs)
  %routine = icmp slt i32 %sign, 0
  br i1 %routine, label %quick, label %thorough
quick:
  ret ptr %pointer
thorough:"""

    # The unsettled stamp of another warp stays, since no barrier within this one can settle it.
    allowed, record = {
        Access.READ: (
            f"and {flags} %write.settled, %written",
            f"""%crowd = select {flags} %read.other.warp, {stamps} %read, {stamps} %several
  %new = select {flags} %read.settled, {stamps} %me, {stamps} %crowd
  store {stamps} %new, ptr %read.at, align 4""",
        ),
        Access.WRITE: (
            f"and {flags} %write.settled, %read.settled",
            f"store {stamps} %me, ptr %write.at, align 4",
        ),
        # This thread's plain write keeps its stamp: another thread's atomic operation would race with it.
        Access.ATOMIC: (
            f"and {flags} %atomic.ready, %read.settled",
            f"""%crowd = select {flags} %write.settled, {stamps} %atomics, {stamps} %write
  %new = select {flags} %write.mine, {stamps} %me, {stamps} %crowd
  store {stamps} %new, ptr %write.at, align 4""",
        ),
    }[access]
    return f"""{fields("shared", "shared_size", "writers", "readers", "epoch", "barrier_epoch", "warp_epoch", "stamp")}
  {_within("%address", "%shared_size", Fault.SHARED_BOUNDS, size)}
  %pointer = getelementptr i8, ptr %shared, i64 %address
  %several.stamp = or i32 %epoch, {SEVERAL}
  {spread("barrier", "%barrier_epoch")}
  {spread("warp", "%warp_epoch")}
  {spread("several", "%several.stamp")}
  %write.at = getelementptr i32, ptr %writers, i64 %address
  %read.at = getelementptr i32, ptr %readers, i64 %address
  %write = load {stamps}, ptr %write.at, align 4
  %read = load {stamps}, ptr %read.at, align 4
  {shortcut if access == Access.READ else ""}
  %atomics.stamp = or i32 %epoch, {ATOMICS}
  {spread("me", "%stamp")}
  {spread("now", "%epoch")}
  {spread("atomics", "%atomics.stamp")}
  %written = icmp ne {stamps} %write, zeroinitializer
  {settled("write")}
  {settled("read")}
  %writer = and {stamps} %write, splat (i32 {EPOCH - 1})
  %write.atomic = icmp eq {stamps} %writer, splat (i32 {ATOMICS})
  %atomic.settled = or {flags} %write.settled, %write.atomic
  %atomic.ready = and {flags} %atomic.settled, %written
  %allowed = {allowed}
  %bits = bitcast {flags} %allowed to i{size}
  %all = icmp eq i{size} %bits, -1
  br i1 %all, label %pass, label %refuse
refuse:
  call void @fault(ptr %state, i32 {Fault.HAZARD}, i64 %address, i32 %site, i32 {size})
  unreachable
pass:
  {record}
  ret ptr %pointer"""


def _generic(access: Access, size: int) -> str:
    windows = "".join(
        f"""%{space}.offset = sub i64 %address, {start}
  %{space}.distance = add i64 %{space}.offset, {1 << 32}
  %{space}.near = icmp ult i64 %{space}.distance, {1 << 33}
  br i1 %{space}.near, label %{space}, label %{space}.not
{space}:
  %{space}.pointer = tail call ptr @{name(space, access, size)}(ptr %state, i64 %{space}.offset, i32 %site) noinline
  ret ptr %{space}.pointer
{space}.not:
  """
        for space, start in memory.WINDOWS.items()
    )
    return f"""{windows}%pointer = tail call ptr @{name("global", access, size)}(ptr %state, i64 %address, i32 %site)
  ret ptr %pointer"""


def source() -> str:
    bodies = {"global": _global, "shared": _shared, "local": _local, "generic": _generic}
    return _FAULT + "".join(
        f"""
define ptr @{name(space, access, size)}(ptr %state, i64 %address, i32 %site) nounwind {{
  {bodies[space](access, size)}
}}
"""
        for space in SPACES
        for access in Access
        for size in SIZES
    )
