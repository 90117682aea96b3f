"""PyTorch's exported programs to graph IR.

`archive` opens a `.pt2`. `decomposition` leaves only operators that have one of the `converters`. `importer` declares
the inputs, `guards` checks what export assumed of them, and `walk` builds each node.
"""
