"""The CPU's products with block-quantised weights.

`panels` says how the weights are stored, and `kernel` how the work is shared out. `floats` and `integers` are the two
ways to multiply, between which `choosing` decides.
"""
