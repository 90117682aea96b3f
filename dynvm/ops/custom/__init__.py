"""Operators that users define.

A call evaluates the user's methods on the spot, into loop IR over the sizes of that call. The primitives that it adds
to the graph hold this IR and are compared by it, so no name, attribute or captured variable can be confused with
another, and nothing that happens to them later matters.
"""
