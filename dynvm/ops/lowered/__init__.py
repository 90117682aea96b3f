"""Operators whose kernels are loop IR already: users' kernels, scheduled ones, and scripts on their way to a GPU.

They hold that IR as data and are compared by it, so it can be cached, and sent to the processes that compile kernels.
"""
