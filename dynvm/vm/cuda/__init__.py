"""A CUDA GPU as a device of the VM.

A call takes a *lane* of its stream, and writes its launches and copies on the lane's *tape*. The tape is handed to the
driver only when the host needs a result, or the call ends, and then as one CUDA graph.
"""
