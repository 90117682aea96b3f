"""PyTorch's own samples for its operators (OpInfo), exported with open sizes and compared with eager PyTorch.

`make test` tries a few operators. `make test-torch` tries all, each in float32 and in one more dtype.
"""

import itertools
import zlib

import numpy as np
import pytest

import dynvm
from tests.support import assert_same, machine

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # PyTorch's samples import it.

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

from tests.frontend.torch.comparing import LONG, exported  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

FEW = "as_strided atan2 bucketize cummax diagonal_scatter masked_scatter median unfold unique_consecutive".split()
OTHER_DTYPES = torch.int64, torch.bool, torch.float16, torch.float64
# Beyond core ATen, no sample may be refused for these.
PROMISED = {
    *("_unique2", "unique_dim", "unique_consecutive", "masked_select", "bincount", "repeat_interleave", "histc"),
    *("searchsorted", "bucketize", "nonzero_static", "cummax", "cummin", "cumprod", "kthvalue", "median"),
    *("logcumsumexp", "_assert_scalar", "_assert_async", "_assert_tensor_metadata", "sym_constrain_range_for_size"),
}
OPEN_TIES = {"topk", "kthvalue", "sort", "argsort"}  # PyTorch does not say which of equal elements their indices name.
# In float16, PyTorch normalises a single element to a rounding error where the result is exactly 0.
OTHER_DTYPE_OF = {"native_layer_norm": torch.float64}


def cases():
    for op in op_db:
        if "empty" in op.name or not (LONG or op.full_name in FEW):
            continue
        supported = op.supported_dtypes("cpu")
        if torch.float32 in supported:
            yield pytest.param(op, torch.float32, id=op.full_name)
        if LONG and (others := [dtype for dtype in OTHER_DTYPES if dtype in supported]):
            dtype = OTHER_DTYPE_OF.get(op.name, others[zlib.crc32(op.full_name.encode()) % len(others)])
            yield pytest.param(op, dtype, id=f"{op.full_name}-{dtype}")


def as_function(op, sample):
    """A function of the sample's tensors alone, and those tensors."""
    leaves, layout = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        given = iter(tensors)
        first, rest, named = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], layout)
        return tuple(pytree.tree_leaves(op.op(first, *rest, **named)))

    return function, [x.detach().clone() for x in leaves if torch.is_tensor(x)]


def operators_in(program):
    return [node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]


def is_promised(program):
    try:
        operators = operators_in(program.run_decompositions())
    except Exception:
        return False
    return all(torch.Tag.core in op.tags or op._opname in PROMISED for op in operators) and not any(
        torch.Tag.nondeterministic_seeded in op.tags or "_fft_" in op._opname for op in operators
    )


def draws(program):
    """Dropout, attention and recurrent layers count as seeded too, but are compiled only where they draw nothing."""
    words = "rand", "normal", "uniform", "bernoulli", "multinomial", "exponential", "geometric", "cauchy"
    seeded = (op for op in operators_in(program) if torch.Tag.nondeterministic_seeded in op.tags)
    return any(word in op._opname for op in seeded for word in words)


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_samples(op, dtype):
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 60))
    count = 3 if LONG and dtype is torch.float32 else 1
    compared = 0
    for sample in samples[len(samples) // (2 * count) :: max(len(samples) // count, 1)][:count]:
        try:
            function, inputs = as_function(op, sample)
            arrays = [x.numpy() for x in inputs]
            expected = [y.numpy() for y in function(*(x.clone() for x in inputs))]
            program = exported(function, *inputs)
        except Exception:  # PyTorch itself cannot export it, or it is no function of dense tensors.
            assert LONG
            continue
        if any(np.iscomplexobj(each) for each in (*arrays, *expected)):
            continue
        try:
            vm = machine(program)
        except dynvm.UnsupportedError:
            if is_promised(program):
                raise
            continue
        actual = vm.run(dict(zip(program.graph_signature.user_inputs, arrays)))
        if draws(program):
            assert [(y.shape, y.dtype) for y in actual] == [(y.shape, y.dtype) for y in expected]
        elif op.name in OPEN_TIES and dtype not in (torch.float32, torch.float64):
            assert_same(actual[:-1], expected[:-1])
        else:
            assert_same(actual, expected, 1e-2 if dtype is torch.float16 else 1e-4)
        compared += 1
    if not compared:
        assert LONG
        pytest.skip("no sample can be exported with only operators that are supported")
