import textwrap

import pytest

from dynvm.hybrid.intrinsics import allocate, parallel, vectorize
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import buffer
from dynvm.ir.dtypes import float32, int64, pointer_to
from dynvm.ir.exprs import Op, Var, as_expr, var_of
from dynvm.ir.loop_text import format_procedure
from dynvm.ir.loop_verifier import verify_procedure
from dynvm.ir.loops import Assign, Break, For, Forever, If, Let, Procedure, Return, Store
from dynvm.ir.sizes import Symbol

OUT, FIXED, INDEX = Var("out", pointer_to(float32)), Var("fixed", int64), Var("i", int64)
CELL = Var("cell", int64, mutable=True)
ONE, HALF, TRUE = map(as_expr, (1, 0.5, True))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ([If(TRUE, (Let(FIXED, ONE),)), Store(OUT, FIXED, HALF)], "fixed is used outside its scope"),
        ([For(INDEX, ONE, ()), Store(OUT, INDEX, HALF)], "i is used outside its scope"),
        ([Let(FIXED, FIXED)], "fixed is used outside its scope"),
        ([Let(FIXED, ONE), Forever((Let(FIXED, ONE),))], "fixed is bound twice"),
        ([Assign(CELL, ONE)], "cell is assigned outside its scope"),
        ([Let(FIXED, ONE), Assign(FIXED, ONE)], "not mutable"),
        ([Let(FIXED, HALF)], "fixed is int64 but is given float32"),
        ([Store(OUT, ONE, ONE)], "int64 is stored through float32"),
        ([Store(OUT, HALF, HALF)], "an index is not int64"),
        ([If(ONE, ())], "a condition is not bool"),
        ([Let(FIXED, Op("add", int64, (ONE, HALF)))], "add mixes"),
        ([Let(FIXED, Op("frob", int64, (ONE,)))], "frob is no operation"),
        ([Let(CELL, ONE), For(INDEX, ONE, (Assign(CELL, ONE),), "parallel")], "a parallel loop assigns outside"),
        ([Forever((For(INDEX, ONE, (Break(),), "vectorize"),))], "outside a serial loop"),
        ([For(INDEX, ONE, (Forever((Return(),)),), "parallel")], "return is inside a parallel loop"),
    ],
)
def test_the_verifier_catches_planted_faults(body, fault):
    with pytest.raises(AssertionError, match=f"invalid loop IR in broken: .*{fault}"):
        verify_procedure(Procedure("broken", (OUT,), tuple(body)))


def test_loop_text_reads_like_the_script():
    @script
    def kernel(out):
        for i in parallel(out.shape[0], cost=9):
            row = allocate((4,), float32)
            for j in vectorize(4):
                row[j] = out[i, j] * 0.1
            if row[0] > 0:
                out[i, 1] = max(row[1], row[2])

    n = Symbol("n")
    procedure = Procedure("kernel", (OUT, var_of(n)), lower_script(kernel, buffer(OUT, (n, 4))))
    verify_procedure(procedure)
    assert format_procedure(procedure) == textwrap.dedent("""\
        def kernel(out: float32*, n: int64):
            for i in parallel(n, cost=9):
                scratch = allocate(4, float32)
                for j in vectorize(4):
                    scratch[j] = out[(4 * i) + j] * 0.1
                if 0.0 < scratch[0]:
                    out[1 + (4 * i)] = max(scratch[1], scratch[2])
            return""")
