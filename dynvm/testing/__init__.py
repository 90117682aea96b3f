"""Property-based tests of models and custom operators, on Hypothesis. See [Testing](testing.md)."""

import importlib.util

from dynvm.errors import UnsupportedError

if importlib.util.find_spec("hypothesis") is None:
    raise UnsupportedError(
        "dynvm.testing and `dynvm check` need Hypothesis\n  hint: in dynvm's folder, run pip install '.[testing]'"
    )

from dynvm.testing.models import check
from dynvm.testing.operators import check_operator
from dynvm.testing.searching import Fault
from dynvm.testing.strategies import feeds

__all__ = ["Fault", "check", "check_operator", "feeds"]
