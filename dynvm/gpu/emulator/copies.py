"""Asynchronous copies from global to shared memory.

The bytes move at once, but are stamped as in flight, so that any access to them faults. The wait that covers them
makes them a plain write by the waiting thread, which the others may read only after a barrier.

A thread keeps two numbers: the address of its latest copy in flight, or 0, and how many groups it has committed.
`State.copies` has a 32-bit word for each byte of shared memory. At the address of a copy are the address of that
thread's previous one, the size, and the group. No two copies in flight overlap, so the list never runs out of room.
"""

from dynvm.gpu.emulator.builder import Value, constant
from dynvm.gpu.emulator.checks import IN_FLIGHT
from dynvm.gpu.emulator.errors import PtxError
from dynvm.gpu.emulator.movement import PREFETCH
from dynvm.gpu.emulator.ptx import Operand, literal
from dynvm.gpu.emulator.state import Access, Fault, fields
from dynvm.gpu.emulator.thread import STATE, Thread, instruction

_STAMP = """
define internal void @stamp(ptr %writers, i32 %address, i32 %size, i32 %stamp) {
start:
  %first = getelementptr i32, ptr %writers, i32 %address
  br label %each
each:
  %i = phi i32 [0, %start], [%next, %each]
  %at = getelementptr i32, ptr %first, i32 %i
  store i32 %stamp, ptr %at
  %next = add i32 %i, 1
  %more = icmp ult i32 %next, %size
  br i1 %more, label %each, label %done
done:
  ret void
}
"""

_BEGIN = f"""{_STAMP}
define void @begin_copy(ptr %state, ptr %latest.at, i32 %address, i32 %size) {{
  {fields("writers", "copies")}
  call void @stamp(ptr %writers, i32 %address, i32 %size, i32 {IN_FLIGHT})
  %committed.at = getelementptr i32, ptr %latest.at, i32 1
  %latest = load i32, ptr %latest.at
  %committed = load i32, ptr %committed.at
  %previous.at = getelementptr i32, ptr %copies, i32 %address
  %size.at = getelementptr i32, ptr %previous.at, i32 1
  %group.at = getelementptr i32, ptr %previous.at, i32 2
  store i32 %latest, ptr %previous.at
  store i32 %size, ptr %size.at
  store i32 %committed, ptr %group.at
  store i32 %address, ptr %latest.at
  ret void
}}
"""

# Takes out of the list every copy but those of the latest `%spared` groups, and those not yet committed.
_FINISH = f"""{_STAMP}
define void @finish_copies(ptr %state, ptr %latest.at, i32 %spared) {{
start:
  {fields("writers", "copies", "stamp")}
  %committed.at = getelementptr i32, ptr %latest.at, i32 1
  %committed = load i32, ptr %committed.at
  br label %follow
follow:
  %link = phi ptr [%latest.at, %start], [%previous.at, %inspect], [%link, %finish]
  %address = load i32, ptr %link
  %ended = icmp eq i32 %address, 0
  br i1 %ended, label %done, label %inspect
inspect:
  %previous.at = getelementptr i32, ptr %copies, i32 %address
  %size.at = getelementptr i32, ptr %previous.at, i32 1
  %group.at = getelementptr i32, ptr %previous.at, i32 2
  %group = load i32, ptr %group.at
  %age = sub i32 %committed, %group
  %due = icmp ugt i32 %age, %spared
  br i1 %due, label %finish, label %follow
finish:
  %size = load i32, ptr %size.at
  call void @stamp(ptr %writers, i32 %address, i32 %size, i32 %stamp)
  %previous = load i32, ptr %previous.at
  store i32 %previous, ptr %link
  br label %follow
done:
  ret void
}}
"""


def _own_list(t: Thread) -> Value:
    if t.copies is None:
        t.copies = Value("ptr", "%own.copies")
        t.keep(t.copies, 8)
    return t.copies


def _source_size(t: Thread, size: int, operand: Operand | None = None) -> Value:
    """The last operand is how many bytes to read, or else a predicate that says to read none."""
    if operand is None:
        return constant("i32", size)
    if isinstance(operand, str) and t.scope.function.registers.get(operand.lstrip("!")) == "pred":
        return t.select(t.read(operand, "pred"), 0, constant("i32", size))
    length = t.read(operand, "u32")
    t.fault(Fault.LONG_SOURCE, length, unless=t.op("icmp ule", length, size), size=size)
    return length


@instruction(f"cp.async.(?P<caching>ca|cg).shared.global{PREFETCH}", since=80)
def copy(t: Thread, to: Operand, source: Operand, amount: str, *rest: Operand, caching: str) -> None:
    """Zeros fill what the source does not. A source of no bytes may be anywhere."""
    size = literal(amount, "u32")
    if size not in ((16,) if caching == "cg" else (4, 8, 16)):
        raise PtxError(f"it cannot copy {size} bytes")
    address, length = t.address(to), t.resize(_source_size(t, size, *rest), 64)
    place = t.checked(address, "shared", Access.WRITE, size, t.site(Access.WRITE, size))
    t.store(constant(f"i{8 * size}", 0), place)
    with t.only_if(t.op("icmp ne", length, 0)):
        start, last = t.address(source), t.op("sub", length, 1)
        t.fault(Fault.MISALIGNED, start, unless=t.op("icmp eq", t.op("and", start, size - 1), 0), size=size)
        # An allocation is aligned too, so if the last byte is in it then all are.
        end = t.checked(t.op("add", start, last), "global", Access.READ, 1, t.site(Access.READ, size))
        first = t.offset(end, t.op("mul", last, -1))
        t.call("void", "llvm.memcpy.p0.p0.i64", place, first, length, constant("i1", 0))
    t.helpers["begin_copy"] = _BEGIN
    t.call("void", "begin_copy", STATE, _own_list(t), t.resize(address, 32), constant("i32", size))


@instruction("cp.async.commit_group", since=80)
def commit(t: Thread) -> None:
    committed = t.offset(_own_list(t), 4)
    t.store(t.op("add", t.load("i32", committed), 1), committed)


@instruction("cp.async.wait_group", since=80)
def wait(t: Thread, spared: str) -> None:
    t.helpers["finish_copies"] = _FINISH
    t.call("void", "finish_copies", STATE, _own_list(t), constant("i32", literal(spared, "u32")))


@instruction("cp.async.wait_all", since=80)
def wait_for_all(t: Thread) -> None:
    commit(t)
    wait(t, "0")
