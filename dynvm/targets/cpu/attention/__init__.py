"""Attention on the CPU in one kernel, with no matrix of scores in memory.

The kernel reads keys and values where they lie, through any view, and chooses between two algorithms as it runs:
`panels` for many queries, which is bound by arithmetic, and `chunks` for a few, which is bound by memory. `scoring`
holds what the two share, and `choosing` puts the kernel in the graph.
"""
