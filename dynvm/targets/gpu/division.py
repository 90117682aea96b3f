"""Splits the number of a block or a thread into an index, once."""

from typing import Any

from dynvm.hybrid.intrinsics import cast
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import int64, uint64


@script
def divided(a: Any, b: Any) -> Any:
    """The quotient and remainder of integers that are not negative.

    With `//` and `%` on sizes, the results would be sizes too: polynomials that are spelled out wherever they are used,
    with corrections for signs.
    """
    whole, part = cast(a, int64), cast(b, int64)
    quotient = cast(exprs.op("div", cast(whole, uint64), cast(part, uint64)), int64)
    return quotient, whole - quotient * part
