"""The CPU back end: loop IR to LLVM IR with explicit vectors, then to machine code, and linking that."""
