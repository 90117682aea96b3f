"""Tensor expressions: what each element is (`compute`), in which order to visit them (`schedule`), and the loops."""
