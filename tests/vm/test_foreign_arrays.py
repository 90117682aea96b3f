"""Inputs from other libraries, by DLPack."""

import numpy as np
import pytest

import dynvm
from dynvm.ir.dtypes import BY_NAME
from dynvm.ir.objects import BoxType
from dynvm.vm.feeds import as_array
from tests.support import assert_same, compiled, machine, model, noise

NEGATE = "g (float[m, n] x) => (float[m, n] y) { y = Neg(x) }"


class OnlyDLPack:
    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device, 0)


def taken(given, dtype="float32"):
    return as_array(given, BoxType(BY_NAME[dtype], None), None)


def test_any_array_that_offers_dlpack_goes_in_without_a_copy():
    x, vm = noise(4, 6), compiled(NEGATE)
    assert np.shares_memory(taken(OnlyDLPack(x)), x)
    for view in x, x.T, x[::2, 1:], x[:0]:
        assert_same(vm(OnlyDLPack(view)), -view)
    with pytest.raises(
        dynvm.InputError, match=r"'x' is float64, but must be float32\n  hint: use .astype\(np.float32\)"
    ):
        vm(OnlyDLPack(x.astype(float)))
    with pytest.raises(dynvm.InputError, match="on a device that dynvm cannot read"):
        vm(OnlyDLPack(x, device=8))


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x, vm = torch.from_numpy(noise(4, 6)), compiled(NEGATE)
    for given in x, torch.nn.Parameter(x), x.T, torch.complex(x, x).conj().imag, torch._neg_view(x):
        assert_same(vm(given), (-given).detach().numpy())
    with pytest.raises(dynvm.InputError, match=r"use .to\(torch.float32\)"):
        vm(x.double())
    for name, declared in ("bfloat16", "bfloat16"), ("float8_e4m3fn", "float8e4m3fn"), ("float8_e5m2", "float8e5m2"):
        narrow = x.to(getattr(torch, name))
        assert taken(narrow, name).ctypes.data == narrow.data_ptr()
        widen = machine(model(f"g ({declared}[m, n] x) => (float[m, n] y) {{ y = Cast<to = 1>(x) }}", 21))
        assert_same(widen(narrow.T), narrow.T.float().numpy(), 0)
