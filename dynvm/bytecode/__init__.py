"""The opcode table, the verifier and disassembler, and the executable with its file format."""
