"""Convolution of stride 1 by Winograd's minimal filtering, in one or two dimensions, with channels last.

Along an axis, `m` outputs of a window of `r` taps are a polynomial product, found from its values at `m + r - 1`
*points*. So a *patch* of the image and the filters are transformed, multiplied point by point, which over the channels
is a matrix product, and transformed back. That takes up to four times fewer multiplications.

Its rounding errors are relative to the whole patch, and not to an output's own window. So it serves only the filters
and the patches that `evenness` passes. The kernel multiplies the windows of any other patch directly.

`transforms` has the algebra, `patches` the geometry, `kernel` the operator, and `choosing` the cost model.
"""
