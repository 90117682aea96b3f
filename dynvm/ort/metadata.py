"""What `importlib.metadata` tells of `onnxruntime` in a switched process, if the real package is not installed."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from dynvm.ort.descriptions import VERSION

_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {VERSION}\nSummary: dynvm.ort stands in for it\n",
    "top_level.txt": "onnxruntime\n",
}


class StandInDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
