"""The CPU: `target` lists its passes and tuned kernels, which share the register tile in `tile`."""
