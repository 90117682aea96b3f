"""The whole models of ONNX's test suite: a sample, or all with `make conformance`.

The models that PyTorch exported in opset 6 have been dropped from the onnx package. `make conformance` fetches a
release that has them, and names its data folder in DYNVM_OLD_ONNX_DATA.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import DATA_DIR

import dynvm
from dynvm import backend
from tests.support import assert_same

DATA = Path(DATA_DIR)
OLD_DATA = os.environ.get("DYNVM_OLD_ONNX_DATA")
SAMPLE = {"test_expand_shape_model2", "test_sequence_model4", "test_shrink"}
UNSUPPORTED = "test_gradient_", "test_strnorm_"  # training, and an operator on text
LONG = bool(os.environ.get("DYNVM_TEST_LONG"))

FOLDERS = [folder for folder in sorted(DATA.glob("simple/test_*")) if LONG or folder.name in SAMPLE]
if OLD_DATA:
    FOLDERS += sorted(Path(OLD_DATA).glob("pytorch-*/test_*"))


def tensor(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_small_models(folder):
    if folder.name.startswith(UNSUPPORTED):
        with pytest.raises(dynvm.UnsupportedError):
            backend.prepare(folder / "model.onnx")
        return
    prepared = backend.prepare(folder / "model.onnx", threads=1)
    data = folder / "test_data_set_0"
    inputs, outputs = ([*map(tensor, sorted(data.glob(f"{kind}_*.pb")))] for kind in ("input", "output"))
    assert_same(prepared.run(inputs), outputs)


@pytest.mark.skipif(not LONG, reason="`make conformance` runs it")
@pytest.mark.parametrize("path", sorted(DATA.glob("light/*.onnx")), ids=lambda path: path.stem)
def test_models_of_the_zoo(path):
    """These have the zoo's graphs, in IR version 3, with one value for all weights. ONNX's runner feeds them a ramp."""
    shape = (1, 3, 224, 224)
    ramp = np.linspace(0, 1, np.prod(shape), endpoint=False, dtype=np.float32).reshape(shape)
    (y,) = backend.prepare(path, threads=1).run(ramp)
    np.testing.assert_allclose(y, tensor(path.with_name(f"{path.stem}_output_0.pb")), rtol=2e-3, strict=True)
