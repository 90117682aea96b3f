"""Shape functions that several operators share."""

from dynvm.hybrid.script import script
from dynvm.ir.sizes import Shape, Size, broadcast, broadcastable


def _distinct(shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
    """Most operands are scalars, or have the same shape as another, and then there is nothing to work out."""
    return tuple(dict.fromkeys(shape for shape in shapes if shape))


@script
def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. Two unknown sizes may be equal, or either may be 1."""
    distinct = _distinct(shapes)
    result: Shape = distinct[0] if distinct else ()
    for shape in distinct[1:]:
        rank = max(len(result), len(shape))
        pairs = tuple(zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape))
        for a, b in pairs:
            assert broadcastable(a, b), (
                f"shapes {result} and {shape} cannot be broadcast: {a} versus {b}"
                "\n  hint: on each axis, counted from the last, the sizes must be equal or one of them 1"
            )
        result = tuple(broadcast(a, b) for a, b in pairs)
    return result


@script
def matmul_shape(a: Shape, b: Shape) -> Shape:
    """For stacks of matrices of shapes `a` and `b`."""
    assert a[-1] == b[-2], f"cannot multiply {a} by {b}: the inner sizes are {a[-1]} and {b[-2]}"
    return broadcast_shapes(a[:-2], b[:-2]) + (a[-2], b[-1])


@script
def with_axis(shape: Shape, axis: int, size: Size) -> Shape:
    return shape[:axis] + (size,) + shape[axis + 1 :]


@script
def slice_span(size: Size, start: Size, stop: Size, step: Size) -> tuple[Size, Size]:
    """The first position and the length of a slice. Limits count from the end if negative, and are clamped."""
    assert step != 0, "the step of a slice cannot be 0"
    start = start + size if start < 0 else start
    stop = stop + size if stop < 0 else stop
    if step > 0:
        start = min(max(start, 0), size)
        return start, (max(min(stop, size) - start, 0) + step - 1) // step
    start = min(max(start, 0), size - 1)
    return start, (max(start - max(stop, -1), 0) - step - 1) // -step
