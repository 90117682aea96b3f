"""To graph IR: from `onnx`, from models in `python`, and from users' scheduled `kernels`. Start at `models`."""
