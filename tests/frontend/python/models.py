import functools
import re

import pytest

import dynvm
from tests.support import DEVICE


@functools.cache
def machine(*functions):
    return dynvm.VirtualMachine(dynvm.compile(functions, DEVICE.removesuffix("-emulated")), threads=2, device=DEVICE)


def refused(model, message):
    """The source line that compiling `model` is refused at."""
    with pytest.raises(dynvm.DynvmError, match=message) as caught:
        dynvm.compile(model)
    return re.search(r"\n  at test_\w+\.py, line \d+: (.*)", str(caught.value))[1]
