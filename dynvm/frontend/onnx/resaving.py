"""Forms in which ONNX Runtime saves a model for its own use only, and how to save it again."""

_SAVE_AGAIN = (
    "use the original model, or have ONNX Runtime save it again with"
    " `options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED`"
)
# Operators whose names start so hold their tensors in a layout that was chosen for one processor.
_LAYOUT_OPERATORS = ("com.microsoft.nchwc.", "com.ms.internal.nhwc.", "com.microsoft.Nhwc")

LAYOUT_HINT = f"the file was optimised for one processor's layout; {_SAVE_AGAIN}"
ORT_FORMAT_HINT = f"{_SAVE_AGAIN}, to an `optimized_model_filepath` that ends in .onnx"


def is_for_one_processor(name: str) -> bool:
    """`name` is an operator's domain and op_type."""
    return name.startswith(_LAYOUT_OPERATORS)


def is_ort_format(data: bytes | bytearray | memoryview) -> bool:
    """It is a FlatBuffer, which names its schema after the first offset."""
    return bytes(data[4:8]) == b"ORTM"
