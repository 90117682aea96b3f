"""Attention on CUDA, with no matrix of scores in memory.

`choosing` gives the operator its kernels. Many queries go through `tiled`, whose two products are in `products`.
A few queries, as in decoding, would leave most of the device idle there, so `split` shares out their keys.
"""
