"""Tensor expressions: what each element is (`compute`), in which order to visit them (`nest`), and the loops."""
