"""Runs a kernel that was written for any target on a GPU, be it a user's or a built-in one without a GPU rule.

`scripts` lowers the built-in ones to loop IR, `phases` cuts loop IR into launches, and `grids` gives each launch its
blocks and threads.
"""
