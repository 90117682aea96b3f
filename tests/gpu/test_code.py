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
from dynvm.gpu.cuda import blas, copying, driver
from dynvm.gpu.cuda.assembler import assemble
from dynvm.ir.structs import layout
from dynvm.vm.cuda.state import Cuda, KernelNode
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


@pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="it takes minutes: run make test-assembly")
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_no_kernel_of_a_workload_spills(name):
    for kernel in program_of(dynvm.compile(workloads.model_path(name), target="cuda")).kernels:
        for architecture in "sm_75", "sm_80", "sm_90":
            used = assemble(kernel.machine_code, architecture)
            assert used.fits(kernel.threads) and not used.spill_bytes, f"{kernel.title} on {architecture}"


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


def header(package, *names):
    files = importlib.metadata.files(package)
    return "".join(file.read_text() for file in files if file.name in names)


def assert_widths(params, declaration):
    """Every type here is a pointer or 64 bits wide, but for integers, characters and enumerations."""
    narrow = r"(unsigned )?int|CU(device|result|\w+_attribute)|cublas(Operation|ComputeType|GemmAlgo)_t|cudaDataType"
    types = [" ".join(each.split()[:-1]) + "*" * ("*" in each) for each in declaration.split(",") if each != "void"]
    expected = [1 if each == "unsigned char" else 4 if re.fullmatch(narrow, each) else 8 for each in types]
    assert list(map(ctypes.sizeof, params)) == expected, declaration


def test_the_table_of_driver_functions_agrees_with_cuda_h():
    text = header("nvidia-cuda-runtime", "cuda.h")
    renamed = dict(re.findall(r"#define (cu\w+) +(?:__CUDA_API_\w+\()?(cu\w+)", text))
    for name, params in driver.FUNCTIONS.items():
        stem = re.sub("(_v2|WithFlags)$", "", name)
        assert renamed.get(stem, stem) == name
        assert_widths(params, re.search(rf"CUresult CUDAAPI {stem}\(([^)]*)\);", text)[1])
    for name, value in driver.CONSTANTS.items():
        assert int(re.search(rf"\b{name}\s+(?:= )?(0x\w+|\d+)\b", text)[1], 0) == value
    fields = re.search(r"struct CUDA_KERNEL_NODE_PARAMS_v2_st \{(.*?)\}", text, re.DOTALL)[1]
    declared = [
        (name, 4 if kind == "unsigned int " else 8) for kind, name in re.findall(r"\n +([\w *]+?)(\w+);", fields)
    ]
    assert [(name, field.dtype.itemsize) for name, field in layout(KernelNode).items()] == declared


def test_the_table_of_cublas_functions_agrees_with_its_header():
    text = header("nvidia-cublas", "cublas_api.h") + header("nvidia-cuda-runtime", "library_types.h")
    for name, params in blas.FUNCTIONS.items():
        assert_widths(params, re.search(rf"CUBLASWINAPI\s+{name}\(([^)]*)\);", text)[1])
    for name, value in blas.CONSTANTS.items():
        assert re.search(rf"\b{name}\s*= +{value},", text), name


def test_the_runtime_calls_each_function_as_its_table_declares_it():
    declared = driver.FUNCTIONS | blas.FUNCTIONS
    called = {name: field.dtype.target.params for name, field in layout(Cuda).items() if re.match("cu[A-Zb]", name)}
    assert len(called) > 20
    for name, params in called.items():
        assert [each.itemsize for each in params] == [max(ctypes.sizeof(each), 4) for each in declared[name]], name


def test_the_runtimes_own_kernel_assembles():
    assert not any(assemble(copying.PTX, architecture).spill_bytes for architecture in ("sm_75", "sm_90"))
