"""Splits the number of a block or a thread into an index, once."""

from dynvm.hybrid.intrinsics import cast
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import int64, uint64
from dynvm.ir.exprs import Expr, Integer


@script
def unsigned_divmod(a: Integer, b: Integer) -> tuple[Expr, Expr]:
    """The quotient and remainder of integers that are not negative.

    With `//` and `%` on sizes, the results would be sizes too: polynomials that are spelled out wherever they are used,
    with corrections for signs.
    """
    dividend = cast(a, int64)
    divisor = cast(b, int64)
    quotient = cast(exprs.op("div", cast(dividend, uint64), cast(divisor, uint64)), int64)
    return quotient, dividend - quotient * divisor
