"""The code that is generated for CUDA, none of which needs to run."""

import ctypes
import functools
import importlib.metadata
import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

import dynvm
from benchmarks import gpu_models, workloads
from dynvm.bytecode.executable import program_of
from dynvm.cli import main
from dynvm.gpu.cuda import driver
from dynvm.gpu.cuda.assembler import assemble
from tests.support import model, noise

NETWORK = """g (float[?, 4, ?, ?] x) => (float[?, ?] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w)
    b = Conv<group = 4>(a, depthwise)
    c = ConvTranspose<strides = [2, 2]>(b, w)
    d = Erf(c)
    e = Flatten(d)
    y = LogSoftmax(e)
}"""


@functools.cache
def kernels(name):
    if name == "network":
        source = model(NETWORK, w=noise(4, 4, 3, 3), depthwise=noise(4, 1, 3, 3))
    else:
        source = gpu_models.CASES[name].model() if name in gpu_models.CASES else workloads.model_path(name)
    return program_of(dynvm.compile(source, target="cuda")).kernels


@pytest.mark.parametrize("name", ["network", "beam", *gpu_models.CASES])
def test_kernels_assemble_and_keep_to_float32(name):
    for kernel in kernels(name):
        for architecture in "sm_75", "sm_90":
            assert assemble(kernel.machine_code, architecture).fits(kernel.threads)
        assert b".f64" not in kernel.machine_code, kernel.title


def test_the_matrix_product_is_tiled_through_shared_memory_and_registers():
    (ptx,) = (kernel.machine_code for kernel in kernels("router") if "mat_mul" in kernel.title)
    assert b"ld.shared" in ptx and ptx.count(b"fma.rn.f32") >= 16 and b".local" not in ptx


def test_files_are_the_same_from_any_process(tmp_path):
    source = tmp_path / "m.onnx"
    source.write_bytes(model("g (float[?, ?] x) => (float[?, ?] y) { y = Softmax(x) }").SerializeToString())
    command = [sys.executable, "-m", "dynvm", "compile", source, "--target", "cuda"]
    subprocess.run(command, check=True, env=os.environ | {"DYNVM_CACHE_DIR": str(tmp_path / "cache")})
    kernels("router")  # which moves Numba's counters on
    dynvm.compile(source, target="cuda").save(tmp_path / "here.dvm")
    assert (tmp_path / "here.dvm").read_bytes() == (tmp_path / "m.dvm").read_bytes()
    shown = CliRunner().invoke(main, ["inspect", str(tmp_path / "m.dvm"), "--code"]).output
    assert "cuda.shfl_sync" in shown and "shfl.sync" in shown


def test_a_missing_extra_is_named(tmp_path):
    code = "import sys; sys.modules['numba'] = None; from dynvm.cli import main; main()"
    command = [sys.executable, "-c", code, "compile", workloads.model_path("argwhere"), "--target", "cuda"]
    environment = os.environ | {"DYNVM_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([*command, "-o", tmp_path / "m.dvm"], capture_output=True, text=True, env=environment)
    assert done.returncode == 1 and "pip install '.[cuda]'" in done.stderr and "Traceback" not in done.stderr


def test_the_table_of_driver_functions_agrees_with_cuda_h():
    files = importlib.metadata.files("nvidia-cuda-runtime")
    header = next(file for file in files if str(file).endswith("include/cuda.h")).read_text()
    renamed = dict(re.findall(r"#define (cu\w+) +(?:__CUDA_API_\w+\()?(cu\w+)", header))
    widths = {"int": 4, "unsigned int": 4, "unsigned char": 1, "CUdevice": 4, "CUdevice_attribute": 4, "CUresult": 4}
    for name, params in driver.FUNCTIONS.items():
        stem = name.removesuffix("_v2")
        assert renamed.get(stem, stem) == name
        declared = re.search(rf"CUresult CUDAAPI {stem}\(([^)]*)\);", header)[1].split(",")
        expected = [8 if "*" in each else widths.get(" ".join(each.split()[:-1]), 8) for each in declared]
        assert list(map(ctypes.sizeof, params)) == expected, name
    for name, value in driver.CONSTANTS.items():
        assert re.search(rf"\b{name}\s*= {value},", header)
