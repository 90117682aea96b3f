"""What a launch's accesses to memory would cost on a GPU, where the lanes of a warp make each access together.

Here threads run one after another, so each lane's n-th execution of an instruction is put into the n-th *row* of that
instruction, and the rows are costed in batches. The numbering starts afresh at each *turn*: whenever the whole warp
sets out from a barrier or an exchange. Within a turn, a lane that skips an access in one round of a loop and makes it
in a later one is put with the wrong round, which tends to overstate the cost.

Caches are not modelled, nor is local memory.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64, c_uint64

import attrs
import numpy as np

from dynvm.gpu.emulator import checks, memory
from dynvm.gpu.emulator.state import WARP, Access, Fault, Site, fields

_SECTOR = 32  # bytes
_BANKS, _BANK_WIDTH = 32, 4
_BATCH = 2048  # rows: enough to hide the cost of a call to NumPy, and few enough to stay in the cache


@attrs.frozen
class Traffic:
    """Sums over the accesses of warps."""

    sectors: int = 0  # of 32 bytes, touched in global memory
    least_sectors: int = 0  # that could have held the distinct bytes of each access
    wavefronts: int = 0  # passes through shared memory
    bank_conflicts: int = 0  # the passes that were needed only because lanes wanted different words of one bank

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(a + b for a, b in zip(attrs.astuple(self), attrs.astuple(other))))


# A row has a generic address for each lane, or 0, and the index of the site's next row, or 0. A cursor has the row that
# each lane of a site used last, the turn that they date from, and the site's first row. Row 0 stands for none.
_ROW = np.dtype([("addresses", np.int64, WARP), ("site", np.int64), ("next", np.int64)])
_CURSOR = np.dtype([("rows", np.int64, WARP), ("turn", np.int64), ("first", np.int64)])
_RECORD = f"{{[{WARP} x i64], i64, i64}}"  # either of them

_Request = ctypes.CFUNCTYPE(None)


class _Log(ctypes.Structure):
    _fields_ = (
        ("rows", c_uint64),
        ("cursors", c_uint64),
        ("used", c_int64),
        ("capacity", c_int64),
        ("turn", c_int64),  # that of the latest row
        ("drain", _Request),  # costs the rows and forgets them, between turns
        ("grow", _Request),  # makes room within a turn
    )


def _log_fields() -> str:
    places = (
        f"%log.{name}.at = getelementptr i8, ptr %log, i64 {getattr(_Log, name).offset}" for name, *_ in _Log._fields_
    )
    return "\n  ".join(places)


# An exception cannot pass through this code, so it looks at the log to see whether a request was met.
_RECORDING = f"""{checks.DECLARE_FAULT}

define internal i64 @new_row(ptr %state, i64 %site) {{
start:
  {fields("log", "turn")}
  {_log_fields()}
  %used = load i64, ptr %log.used.at
  %capacity = load i64, ptr %log.capacity.at
  %last.turn = load i64, ptr %log.turn.at
  store i64 %turn, ptr %log.turn.at
  %between = icmp ne i64 %last.turn, %turn
  %enough = icmp sge i64 %used, {_BATCH}
  %drains = and i1 %between, %enough
  %full = icmp eq i64 %used, %capacity
  %asks = or i1 %drains, %full
  br i1 %asks, label %ask, label %take
ask:
  %request.at = select i1 %drains, ptr %log.drain.at, ptr %log.grow.at
  %request = load ptr, ptr %request.at
  call void %request()
  %now.used = load i64, ptr %log.used.at
  %now.capacity = load i64, ptr %log.capacity.at
  %drained = icmp slt i64 %now.used, %used
  %grown = icmp sgt i64 %now.capacity, %capacity
  %met = or i1 %drained, %grown
  br i1 %met, label %take, label %unmet
unmet:
  call void @fault(ptr %state, i32 {Fault.UNCOUNTED}, i64 0, i32 0, i32 0)
  unreachable
take:
  %index = load i64, ptr %log.used.at
  %more = add i64 %index, 1
  store i64 %more, ptr %log.used.at
  %rows = load ptr, ptr %log.rows.at
  %row = getelementptr {_RECORD}, ptr %rows, i64 %index
  %site.at = getelementptr {_RECORD}, ptr %row, i64 0, i32 1
  call void @llvm.memset.p0.i64(ptr %row, i8 0, i64 {_ROW.itemsize}, i1 false)
  store i64 %site, ptr %site.at
  ret i64 %index
}}

define internal void @record(ptr %state, i64 %address, i32 %number) {{
start:
  {fields("log", "turn", "thread")}
  {_log_fields()}
  %site = zext i32 %number to i64
  %lane = and i32 %thread, {WARP - 1}
  %cursors = load ptr, ptr %log.cursors.at
  %cursor = getelementptr {_RECORD}, ptr %cursors, i64 %site
  %last.at = getelementptr i64, ptr %cursor, i32 %lane
  %dated.at = getelementptr {_RECORD}, ptr %cursor, i64 0, i32 1
  %first.at = getelementptr {_RECORD}, ptr %cursor, i64 0, i32 2
  %dated = load i64, ptr %dated.at
  %stale = icmp ne i64 %dated, %turn
  br i1 %stale, label %restart, label %follow
restart:
  call void @llvm.memset.p0.i64(ptr %cursor, i8 0, i64 {_CURSOR.itemsize}, i1 false)
  store i64 %turn, ptr %dated.at
  %first = call i64 @new_row(ptr %state, i64 %site)
  store i64 %first, ptr %first.at
  br label %write
follow:
  %last = load i64, ptr %last.at
  %rows = load ptr, ptr %log.rows.at
  %next.at = getelementptr {_RECORD}, ptr %rows, i64 %last, i32 2
  %is.first = icmp eq i64 %last, 0
  %link = select i1 %is.first, ptr %first.at, ptr %next.at
  %next = load i64, ptr %link
  %leads = icmp eq i64 %next, 0
  br i1 %leads, label %extend, label %write
extend:
  %added = call i64 @new_row(ptr %state, i64 %site)
  %moved.rows = load ptr, ptr %log.rows.at
  %moved.next.at = getelementptr {_RECORD}, ptr %moved.rows, i64 %last, i32 2
  store i64 %added, ptr %moved.next.at
  br label %write
write:
  %index = phi i64 [%first, %restart], [%next, %follow], [%added, %extend]
  store i64 %index, ptr %last.at
  %final.rows = load ptr, ptr %log.rows.at
  %address.at = getelementptr {_RECORD}, ptr %final.rows, i64 %index, i32 0, i32 %lane
  store i64 %address, ptr %address.at
  ret void
}}
"""

# The checks that have a counting twin, and what makes their addresses generic.
COUNTED = {
    checks.name(space, access, size): memory.WINDOWS.get(space, 0)
    for space in ("global", "shared", "generic")
    for access in Access
    for size in checks.SIZES
}


def source() -> str:
    """LLVM IR for checks of the same names that also record the access."""
    return _RECORDING + "".join(
        f"""
declare ptr @uncounted_{name}(ptr, i64, i32)

define ptr @{name}(ptr %state, i64 %address, i32 %site) {{
  %pointer = call ptr @uncounted_{name}(ptr %state, i64 %address, i32 %site)
  %generic = add i64 %address, {window}
  call void @record(ptr %state, i64 %generic, i32 %site)
  ret ptr %pointer
}}
"""
        for name, window in COUNTED.items()
    )


class Counter:
    """The log of one launch, and the cost of the rows that have left it."""

    def __init__(self, sites: Sequence[Site]) -> None:
        # Sites that differ only in their line are costed together.
        unplaced = [site._replace(line=0) for site in sites]
        self._kinds = list(dict.fromkeys(unplaced))
        self._kind_of = np.array([self._kinds.index(site) for site in unplaced])
        self._rows, self._cursors = np.empty(2 * _BATCH, _ROW), np.zeros(len(sites), _CURSOR)
        self._traffic = Traffic()
        self.log = _Log(
            rows=self._rows.ctypes.data,
            cursors=self._cursors.ctypes.data,
            used=1,
            capacity=len(self._rows),
            drain=_Request(self._drain),
            grow=_Request(self._grow),
        )

    def total(self) -> Traffic:
        """End the count."""
        self._drain()
        del self.log, self._rows  # The log refers to this object, and the rows should not wait for the collector.
        return self._traffic

    def _drain(self) -> None:
        for start in range(1, self.log.used, 2 * _BATCH):
            rows = self._rows[start : min(start + 2 * _BATCH, self.log.used)]
            kinds = self._kind_of[rows["site"]]
            for kind in np.unique(kinds):
                self._traffic += _cost(rows["addresses"][kinds == kind], self._kinds[kind])
        self.log.used = 1

    def _grow(self) -> None:
        self._rows = np.concatenate([self._rows, np.empty_like(self._rows)])
        self.log.rows = self._rows.ctypes.data
        self.log.capacity = len(self._rows)


def _cost(addresses: np.ndarray, site: Site) -> Traffic:
    """`addresses` has a row for each access of a warp. With generic addresses, its lanes may differ in their space."""
    traffic = Traffic()
    is_shared = addresses >> 32 == memory.WINDOWS["shared"] >> 32
    is_global = (addresses != 0) & ~is_shared & (addresses >> 32 != memory.WINDOWS["local"] >> 32)
    if is_global.any():
        traffic += _global_cost(np.where(is_global, addresses, -1), site.size)
    if is_shared.any():
        traffic += _shared_cost(np.where(is_shared, addresses.astype(np.int32), -1), site)
    return traffic


def _firsts(ordered: np.ndarray) -> np.ndarray:
    """Where each distinct value first appears in its sorted row. A negative one is a lane that takes no part."""
    firsts = ordered >= 0
    firsts[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    return firsts


def _global_cost(addresses: np.ndarray, size: int) -> Traffic:
    """Accesses are aligned, so two of them are the same or do not overlap, and none straddles two sectors."""
    ordered = np.sort(addresses, axis=1)
    wanted = _firsts(ordered // size).sum(axis=1) * size
    least = (wanted + _SECTOR - 1) // _SECTOR
    return Traffic(sectors=int(_firsts(ordered // _SECTOR).sum()), least_sectors=int(least.sum()))


def _shared_cost(addresses: np.ndarray, site: Site) -> Traffic:
    """A wavefront serves as many neighbouring lanes as the banks have room for: 32, or 16 or 8 in a wide access.

    It serves twice as many in a wide load whose lanes read the same in pairs, either each lane `i` with `i ^ 1` or each
    with `i ^ 2`. `ldmatrix` has no such shortcut.
    """
    width = max(site.size, _BANK_WIDTH)
    words, lanes = addresses // width, _BANKS * _BANK_WIDTH // width
    if lanes == WARP or site.access != Access.READ or site.is_matrix_row:
        return _wavefronts(words.reshape(-1, lanes), lanes, site.access)
    is_paired = np.zeros(len(words), bool)
    for distance in 1, 2:
        partners = words[:, np.arange(WARP) ^ distance]
        is_paired |= ((words == partners) | (words < 0) | (partners < 0)).all(axis=1)
    paired = _wavefronts(words[is_paired].reshape(-1, 2 * lanes), lanes, site.access)
    return paired + _wavefronts(words[~is_paired].reshape(-1, lanes), lanes, site.access)


def _wavefronts(words: np.ndarray, banks: int, access: Access) -> Traffic:
    """Each row of `words` takes a wavefront for each word in its busiest bank. Both are as wide as the access."""
    ordered = np.sort(words, axis=1)
    # Lanes that read one word share it, but each atomic update of it takes its own turn.
    served = ordered >= 0 if access == Access.ATOMIC else _firsts(ordered)
    slots = np.arange(len(words))[:, None] + (ordered & (banks - 1)) * len(words)
    busiest = np.bincount(slots[served], minlength=banks * len(words)).reshape(banks, -1).max(axis=0)
    wavefronts = int(busiest.sum())
    return Traffic(wavefronts=wavefronts, bank_conflicts=wavefronts - int(np.count_nonzero(busiest)))
