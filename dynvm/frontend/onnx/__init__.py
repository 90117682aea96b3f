"""ONNX to graph IR.

`files` opens a model, `reader` checks it, and `importer` has `walk` build each node with one of the `converters`.
"""
