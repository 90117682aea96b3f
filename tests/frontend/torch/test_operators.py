"""What PyTorch's samples seldom reach: NaN, ties, signed zeros, storage, and sizes that export did not see."""

import math

import numpy as np
import pytest

import dynvm
from tests.support import machine

torch = pytest.importorskip("torch")

from tests.frontend.torch.comparing import agrees, exported, long, tensor  # noqa: E402

SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 2.5, 1e30, math.inf, -math.inf, math.nan])


def integers(*values):
    return torch.tensor(values, dtype=torch.int64)


@long
def test_angles_signs_and_lengths_of_special_values():
    def function(x):
        y = x[:, None]
        return torch.atan2(y, x), torch.atan2(y, x).signbit() & ~y.isnan() & ~x.isnan(), torch.hypot(y, x).log()

    agrees(function, (SPECIAL,))


@long
def test_logarithms_of_powers_are_whole():
    twos, tens = 2.0 ** torch.arange(-120, 120), torch.tensor([10.0**power for power in range(11)])
    agrees(lambda a, b: (a.log2().floor(), a.double().log2().ceil(), b.log10().floor()), (twos, tens), tolerance=0)


@long
def test_integer_powers_wrap():
    agrees(lambda a, b: (a[:, None] ** b, a**70), (integers(-3, -1, 0, 1, 2, 7), integers(-3, -2, 0, 1, 5, 70)))


@long
def test_order_with_nan_and_ties():
    def function(x):
        medians = x.median(1), x.nanmedian(1)[0], x.median(), x.nanmedian()
        return x.cummax(1), x.cummin(0), medians, x.kthvalue(1, 1)[0], torch.bucketize(x, torch.tensor([1.0, 1, 3]))

    nan = math.nan
    ties = torch.tensor([[1, 3, 3, 1, 2, 2], [2, nan, 5, nan, 1, 0], [nan] * 6])
    agrees(function, (ties,), (tensor(1, 1),), (tensor(0, 2),), (tensor(3, 300),))


def test_counts_decide_sizes():
    def function(x):
        runs = x.unique_consecutive(return_inverse=True, return_counts=True)
        return runs, x.bincount(minlength=2), (x * 2).repeat_interleave(x), x.nonzero_static(size=3)

    agrees(function, (integers(0, 3, 3, 0, 1, 0),), (integers(0),), (integers(),))


@long
def test_counts_cannot_be_negative():
    vm = machine(exported(torch.repeat_interleave, integers(1, 2)))
    with pytest.raises(dynvm.ShapeError, match="the number of repeats runs from -1 to 2"):
        vm(integers(2, -1))


@long
def test_diagonals_and_windows_at_other_sizes():
    def function(x):
        y = x.clone()
        y.diagonal(-1, 2, 0).mul_(2)
        return y, x.diagonal(1), torch.diag_embed(x, -1, 0, 2), x.unfold(1, 2, 3)

    agrees(function, (tensor(4, 9, 5),), (tensor(6, 12, 8),))


@long
def test_strides_address_the_storage():
    def function(x):
        shifted = x[1:]
        return x.t().as_strided((2, 2), (1, 2), 1), shifted.as_strided((3,), (1,)), (x.t() + 1).as_strided((4,), (1,))

    agrees(function, (tensor(3, 4),), (tensor(5, 3),))
    with pytest.raises(dynvm.UnsupportedError, match="skips or repeats elements"):
        dynvm.compile(exported(lambda x: x[:, ::2].as_strided((2,), (1,)), tensor(4, 6)))


@long
def test_bits_under_other_dtypes():
    def function(x):
        raw = x.view(torch.uint8)
        return x.view(torch.int32), raw, x.view(torch.int64), raw.view(torch.float32), x.half().view(torch.int16)

    agrees(function, (tensor(3, 4),), (tensor(2, 8),), tolerance=0)


@long
def test_associative_scan():
    def pointwise(x):
        return torch.ops.higher_order.associative_scan(lambda a, b: [a + b], [x], ())[0]

    vm = machine(exported(pointwise, tensor(4, 3)))
    for x in tensor(5, 3), tensor(1, 2):
        np.testing.assert_allclose(vm(x), x.cumsum(0), atol=1e-5)


@long
def test_random_numbers_have_their_distributions():
    def function(x, weights):
        drawn = torch.rand_like(x), torch.normal(x + 2, 3), torch.randint(-2, 5, x.shape), torch.bernoulli(x + 0.25)
        picks = weights.multinomial(x.shape[0], True), weights.expand(x.shape[0], -1).multinomial(2)[:, 0]
        return *drawn, *picks, x.clone().exponential_(2), torch.randperm(x.shape[0])

    inputs = torch.zeros(50_000), torch.tensor([1.0, 0, 3])
    vm = machine(exported(function, *inputs))
    torch.manual_seed(0)
    first, second = vm(*inputs), vm(*inputs)
    for ours, again, theirs in zip(first, second, function(*inputs), strict=True):
        theirs = theirs.numpy()
        assert ours.dtype == theirs.dtype and not np.array_equal(ours, again)
        np.testing.assert_allclose([ours.mean(), ours.std()], [theirs.mean(), theirs.std()], atol=0.06 * theirs.std())
    assert sorted(first[-1]) == list(range(50_000))


def test_a_product_that_is_known_to_be_empty():
    agrees(lambda a, b: (a @ b, b.t() @ a.t()), (tensor(0, 5), tensor(5, 10)))
