"""Stores in 16 bits the float32 weights that lose nothing by it.

Many models are trained or published in float16 or bfloat16, and widened when they are exported. A product of a few rows
takes as long as reading its weights, so it is then twice as fast, and every bit of its result stays the same.
"""

import functools

import numpy as np

from dynvm.compiler.passes.folding import foldable_nodes
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Caches, Processor
from dynvm.ir.dtypes import DType, bfloat16, float16, float32
from dynvm.ir.graph import Array, Constant, Function, Node, Value, all_nodes, applies, rewrite_nodes
from dynvm.ops.indexing import Take
from dynvm.ops.narrow import Conversion, Decode
from dynvm.ops.primitive import Primitive
from dynvm.system import mappings
from dynvm.targets.cpu.blocking import panels_stay_in_cache
from dynvm.targets.cpu.grouped_matmul import PackedGroupedMatMul
from dynvm.targets.cpu.matmul import PackedMatMul

# So many elements are converted at a time. They stay in the cache, and most weights are turned down by their first.
_ELEMENTS_AT_ONCE = 1 << 14


def narrow_exact_weights(function: Function, machine: Processor) -> Function:
    """Each such weight becomes the `Decode` of a narrow one, which `keep_weights_narrow` then keeps so."""
    candidates = _streamed_weights(function, machine.caches)
    # With bfloat16 first, the weights of one model take one dtype, and can still be joined.
    dtypes = (bfloat16, float16) if machine.converts_float16 else (bfloat16,)

    @functools.cache
    def narrowed(array: Array) -> Array | None:
        attempts = (_convert_exactly(array.data, dtype) for dtype in dtypes)
        narrow = next((Array(data) for data in attempts if data is not None), None)
        mappings.release(array.data)
        return narrow

    def rewrite(node: Node) -> list[Node]:
        if not applies(node, Constant) or node.outputs[0] not in candidates:
            return [node]
        narrow = narrowed(node.op.array)
        if narrow is None:
            return [node]
        nodes = Replacement(node)
        stored = nodes.define(Value(narrow.type, node.outputs[0].name), Constant(narrow))
        return nodes.finish(Decode(stored.dtype), stored)

    return rewrite_nodes(function, rewrite) if candidates else function


def _streamed_weights(function: Function, caches: Caches) -> set[Value]:
    """The float32 values whose elements end up in panels or tables that are too large for the cache.

    Panels that stay in the cache are quicker to multiply as they are. A table may be tied to a product's panels.
    """
    streamed = set()
    for node in all_nodes(function.body):
        if applies(node, PackedGroupedMatMul) or (applies(node, PackedMatMul) and node.op.block_rows is not None):
            streamed.add(node.inputs[1])
        elif applies(node, Take):
            table = node.inputs[0]
            if isinstance(table.size, int) and not panels_stay_in_cache(table.size * float32.itemsize, caches):
                streamed.add(table)
    for node in reversed(foldable_nodes(function)):
        only_moves = applies(node, Primitive) and node.op.takes_narrow and not isinstance(node.op, Conversion)
        if only_moves and not streamed.isdisjoint(node.outputs):
            streamed.update(node.inputs)
    return {value for value in streamed if value.dtype is float32}


def _convert_exactly(wide: np.ndarray, dtype: DType) -> np.ndarray | None:
    """The array as `dtype`, or None if widening that would not give back the same bits."""
    elements = wide.reshape(-1)
    parts = [slice(start, start + _ELEMENTS_AT_ONCE) for start in range(0, len(elements), _ELEMENTS_AT_ONCE)]
    # A bfloat16 is the upper half of a float32. Looking at the other half first saves a slow import of its dtype.
    if dtype is bfloat16 and any(elements[part].view(np.uint16)[::2].any() for part in parts):
        return None
    narrow = np.empty(elements.shape, dtype.numpy)
    for part in parts:
        with np.errstate(all="ignore"):
            narrow[part] = elements[part]
        if narrow[part].astype(np.float32).tobytes() != elements[part].tobytes():
            return None
    return narrow.reshape(wide.shape)
