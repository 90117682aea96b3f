"""Scatters that combine, turned round so that each destination gathers its own updates.

The updates that go to one destination are its *segment*. `grouping` lists the segments, `reducing` folds them, and
`choosing` finds the scatters that gain from this. `bags` is for segments that come as offsets, and `scheduling` gives
both kinds their loops. `chaining` finds the reductions that feed one another, and `chains` folds those together.
"""
