"""Names for the text forms: unique, and harmless whatever the user called things."""

import keyword
import re
from collections.abc import Hashable, Iterable


class Names:
    """Gives each thing one ASCII identifier, as near to its hint as is still free."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._given: dict[Hashable, str] = {}
        self._taken = {*reserved, *keyword.kwlist}
        self._counts: dict[str, int] = {}

    def nested(self) -> "Names":
        """For an inner scope, whose own names are free again after it."""
        inner = Names(self._taken)
        inner._given = dict(self._given)
        return inner

    def __call__(self, thing: Hashable, hint: str) -> str:
        if thing not in self._given:
            stem = re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_") or "v"
            name = stem = f"v{stem}" if stem[0].isdigit() else stem
            while name in self._taken:
                self._counts[stem] = self._counts.get(stem, 0) + 1
                name = f"{stem}_{self._counts[stem]}"
            self._taken.add(name)
            self._given[thing] = name
        return self._given[thing]
