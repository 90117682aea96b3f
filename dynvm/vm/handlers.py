"""What each opcode does. A handler takes the call and its row's operands; a list is its length, then its items."""

from collections.abc import Callable
from typing import TypeAlias

from dynvm.bytecode import opcodes
from dynvm.hybrid.intrinsics import allocate, cast
from dynvm.hybrid.native import atomic_add, field_address, pointer_into, product_overflows, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir import dtypes
from dynvm.ir.dtypes import int64, pointer_to, uint64
from dynvm.ir.sizes import MAX_VALUE
from dynvm.ir.structs import Int32, Pointer, size_of
from dynvm.vm.frames import holds, sound
from dynvm.vm.objects import fail, fail_with, new_storage, new_tensor, on_stack, put, shared
from dynvm.vm.state import (
    CHECK_FAILED,
    OVERFLOWED,
    TENSOR,
    Execution,
    Pool,
    Product,
    Storage,
    TensorObject,
)
from dynvm.vm.stopping import must_stop

Operands: TypeAlias = Pointer[Int32]
HANDLERS: dict[opcodes.Opcode, Callable[..., None]] = {}
_JUMPS_PER_POLL = 16
_SCRAMBLE = 0x2545F4914F6CDD1D  # odd, so that keys never repeat, and large, so that they lie far apart
_READABLE = tuple(dtype for dtype in dtypes.ALL if not dtype.is_float)


def handles(row: opcodes.Opcode) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda handler: HANDLERS.setdefault(row, script(handler))


@script
def storage_in(call: Execution, register: int) -> Storage:
    return reinterpret(Storage, call.s[register])


@script
def tensor_in(call: Execution, register: int) -> TensorObject:
    return reinterpret(TensorObject, call.s[register])


@script
def collect(call: Execution, registers: Operands, values: Pointer[int]) -> None:
    for position in range(registers[0]):
        values[position] = call.r[registers[position + 1]]


@handles(opcodes.MOVE)
def move(call: Execution, out: int, a: int) -> None:
    call.r[out] = call.r[a]


@handles(opcodes.ADD)
def add(call: Execution, out: int, a: int, b: int) -> None:
    x, y = call.r[a], call.r[b]
    call.r[out] = total = x + y
    if (total ^ x) & (total ^ y) < 0:
        fail_with(call, OVERFLOWED)


@handles(opcodes.MULTIPLY)
def multiply(call: Execution, out: int, a: int, b: int) -> None:
    x, y = call.r[a], call.r[b]
    call.r[out] = x * y
    if product_overflows(x, y):
        fail_with(call, OVERFLOWED)


@handles(opcodes.DIVIDE)
def divide(call: Execution, out: int, a: int, b: int) -> None:
    call.r[out] = call.r[a] // call.r[b]


@handles(opcodes.MIN)
def least(call: Execution, out: int, a: int, b: int) -> None:
    call.r[out] = min(call.r[a], call.r[b])


@handles(opcodes.MAX)
def greatest(call: Execution, out: int, a: int, b: int) -> None:
    call.r[out] = max(call.r[a], call.r[b])


@handles(opcodes.EQUAL)
def equal(call: Execution, out: int, a: int, b: int) -> None:
    call.r[out] = call.r[a] == call.r[b]


@handles(opcodes.LESS_EQUAL)
def less_equal(call: Execution, out: int, a: int, b: int) -> None:
    call.r[out] = call.r[a] <= call.r[b]


@handles(opcodes.SELECT)
def select(call: Execution, out: int, condition: int, a: int, b: int) -> None:
    call.r[out] = call.r[a if call.r[condition] else b]


@handles(opcodes.DRAW)
def draw(call: Execution, out: int, seeded: int) -> None:
    count = atomic_add(field_address(call.machine, "keys_drawn"), 1)
    call.r[out] = (count + (0 if seeded else call.machine.entropy)) * _SCRAMBLE & MAX_VALUE - 1


@handles(opcodes.SETTING)
def setting(call: Execution, out: int, which: int) -> None:
    call.r[out] = call.machine.settings[which]


@handles(opcodes.JUMP)
def jump(call: Execution, target: int) -> None:
    call.pc = target
    count_jump(call)


@script
def count_jump(call: Execution) -> None:
    call.jumps += 1
    if call.jumps >= _JUMPS_PER_POLL:
        call.jumps = 0
        must_stop(call)


@handles(opcodes.JUMP_UNLESS)
def jump_unless(call: Execution, condition: int, target: int) -> None:
    if not call.r[condition]:
        call.pc = target


@handles(opcodes.CHECK)
def check(call: Execution, condition: int, message: int, values: Operands) -> None:
    if not call.r[condition]:
        collect(call, values, call.outcome.values)
        fail(call, CHECK_FAILED, message, call.outcome.values, values[0])


@script
def pool_for_site(call: Execution) -> Pool:
    return call.outputs if call.machine.escapes[call.outcome.pc] else call.working


@handles(opcodes.ALLOCATE)
def allocate_storage(call: Execution, out: int, size: int) -> None:
    put(call, out, new_storage(call, pool_for_site(call), call.r[size]))


@handles(opcodes.SHARE)
def share(call: Execution, out: int, source: int) -> None:
    put(call, out, shared(call.s[source]))


@handles(opcodes.RELEASE)
def release(call: Execution, target: int) -> None:
    put(call, target, 0)


@handles(opcodes.COPY)
def copy(call: Execution, target: int, at: int, source: int, start: int, size: int) -> None:
    device = call.machine.device
    device.copy(call, storage_in(call, target), call.r[at], storage_in(call, source), call.r[start], call.r[size])


@handles(opcodes.READ)
def read(call: Execution, out: int, source: int, at: int, dtype: int) -> None:
    device, word = call.machine.device, pointer_into(allocate((1,), int64))
    here = on_stack(call, word)
    for kind in _READABLE:
        if dtype == kind.code:
            device.copy(call, here, 0, storage_in(call, source), call.r[at], kind.itemsize)
            value = cast(word, pointer_to(kind))[0]
            value = cast(min(value, MAX_VALUE) if kind is uint64 else value, int64)
            call.r[out] = max(-MAX_VALUE, min(value, MAX_VALUE))


@handles(opcodes.RESERVE)
def reserve(call: Execution, target: int, kept: int, size: int) -> None:
    device, old = call.machine.device, storage_in(call, target)
    if call.r[size] > old.size:
        larger = new_storage(call, call.working, max(call.r[size], 2 * old.size))
        if larger:
            device.copy(call, larger, 0, old, 0, call.r[kept])
        put(call, target, larger)


@handles(opcodes.BRING)
def bring(call: Execution, out: int, at: int, source: int, start: int, size: int, to_device: int) -> None:
    machine, found = call.machine, storage_in(call, source)
    wanted = machine.device if to_device else machine.host
    if found.device == wanted:
        found.references += 1
        call.r[at] = call.r[start]
        put(call, out, found)
    else:
        copied = new_storage(call, call.working if to_device else reinterpret(Pool, machine.host), call.r[size])
        if copied:
            machine.device.copy(call, copied, 0, found, call.r[start], call.r[size])
        call.r[at] = 0
        put(call, out, copied)


@handles(opcodes.MAKE_TENSOR)
def make_tensor(call: Execution, out: int, source: int, at: int, dtype: int, shape: Operands) -> None:
    tensor = new_tensor(call, storage_in(call, source), call.r[at], dtype, shape[0])
    if tensor:
        collect(call, shape, tensor.shape)
    put(call, out, tensor)


@handles(opcodes.LOCATE)
def locate(call: Execution, out: int, at: int, tensor: int) -> None:
    if holds(call, tensor, TENSOR):
        found = tensor_in(call, tensor)
        call.r[at] = found.offset
        put(call, out, shared(found.storage))


@handles(opcodes.SIZE)
def size(call: Execution, out: int, tensor: int, axis: int) -> None:
    if holds(call, tensor, TENSOR):
        found = tensor_in(call, tensor)
        call.r[out] = found.shape[axis] if axis < found.rank else 0


@handles(opcodes.RANK)
def rank(call: Execution, out: int, tensor: int) -> None:
    if holds(call, tensor, TENSOR):
        call.r[out] = tensor_in(call, tensor).rank


@handles(opcodes.INVOKE)
def invoke(call: Execution, kernel: int, buffers: Operands, sizes: Operands) -> None:
    machine, arguments = call.machine, call.arguments
    for position in range(0, 2 * buffers[0], 2):
        arguments[position] = storage_in(call, buffers[position + 1]).handle
        arguments[position + 1] = call.r[buffers[position + 2]]
    collect(call, sizes, arguments + 2 * buffers[0])
    machine.device.launch(call, machine.kernels[kernel], arguments)
    must_stop(call)


@handles(opcodes.MATMUL)
def matmul(call: Execution, buffers: Operands, dtype: int, transposed: int, sizes: Operands) -> None:
    words = pointer_into(allocate((size_of(Product) // 8,), int64))
    product: Product = reinterpret(Product, words)
    for position in range(3):
        words[position] = storage_in(call, buffers[2 * position + 1]).handle + call.r[buffers[2 * position + 2]]
    product.dtype, product.transposed = dtype, transposed
    collect(call, sizes, field_address(product, "matrices"))
    if sound(call, call.machine.settings[opcodes.HAS_BLAS] != 0):
        call.machine.device.multiply(call, product)
