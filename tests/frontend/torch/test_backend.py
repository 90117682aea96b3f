"""`torch.compile(backend="dynvm")`, beside eager PyTorch."""

import copy

import numpy as np
import pytest

import dynvm

torch = pytest.importorskip("torch")

from torch._dynamo.utils import counters  # noqa: E402

from dynvm.dynamo import calling  # noqa: E402
from tests.frontend.torch.comparing import long, tensor  # noqa: E402


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """The names of the inputs of each executable that has been compiled. Tests run without gradients."""
    seen, compile_module = [], calling.compile_module

    def counted(module, target):
        seen.append([param.name for param in module.entries["main"].body.params])
        return compile_module(module, target)

    monkeypatch.setattr(calling, "compile_module", counted)
    torch.compiler.reset()  # Once a function has 8 graphs, Dynamo runs it eagerly and never calls the back end.
    counters.clear()
    with torch.no_grad():
        yield seen


def fast(function):
    return torch.compile(function, backend="dynvm", dynamic=True)


def same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


class Layer(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)
        self.register_buffer("scale", torch.rand(width))

    def forward(self, x):
        return self.linear(x) * self.scale


def test_one_graph_and_one_compile_serve_all_sizes_and_data(compiles):
    def function(x):
        kept = x[x > 0]
        return kept, x.new_ones((x < 0).sum().item()), kept.shape[0]

    compiled = fast(function)
    for x in tensor(3, 3), tensor(5, 2), -tensor(4, 7).abs():
        same(compiled(x), function(x))
    assert len(compiles) == 1 and not counters["graph_break"]

    torch.compile(lambda x: x.nonzero() + 1, backend="eager")(x)
    assert counters["graph_break"]


def test_every_change_to_a_weight_is_noticed(compiles):
    module, x = Layer(), tensor(3, 4)
    compiled = fast(module)
    same(compiled(x), module(x))
    module.linear.weight.data_ptr()  # It could have been written through, but was not.
    same(compiled(x), module(x))
    assert [len(inputs) for inputs in compiles] == [1]

    for _ in range(4):
        module.linear.weight.data.mul_(2)
        same(compiled(x), module(x))
    assert [len(inputs) for inputs in compiles] == [1, 1, 2]

    alias = module.scale.numpy()
    for _ in range(2):
        same(compiled(x), module(x))
        alias += 1


@long
@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.linear.bias.add_(1),
        lambda module: module.load_state_dict(Layer().state_dict()),
        lambda module: module.load_state_dict(Layer().state_dict(), assign=True),
        lambda module: setattr(module.linear.weight, "data", torch.rand(4, 4)),
        lambda module: setattr(module.linear, "weight", torch.nn.Parameter(torch.rand(4, 4))),
        lambda module: np.from_dlpack(module.scale).fill(np.random.rand()),
        lambda module: torch.nn.init.normal_(module.linear.weight),
    ],
)
def test_a_change_reaches_each_graph_that_reads_the_weight(change):
    torch.compiler.reset()
    module, inputs = Layer(), (tensor(3, 4), tensor(1, 4))
    compiled = fast(module)
    for _ in range(4):
        same([compiled(x) for x in inputs], [module(x) for x in inputs])
        change(module)


@long
def test_modules_that_share_a_graph_keep_their_own_weights(compiles):
    modules, x = [Layer(5), Layer(5)], tensor(3, 5)
    for module in modules * 3:
        same(fast(module)(x), module(x))
    assert len(compiles) == 2


@long
def test_weights_in_memory_that_is_not_pytorchs_are_read_afresh():
    module, array, x = Layer(600), np.ones((600, 600), np.float32), tensor(3, 600)
    module.linear.weight.data = torch.from_numpy(array)
    with pytest.warns(UserWarning, match="reads them afresh"):
        same(fast(module)(x), module(x))
    array[5] = 0
    same(fast(module)(x), module(x))


@long
def test_writes_and_views_reach_the_callers_tensors():
    def function(x, y):
        x.add_(y)
        made = x * 2
        row, part = x[0], made.split(1, 1)[1].t()
        torch._dynamo.graph_break()
        row.zero_()
        part.fill_(7)
        return made

    ours, theirs = tensor(3, 2), tensor(3, 2)
    compiled = torch.compile(function, backend="dynvm")
    same(compiled(ours, tensor(2)), function(theirs, tensor(2)))
    same(ours, theirs)
    with pytest.raises(dynvm.UnsupportedError, match="shares memory with another"):
        compiled(ours, ours[1])


@long
def test_buffers_are_written_back():
    module = torch.nn.BatchNorm1d(4).train()
    other = copy.deepcopy(module)
    for rows in 3, 5:
        same(fast(module)(tensor(rows, 4)), other(tensor(rows, 4)))
        same(module.state_dict(), other.state_dict())


@long
def test_integers_layouts_and_modes():
    def function(x, count, scale):
        with torch.inference_mode():
            return x[:count] * scale + count

    compiled = fast(function)
    for x, count in (tensor(9, 3), 4), (tensor(3, 9).t(), 5), (tensor(9, 3), 20), (tensor(1, 3), -1), (tensor(0, 3), 0):
        same(compiled(x, count, 0.5), function(x, count, 0.5))
    with torch.inference_mode():
        module, x = Layer(6), tensor(3, 6)
        for _ in range(2):
            same(fast(module)(x), module(x))
            module.scale += 1


@long
def test_control_flow_on_a_size_that_turns_out_to_be_fixed():
    layer = Layer(7)

    def function(x):
        (y,) = torch.while_loop(lambda y: y.abs().sum() < 99, lambda y: (y * 2 + x,), (layer(x),))
        return torch.cond(y.sum() > 0, layer, torch.sin, (y,))

    for rows in 1, 3:
        same(fast(function)(tensor(rows, 7)), function(tensor(rows, 7)))


@long
def test_narrow_floats_and_autocast():
    module, x = Layer(8), tensor(3, 8)
    with torch.autocast("cpu"):
        same(fast(module.linear)(x), module.linear(x), 2e-2)
    for dtype in torch.bfloat16, torch.float16:
        same(fast(module.to(dtype))(x.to(dtype)), module(x.to(dtype)), 2e-2)


@long
def test_loops_that_are_long_enough_for_pytorchs_threads():
    module, x = Layer(256), tensor(999, 256)
    for _ in range(20):
        x = x.sin()
        same(fast(module)(x), module(x))


def test_gradients_and_unknown_operators_are_refused():
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"needs gradients.*\n  at test_backend.py:\d+"):
        fast(Layer(3))(tensor(2, 3))
    with pytest.raises(RuntimeError, match=r"not supported: aten.linalg_eig.*\n  at test_backend.py:\d+"):
        fast(lambda x: torch.linalg.eig(x)[0].real)(tensor(3, 3))
