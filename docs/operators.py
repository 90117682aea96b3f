"""Writes operators.md from the importer's table and ONNX's schemas. Run it with `make docs`."""

from collections import defaultdict
from pathlib import Path

import onnx

import dynvm.frontend.onnx.importer  # noqa: F401 (it registers the converters)
from dynvm.frontend.onnx import registry
from dynvm.frontend.onnx.reader import NEWEST_ML_OPSET, NEWEST_OPSET, OLDEST_OPSET

PAGE = Path(__file__).with_suffix(".md")
PREFACE = """\
# ONNX operators

`make docs` writes this page from the importer and the schemas of opsets {oldest} to {newest}. A version is the opset in
which ONNX defined or changed the operator. Each has its own meaning here, and every attribute that the specification
allows unless the last column says otherwise. [ONNX support](onnx.md) has the dtypes and limits.
"""
OTHER_DOMAINS = """\
ONNX Runtime's tools write those of `com.microsoft`, which are read in version 1. Those without a domain are its own
additions to the standard one, or experimental operators that ONNX has dropped.
"""
LEFT_OUT_PREFACE = """\
ONNX Runtime 1.32 also runs these operators of `com.microsoft` on the CPU. It runs those of `com.microsoft.nchwc` too,
which are [for one processor only](onnx.md#optimised-files).
"""
# What a converter refuses by value. Attributes that it does not take are found from its signature.
REFUSED = {
    "AveragePool": "`count_include_pad`, `ceil_mode` and dilations at once: ONNX's tests and ONNX Runtime disagree",
    "BatchNormalization": (
        "from version 7, the outputs after the first, unless `training_mode` is 1; before it, training with"
        " `spatial` = 0"
    ),
    "Cast": "between strings and numbers",
    "CastLike": "between strings and numbers",
    "DequantizePacked": "the formats `gguf:iq1_*`, `gguf:iq2_*` and `gguf:iq3_*`",
    "Resize": "linear and cubic modes for bool; `antialias` in nearest mode",
    "Scan": "`sequence_lens` of version 8",
    "Unique": "strings, if `sorted`",
    "ai.onnx.ml.CastMap": "between strings and numbers; strings in the sparse form",
    "com.microsoft.CausalConvWithState": (
        "`ndim` above 1, `channels_last`, `state_window`; `input_channel_offset`, `input_channels`,"
        " `state_channels_last`, `state_length`, `state_update_capacity`"
    ),
    "com.microsoft.GatedAdd": "`gate_weight`",
    "com.microsoft.GroupQueryAttention": "quantised caches, `sliding_window_cache`, `qk_output`",
    "com.microsoft.LinearAttention": "`state_window`",
    "com.microsoft.QAttention": "`do_rotary`, `past_present_share_buffer`",
    "com.microsoft.GatherBlockQuantized": "tables of floats",
    "com.microsoft.MatMulNBits": "`weight_prepacked`, empty weights",
    "com.microsoft.MoE": (
        "the third layer, `use_sparse_mixer`, `swiglu_limit_after_activation`; SwiGLU that is not interleaved;"
        " the activations `relu2` and `geglu`"
    ),
    "com.microsoft.MultiHeadAttention": "`cache_indirection`",
    "SimplifiedLayerNormalization": "`stash_type` other than float32",
}
# What ONNX Runtime's CPU runs in `com.microsoft`, by kind, and dynvm does not. A test holds this to its registry.
LEFT_OUT = {
    "whole loops of generation, and their parts": (
        "BeamSearch BifurcationDetector DecoderMaskedMultiHeadAttention DynamicTimeWarping GreedySearch"
        " NGramRepeatBlock Sampling WhisperBeamSearch"
    ),
    "layers of language models": (
        "EngramGate GatedDeltaNet HyperConnectionPostMix HyperConnectionPreMix MoEGroupRouter"
        " MRotaryEmbedding NGramHashMapping SparseAttention VarlenCausalConvWithState VarlenNGramHashMapping"
    ),
    "weights in blocks": "GatherPacked MatMulBnb4 MatMulFpQ4 QMoE",
    "text, hashes and sparse tensors": "MurmurHash3 SparseToDenseMatMul Tokenizer",
    "others": "AttnLSTM MaxpoolWithMask SampleOp WordConvEmbedding",
}


def schemas_in_use():
    """For each operator, the schemas that some supported opset has."""
    found = defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: (each.name, each.since_version)):
        if not schema.domain and schema.since_version <= NEWEST_OPSET:
            found[schema.name].append(schema)
    return found


def ml_schemas():
    """For each operator of the domain for classic machine learning, its schemas."""
    found = defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: (each.name, each.since_version)):
        if schema.domain == registry.ML_DOMAIN and schema.since_version <= NEWEST_ML_OPSET:
            found[f"{schema.domain}.{schema.name}"].append(schema)
    return found


def row(name, schemas):
    lacking = set()
    for schema in schemas:
        lacking |= set(schema.attributes) - registry.converter_named(name, schema.since_version).parameters
    refused = [f"`{key}`" for key in sorted(lacking)] + [REFUSED.get(name)]
    versions = ", ".join(str(schema.since_version) for schema in schemas)
    return f"| {name} | {versions} | {'; '.join(filter(None, refused))} |"


def table(schemas):
    lines = ["| operator | versions | refused |", "| --- | --- | --- |"]
    lines += [row(name, own) for name, own in schemas.items() if name in registry.CONVERTERS]
    missing = [name for name in schemas if name not in registry.CONVERTERS]
    return [*lines, "", f"Not supported: {', '.join(missing)}.", ""] if missing else [*lines, ""]


def page():
    lines = [PREFACE.format(oldest=OLDEST_OPSET, newest=NEWEST_OPSET), "## The standard domain", ""]
    lines += [*table(schemas_in_use()), "## Classic machine learning", ""]
    lines += [*table(ml_schemas()), "## Other domains", ""]
    lines += [OTHER_DOMAINS]
    lines += ["| operator | attributes | refused |", "| --- | --- | --- |"]
    for name, converter in sorted(registry.EXTENSIONS.items()):
        taken = ", ".join(f"`{key}`" for key in sorted(converter.schema.attributes))
        lines.append(f"| {name} | {taken} | {REFUSED.get(name, '')} |")
    lines += ["", "## Left out", "", LEFT_OUT_PREFACE, "| kind | operators |", "| --- | --- |"]
    lines += [f"| {kind} | {', '.join(names.split())} |" for kind, names in LEFT_OUT.items()]
    lines += [
        "",
        "Any other operator is refused, unless it is a local function or [your own](custom-operators.md).",
        "",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
