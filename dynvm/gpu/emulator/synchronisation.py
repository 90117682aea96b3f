"""The instructions at which a thread waits for others."""

from dynvm.gpu.emulator.builder import Value, constant
from dynvm.gpu.emulator.errors import PtxError
from dynvm.gpu.emulator.ptx import Operand
from dynvm.gpu.emulator.state import WARP, Fault
from dynvm.gpu.emulator.thread import Thread, instruction


@instruction("bar(rier)?(.cta)?.sync(.aligned)?")
def barrier(t: Thread, number: Operand) -> None:
    if number != "0":
        raise PtxError("the emulator knows only barrier 0")
    t.stop("barrier", in_warp=False)


@instruction("membar.(cta|gl|sys)")
@instruction("fence(.sc|.acq_rel)?.(cta|gpu|sys)")
def fence(t: Thread) -> None:
    """One thread runs at a time, so its writes are in order already."""


def meet(t: Thread, what: str, mask: Operand, action: str | None = None) -> None:
    """Wait for the lanes in `mask`. If they are the whole warp, the function `action` runs once before they go on."""
    lane = t.lane()
    t.store(t.read(mask, "b32"), t.field("masks", lane))
    if action:
        t.declarations[action] = f"declare void @{action}(ptr)"
    place = t.let("ptr", f"getelementptr ptr, {t.field('actions')}, {lane}")
    t.store(Value("ptr", f"@{action}" if action else "null"), place)
    t.stop(what, in_warp=True)


@instruction("bar.warp.sync")
def warp_barrier(t: Thread, mask: Operand) -> None:
    """Only a barrier of the whole warp is taken to order its accesses to shared memory."""
    meet(t, "warp barrier", mask, action="advance")


def _exchange(t: Thread, offer: Value, mask: Operand) -> None:
    t.store(offer, t.field("offers", t.lane()))
    meet(t, "shuffle or vote", mask)


@instruction("shfl.sync.(?P<mode>idx|bfly|up|down).b32")
def shuffle(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, mask: Operand, *, mode: str) -> None:
    _exchange(t, t.read(a, "b32"), mask)
    lane, operand, limits = t.lane(), t.op("and", t.read(b, "b32"), WARP - 1), t.read(c, "b32")
    segment_bits = t.op("and", t.op("lshr", limits, 8), WARP - 1)
    first, inner_bits = t.op("and", lane, segment_bits), t.op("xor", segment_bits, WARP - 1)
    bound = t.op("or", first, t.op("and", limits, inner_bits))
    if mode == "idx":
        source = t.op("or", first, t.op("and", operand, inner_bits))
    else:
        source = t.op({"bfly": "xor", "up": "sub", "down": "add"}[mode], lane, operand)
    in_range = t.op("icmp sge" if mode == "up" else "icmp sle", source, bound)
    source = t.select(in_range, source, lane)
    t.fault(Fault.ABSENT_LANE, source, unless=t.resize(t.op("lshr", t.load("i32", t.field("group")), source), 1))
    value, flag = d if isinstance(d, tuple) else (d, "_")
    t.write(value, t.load("i32", t.field("exchanged", source)))
    t.write(flag, in_range)


@instruction("vote.sync.(?P<mode>ballot).b32")
@instruction("vote.sync.(?P<mode>all|any|uni).pred")
def vote(t: Thread, d: Operand, a: Operand, mask: Operand, *, mode: str) -> None:
    _exchange(t, t.resize(t.read(a, "pred"), 32), mask)
    ballot = t.load("i32", t.field("ballot"))
    every, some = t.op("icmp eq", ballot, t.load("i32", t.field("group"))), t.op("icmp ne", ballot, 0)
    t.write(d, {"ballot": ballot, "all": every, "any": some, "uni": t.select(some, every, constant("i1", 1))}[mode])
