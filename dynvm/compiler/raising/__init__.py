"""Raises spelled-out attention, normalisations and GELU to the big operators of `dynvm.ops`, for every target.

`canonical` first gives each exact equivalent one form. The spellings that round differently are told apart by
`matching`, on which the patterns in `attention`, `normalisation` and `gelu` are built. `patterns` is the pass.

Quantised graphs have passes of their own, in `levels` and `quantised`.
"""
