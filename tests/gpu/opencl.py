"""The OpenCL device of the tests, and others that it can stand in for."""

import functools
import subprocess
import sys
from unittest import mock

import attrs

from dynvm.gpu.opencl import driver


@functools.cache
def has_opencl():
    """Asked in another process, since a platform reads its settings once and starts threads."""
    code = "from dynvm.gpu.opencl.driver import devices; devices()"
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def pretending(*others, **changes):
    """A context in which the device has these `changes`, and is listed after versions with those of `others`."""
    real = driver.choose("")
    return mock.patch.object(driver, "devices", lambda: [attrs.evolve(real, **each) for each in (*others, changes)])
