"""The geometry of a window that slides along one axis, for convolution and pooling."""

from dynvm.hybrid.script import script
from dynvm.ir.sizes import Size


@script
def window_count(
    size: Size, window: Size, stride: int, dilation: int, before: Size, after: Size, ceil: bool = False
) -> Size:
    """How many places the window takes. With `ceil` the last may overhang, if it starts before the end padding."""
    reach, padded = dilation * (window - 1) + 1, size + before + after
    assert padded + (stride - 1 if ceil else 0) >= reach, (
        f"a window that spans {reach} does not fit an axis of size {size}, padded to {padded}"
    )
    if not ceil:
        return (padded - reach) // stride + 1
    return min((padded - reach + stride - 1) // stride + 1, (size + before + stride - 1) // stride)


@script
def lenient_window_count(
    size: Size, window: Size, stride: int, dilation: int, before: Size, after: Size, ceil: bool
) -> Size:
    """`window_count`, for an axis that may be shorter than the window, as ONNX Runtime's pooling allows.

    If less than a stride is missing, the window takes one place and overhangs. If less than two are, it takes none.
    """
    reach, padded = dilation * (window - 1) + 1, size + before + after
    assert size >= max(reach - before - after - 2 * stride + 1, 1), (
        f"a window that spans {reach} does not fit an axis of size {size}, padded to {padded}"
    )
    if stride == 1:
        return padded - reach + 1
    if ceil:
        return min((padded - reach + stride - 1) // stride + 1, (size + before + stride - 1) // stride)
    return max(padded - reach, 0) // stride + int(padded + stride > reach)


@script
def same_padding(size: Size, window: Size, stride: int, dilation: int, upper: bool) -> tuple[Size, Size]:
    """The padding before and after that gives `ceil(size / stride)` places. An odd one out goes after if `upper`."""
    reach = dilation * (window - 1) + 1
    total = max(((size + stride - 1) // stride - 1) * stride + reach - size, 0)
    return (total // 2, total - total // 2) if upper else (total - total // 2, total // 2)


def transposed_extent(size: Size, window: Size, stride: int, dilation: int = 1, extra: int = 0) -> Size:
    """How long an axis is on which the window takes `size` places, with `extra` elements left over."""
    return stride * (size - 1) + dilation * (window - 1) + 1 + extra
