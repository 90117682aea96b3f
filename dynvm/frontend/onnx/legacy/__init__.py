"""What only old files have. Each converter here restates its node for today's converters, which know nothing of it."""

from dynvm.frontend.onnx.legacy import experimental, versions  # noqa: F401 (they register their converters)
