"""The changes to a model that a session's options ask for. `editing.py` makes them."""

import numpy as np

from dynvm.system import cache


class Edits:
    def __init__(self) -> None:
        self.initializers: dict[str, np.ndarray] = {}  # A name that the model lacks is ignored.
        self.external_initializers: dict[str, np.ndarray] = {}
        self.files: dict[str, np.ndarray] = {}  # the bytes of files of external data
        self.denoted_sizes: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self.initializers or self.external_initializers or self.files or self.denoted_sizes)

    def digest(self) -> str:
        """A key that changes with any name, type, shape or element."""
        tables = self.initializers, self.external_initializers, self.files
        arrays = (
            cache.digest(repr((kind, name, array.dtype.name, array.shape)), array.tobytes())
            for kind, table in enumerate(tables)
            for name, array in sorted(table.items())
        )
        return cache.digest(repr(sorted(self.denoted_sizes.items())), *arrays)
