"""The GPU back end: loop IR to Numba-CUDA source to PTX; the driver; and an emulator that stands in for it."""
