import numpy as np
import pytest

from dynvm import DynvmError
from tests.support import assert_same, compiled, noise


def einsum(equation, ranks):
    inputs = ", ".join(f"double[{', '.join('?' * rank)}] x{n}" for n, rank in enumerate(ranks))
    names = ", ".join(f"x{n}" for n in range(len(ranks)))
    return compiled(f'g ({inputs}) => (double[] y) {{ y = Einsum<equation = "{equation}">({names}) }}')


@pytest.mark.parametrize(
    ("equation", "cases"),
    [
        ("...ij, ...jk", [[(2, 1, 3, 4), (5, 4, 2)], [(0, 2, 3, 1), (1, 4, 2)], [(1, 1, 2, 0), (1, 0, 2)]]),
        ("aiib,c,bjc->ja", [[(2, 3, 3, 4), (5,), (4, 2, 5)], [(1, 0, 0, 1), (1,), (1, 1, 1)]]),
        ("bA,c", [[(2, 3), (4,)]]),
    ],
)
def test_einsum(equation, cases):
    for shapes in cases:
        inputs = [noise(*shape, dtype=np.float64) for shape in shapes]
        assert_same(einsum(equation, list(map(len, shapes)))(*inputs), np.einsum(equation, *inputs))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,j", "has 2 operands, but there are 1 inputs"),
        ("i", "does not fit the shape"),
        ("i.j", "must be letters"),
        ("ij->k", "has one that no operand has"),
        ("ii", r"the axes 'i' of \[2, 3\] differ in size"),
    ],
)
def test_einsum_errors(equation, message):
    with pytest.raises(DynvmError, match=message):
        einsum(equation, [2])(np.ones((2, 3)))


def test_determinants():
    vm = compiled("g (float[b, m, n] x) => (float[] y) { y = Det(x) }")
    needs_pivots, singular = np.float32([[[0, 1], [1, 0]]]), np.float32([[[0, 1], [0, 2]]])
    for x in needs_pivots, singular, noise(3, 9, 9), noise(2, 1, 1), noise(2, 0, 0), noise(0, 3, 3):
        assert_same(vm(x), np.linalg.det(x))
    with pytest.raises(DynvmError, match="a determinant needs square matrices"):
        vm(noise(1, 2, 3))
