"""Data types, symbolic sizes, the graph IR and the loop IR, with their text forms and verifiers."""
