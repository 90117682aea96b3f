"""The changes to a model that a session's options ask for. `editing.py` makes them."""

import attrs
import numpy as np

from dynvm.system import cache


@attrs.frozen(eq=False)
class Edits:
    initializers: dict[str, np.ndarray] = attrs.Factory(dict)  # A name that the model lacks is ignored.
    external_initializers: dict[str, np.ndarray] = attrs.Factory(dict)
    files: dict[str, np.ndarray] = attrs.Factory(dict)  # the bytes of files of external data
    denoted_sizes: dict[str, int] = attrs.Factory(dict)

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
