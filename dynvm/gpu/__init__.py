"""The GPU back ends: the loop IR as source for CUDA or OpenCL, their drivers, and an emulator for CUDA's."""
