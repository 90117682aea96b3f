"""The CPU's kernels for tree ensembles. Neither branches on a comparison, since a processor cannot predict those.

`walking` follows the paths of several trees at once, and serves every forest. `sweeping` makes all the comparisons of a
shallow tree for a vector of rows. `choosing` picks between them. Both give the very bits that the plain kernel gives.
"""
