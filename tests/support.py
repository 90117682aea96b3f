"""What the tests share: small ONNX models from text, and independent answers for them."""

import functools
import os

import numpy as np
import onnx
import onnxruntime
from hypothesis import strategies as st

import dynvm
from dynvm.bytecode import opcodes
from dynvm.bytecode.executable import program_of
from dynvm.gpu.cuda.assembler import assemble
from dynvm.vm.observing import Observer

# With DYNVM_TEST_DEVICE set to "cuda-emulated", "cuda" or "opencl", every model from `machine` runs there instead.
DEVICE = os.environ.get("DYNVM_TEST_DEVICE", "cpu")
GPU = "cuda-emulated" if DEVICE == "cpu" else DEVICE
CUDA = "cuda" if DEVICE == "cuda" else "cuda-emulated"  # for what OpenCL lacks

# Zero, one, and both sides of each vector and tile width.
sizes = st.sampled_from([0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130])
small_sizes = st.integers(0, 5)


def noise(*shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if np.dtype(dtype).kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    return np.asarray(rng.integers(-20 if np.dtype(dtype).kind == "i" else 0, 20, shape)).astype(dtype)


def model(graph, opset=18, **weights):
    """A model from ONNX's text syntax, such as `g (float[n] x) => (float[n] y) { y = Neg(x) }`."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {graph}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return proto


def single_node(op, inputs, outputs=1, opset=18, domain="", fixed=(), **attributes):
    """A model of one node, and a function from a list of inputs to a feed.

    It has the dtypes and ranks of `inputs`, and unknown sizes. Those at the positions `fixed` become weights.
    """
    helper = onnx.helper
    names, results = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)], [f"y{n}" for n in range(outputs)]
    weights = {names[n]: x for n, x in enumerate(inputs) if n in fixed and names[n]}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in zip(names, inputs)
        if name and name not in weights
    ]
    node = helper.make_node(op, names, results, "it", domain=domain, **attributes)
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=name) for name in results])
    graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    imports = [helper.make_opsetid(*pair) for pair in ({domain: 1} | {"": opset}).items()]
    proto = helper.make_model(graph, opset_imports=imports, ir_version=10)
    return proto, lambda given: {name: x for name, x in zip(names, given) if name and name not in weights}


def machine(proto, device=DEVICE, state=None, **settings):
    executable = dynvm.compile(proto, target=device.removesuffix("-emulated"), state=state)
    for kernel in program_of(executable).kernels if device == "cuda-emulated" else ():
        for architecture in "sm_75", "sm_90":
            used = assemble(kernel.machine_code, architecture)
            assert used.fits(kernel.threads), f"{kernel.title}: {kernel.threads} threads of {used.registers} registers"
    return dynvm.VirtualMachine(executable, **{"threads": 2, "device": device, **settings})


@functools.cache
def compiled(graph, opset=18, device=DEVICE):
    """One VM for each text, so that a property compiles once and varies only the shapes."""
    return machine(model(graph, opset), device)


def oracle(proto):
    """ONNX Runtime, as a function from a feed to outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else str(proto)
    return functools.partial(onnxruntime.InferenceSession(source, options).run, None)


def assert_same(actual, expected, tolerance=1e-5):
    """Arrays, or lists of them. Shapes, dtypes and integers must be exact; floats close, relative to the largest."""
    if isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, tolerance)
    elif np.asarray(expected).dtype.kind == "f":
        expected = np.asarray(expected)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def driver_calls(vm, feed):
    """How often a warm run launches and waits. On the emulator, the VM's counts must be the driver's own."""
    observer, emulator = Observer(vm), vm._installed.emulator
    for _ in range(3):
        before = emulator and (emulator.launches, emulator.waits)
        seen = observer.run(feed)
    assert not seen.error
    assert not emulator or (emulator.launches - before[0], emulator.waits - before[1]) == (seen.launches, seen.waits)
    return seen.launches, seen.waits


def launches(executable):
    """The title of the kernel at each `invoke` in the bytecode."""
    program = program_of(executable)
    instructions = opcodes.decode(program.bytecode.code).values()
    return [program.kernels[each.operands[0]].title for each in instructions if each.opcode is opcodes.INVOKE]
