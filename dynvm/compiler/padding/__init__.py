"""Skips the padding in a batch of sequences, where it can reach no result.

`demand` finds the nodes of which only some tokens are needed. `bounds` proves that the other tokens would have had
no effect, `spans` decides at run time which tokens to keep, and `packing` rewrites the graph to compute only those.
"""
