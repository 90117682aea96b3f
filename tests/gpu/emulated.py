"""The emulated driver as a C caller sees it, and a frame for small kernels written in PTX."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

import numpy as np

from dynvm.gpu.emulator.driver import EmulatedDriver


class Failure(Exception):
    pass


class Device:
    def __init__(self, real=None, **options):
        """`real` gives the addresses of a real driver's functions, to be used in place of the emulator's."""
        self.driver = EmulatedDriver(**options)
        self.address = real or self.driver.address
        self.context = c_void_p()
        self.cuInit(0)
        self.cuDevicePrimaryCtxRetain(byref(self.context), 0)
        self.cuCtxPushCurrent_v2(self.context)

    def result(self, name, *arguments):
        function = ctypes.CFUNCTYPE(c_int, *[c_void_p] * len(arguments))(self.address(name))
        return function(*arguments)

    def __getattr__(self, name):
        def call(*arguments):
            if result := self.result(name, *arguments):
                label, text = c_char_p(), c_char_p()
                self.result("cuGetErrorName", result, byref(label))
                self.result("cuGetErrorString", result, byref(text))
                raise Failure(f"{label.value.decode().removeprefix('CUDA_ERROR_')}: {text.value.decode()}")

        return call

    def allocate(self, size):
        address = c_uint64()
        self.cuMemAlloc_v2(byref(address), size)
        return address.value

    def upload(self, array):
        address = self.allocate(array.nbytes)
        self.cuMemcpyHtoD_v2(address, array.ctypes.data, array.nbytes)
        return address

    def download(self, address, like):
        array = np.empty_like(like)
        self.cuMemcpyDtoH_v2(array.ctypes.data, address, array.nbytes)
        return array

    def load(self, ptx, name="k"):
        self.module, function = c_void_p(), c_void_p()
        self.cuModuleLoadData(byref(self.module), ptx.encode())
        self.cuModuleGetFunction(byref(function), self.module, name.encode())
        return function

    def launch(self, function, blocks, threads, *arguments, shared=0):
        values = [c_uint64(argument) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, None, pointers, None)

    def run(self, ptx, *arguments, blocks=1, threads=1, name="k", shared=0):
        """What the arrays among the arguments hold after the kernel has run on them. The others are integers."""
        values = [each if isinstance(each, int) else self.upload(each) for each in arguments]
        self.launch(self.load(ptx, name), blocks, threads, *values, shared=shared)
        self.cuStreamSynchronize(None)
        return [self.download(value, each) for value, each in zip(values, arguments) if not isinstance(each, int)]


def to_bfloat16(values):
    """The bits of the values, cut short."""
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def widened(stored):
    """The values of float16s, or of the bits of bfloat16s."""
    with np.errstate(invalid="ignore"):
        return (stored if stored.dtype == np.float16 else (stored.astype(np.uint32) << 16).view(np.float32)).astype(
            float
        )


def kernel(body, parameters=1, before="", target=75, directives=""):
    """A kernel `k` whose body starts on line 2, with its parameters in %a0, %a1, ...

    %t is the thread in its block, and %i the thread in the grid, as 64 bits.
    """
    declared = ", ".join(f".param .u64 p{i}" for i in range(parameters))
    loads = " ".join(f"ld.param.u64 %a{i}, [p{i}];" for i in range(parameters))
    return (
        f".version 8.0 .target sm_{target} .address_size 64 {before} .visible .entry k({declared}) {directives} "
        f"{{ .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<8>, %t, %b, %n; "
        f".reg .b64 %d<8>, %a<8>, %i; .reg .f32 %f<8>; {loads} mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; "
        f"mov.u32 %n, %ntid.x; mad.lo.u32 %n, %n, %b, %t; cvt.u64.u32 %i, %n;\n{body}\nret; }}"
    )
