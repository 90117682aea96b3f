"""What becomes of each configuration entry and provider option.

One either has its effect, or is a *hint*, or is refused. A hint tunes a mechanism of ONNX Runtime's, such as its arena
or its optimisers, and promises nothing about results or files. dynvm makes those choices itself.
"""

from fnmatch import fnmatchcase

from dynvm.errors import InputError, UnsupportedError

NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
SAVED_DATA_FILE = "session.optimized_model_external_initializers_file_name"
SAVED_DATA_THRESHOLD = "session.optimized_model_external_initializers_min_size_in_bytes"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_MODEL_FORMATS = ("session.load_model_format", "session.save_model_format")

# Keys that start otherwise are the program's own, and are only stored.
_RESERVED = ("session.", "optimization.", "mlas.", "ep.", "memory.")
_EFFECTIVE = (NO_CPU_FALLBACK, SAVED_DATA_FILE, SAVED_DATA_THRESHOLD, DATA_FOLDER)
_HINTS = (
    # Memory.
    "memory.enable_memory_arena_shrinkage",
    "session.enable_cpu_mem_arena",
    "session.enable_mem_pattern",
    "session.external_data_loader.*",
    "session.use_*_allocator*",
    "session.use_*_directly",
    "session.use_ort_model_bytes_for_initializers",
    # Threads.
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.int??_op.*spin*",
    # Optimisers and kernels.
    "mlas.disable_*",
    "mlas.enable_*",
    "mlas.kleidiai.*",
    "mlas.nchwc_*",
    "mlas.use_lut_gemm",
    "optimization.*",
    "session.disable_aot_function_inlining",
    "session.disable_*qdq*",
    "session.disable_prepacking",
    "session.enable_dq_matmulnbits_fusion",
    "session.enable_quant_qdq_cleanup",
    "session.graph_optimizations_loop_level",
    "session.prepack.*",
    "session.qdqisint8allowed",
    "session.x64quantprecision",
)
_CUDA_EFFECTIVE = ("device_id", "gpu_mem_limit", "user_compute_stream", "has_user_compute_stream")
_CUDA_HINTS = (
    "arena_extend_strategy",
    "cudnn_*",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "enable_skip_layer_norm_strict_mode",
    "fuse_conv_bias",
    "prefer_nhwc",
    "sdpa_kernel",
    "tunable_op_*",
    "use_ep_level_unified_stream",
    "use_tf32",
)


def need_supported_entry(key: object, value: object) -> None:
    """Any feature may be turned off, since one that dynvm lacks is off already."""
    if not isinstance(key, str) or not isinstance(value, str):
        raise InputError(f"an entry's key and value must be strings, not {key!r} and {value!r}")
    if key == SAVED_DATA_THRESHOLD and not value.isdecimal():
        raise InputError(f"the entry {key!r} must be a number of bytes, not {value!r}")
    is_default = value == "ONNX" if key in _MODEL_FORMATS else value in ("", "0")
    if key.startswith(_RESERVED) and not is_default and not _matches(key, _EFFECTIVE + _HINTS):
        raise UnsupportedError(f"dynvm cannot do what the entry {key!r} = {value!r} asks\n  hint: leave it out")


def need_supported_cuda_option(key: str, value: str) -> None:
    if value not in ("", "0") and not _matches(key, _CUDA_EFFECTIVE + _CUDA_HINTS):
        raise UnsupportedError(f"dynvm cannot do what the option {key!r} = {value!r} asks")


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
