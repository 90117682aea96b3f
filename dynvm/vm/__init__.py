"""The virtual machine. All but `machine`, `feeds` and `runtime` is written in the native dialect and runs compiled."""
