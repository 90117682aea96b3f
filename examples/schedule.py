"""A convolution and a relu, scheduled by hand. The loops are printed before and after, and both give NumPy's result."""

import numpy as np

from dynvm import kernels as dk
from dynvm import lang as dv

height, width = dv.dim("height", min=3), dv.dim("width", min=3)
image = dk.placeholder((1, 3, height, width), name="image")
weights = dk.placeholder((8, 3, 3, 3), name="weights")
conv = dv.conv2d(image, weights)
relu = dv.relu(conv)
args = [image, weights, relu]


def by_hand():
    """One kernel. Each thread takes whole rows, and sums tiles of 4 filters by 16 columns that stay in its cache."""
    s = dk.Schedule(relu)
    _, filter_, row, column = s[relu].axes
    filter_tile, filter_in = s[relu].split(filter_, 4)
    column_tile, column_in = s[relu].split(column, 16)
    s[relu].reorder(row, column_tile, filter_tile, filter_in, column_in)
    s[relu].parallel(row)
    s[relu].vectorize(column_in)

    s[conv].compute_at(filter_tile)
    _, filter_, row, column = s[conv].axes
    s[conv].reorder(*s[conv].reduce_axes, filter_, column)
    s[conv].unroll(filter_)
    s[conv].vectorize(column)
    return s


def expected(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    return np.maximum(np.einsum("nchwij,fcij->nfhw", windows, w), 0)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for title, schedule in ("Before", dk.Schedule(relu)), ("After", by_hand()):
        print(f"# {title}\n{dk.lower(schedule, args)}\n")
        kernel = dk.build(schedule, args)
        for rows, columns in (34, 34), (3, 3), (11, 53):
            x, w = rng.standard_normal((1, 3, rows, columns), np.float32), rng.standard_normal((8, 3, 3, 3), np.float32)
            out = np.empty((1, 8, rows - 2, columns - 2), np.float32)
            kernel(x, w, out)
            np.testing.assert_allclose(out, expected(x, w), atol=1e-4)
            print(f"{rows} x {columns}: as NumPy finds")
        print()
