"""Any device with OpenCL 1.2: source in OpenCL C, and the system's loader."""
