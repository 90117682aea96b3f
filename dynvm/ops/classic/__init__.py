"""Classic machine learning: tree ensembles, linear models, support vector machines, and what prepares their features.

A fitted model's parameters are NumPy arrays, which are checked and rearranged as the graph is built. Where ONNX leaves
a result open, these operators give what ONNX Runtime gives, since that is what the exporters are tested against.
"""
