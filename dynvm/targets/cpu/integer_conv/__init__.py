"""The CPU's kernels for `ByteConv`. Each gives the exact int32 sums, so the choice among them never shows in a result.

`direct` multiplies copies of the windows by the filters, and `indirect` the windows where they lie. `winograd` needs
fewer multiplications for windows of 3 by 3, and `depthwise` is for one filter to a channel. `choosing` picks the kernel
and lays out its weights.
"""
