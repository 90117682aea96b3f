"""The ONNX importer: `reader` checks a file, `importer` walks it, and the other modules convert its operators."""
