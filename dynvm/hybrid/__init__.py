"""Hybrid script: a typed subset of Python for shape functions and kernels, generic in rank and dtype.

One definition runs three ways: as plain Python when it is called, on symbolic sizes (`dynvm.shape_funcs`), and
lowered to the loop IR (`lowering`). Whatever is known at compile time is ordinary Python, evaluated on the spot.

`script` parses, `evaluator` runs the syntax tree, and each use is a subclass of its `Evaluator`: `lowering` for
built-in kernels, `user` for those that users write, and `native` for the runtime.
"""
