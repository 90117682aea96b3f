"""Operators that users define.

A call evaluates the user's methods on the spot, into loop IR over the sizes of that call: a `Compute` for each output
of a formula, or a `LoopKernel`. Those are compared by their IR, so no name, attribute or captured variable can be
confused with another, and nothing that happens to them later matters. From there on they are operators like any other.
"""
