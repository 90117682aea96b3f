"""The layers of `torch.nn`, at sizes and values that PyTorch's own samples leave out."""

import math

import pytest

from dynvm.errors import ShapeError
from tests.support import assert_same, machine

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.export._patches import (  # noqa: E402
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)
from torch.nn import functional as F  # noqa: E402

from tests.frontend.torch.comparing import agrees, exported, long, tensor  # noqa: E402


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def spoiled(x):
    """With many ties, and some NaNs and infinities."""
    return x.round().masked_fill(x > 1.2, math.nan).masked_fill(x < -0.7, -math.inf)


@long
def test_the_place_of_a_peak_is_the_last_nan_or_the_first_tie():
    def function(x):
        return F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.adaptive_max_pool2d(x, (3, 4), True)

    agrees(function, *((spoiled(tensor(2, *image)),) for image in [(9, 11), (14, 12), (10, 7)]))


def test_adaptive_bins_follow_the_size():
    agrees(
        lambda x: F.adaptive_avg_pool2d(x, (3, 5)), *((tensor(2, 3, *image),) for image in [(7, 11), (17, 8), (2, 3)])
    )


@long
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolation_at_any_size(mode):
    def function(x):
        return F.interpolate(x, scale_factor=(1.1, 2.05), mode=mode), F.interpolate(x, (21, 14), mode=mode)

    images = [(12, 22), (7, 6), (9, 18), (130, 19)]
    agrees(function, *((tensor(2, 2, *image),) for image in images), tolerance=1e-4)


@long
def test_antialiasing_in_float64():
    def function(x):
        return F.interpolate(x, (5, 9), mode="bicubic", antialias=True)

    agrees(function, *((tensor(2, 2, *image).double(),) for image in [(12, 22), (3, 9)]), tolerance=1e-12)


def test_a_negative_pad_still_feeds_the_other_end():
    def function(x):
        return [F.pad(x, (-2, 3), mode) for mode in ("reflect", "replicate")]

    agrees(function, (tensor(2, 3, 5),))


@long
def test_a_place_is_reflected_before_it_is_rounded():
    def function(x, grid):
        return [F.grid_sample(x, grid, "nearest", "reflection", corners) for corners in (False, True)]

    agrees(function, (tensor(2, 2, 4, 5), (tensor(2, 6, 6, 2) * 8).round() / 4))


@long
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags_that_are_empty_or_hold_only_padding(mode):
    def function(indices, weight, offsets):
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=-2, include_last_offset=True)

    indices = torch.tensor([0, 1, 2, 4, 4, 5, 3, 2])
    agrees(function, (indices, spoiled(tensor(6, 9)), torch.tensor([0, 0, 3, 5, 8, 8])))


@long
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {}), (nn.GRU, {"batch_first": True})],
)
def test_recurrent_layers_at_any_length(kind, options):
    layer = kind(4, 6, num_layers=2, bidirectional=True, **options).eval()
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        program = exported(layer, tensor(5, 3, 4))
    vm = machine(program)
    for x in tensor(5, 3, 4), tensor(9, 2, 4):
        expected = torch.utils._pytree.tree_leaves(layer(x))
        assert_same(vm.run({program.graph_signature.user_inputs[0]: x}), [each.numpy() for each in expected])


@long
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, proj_size=2, bias=False),
        lambda: nn.RNN(4, 6, nonlinearity="relu"),
        lambda: nn.LSTMCell(4, 6),
        lambda: nn.GRUCell(4, 6),
    ],
)
def test_other_recurrent_modules(make):
    agrees(make().eval(), (tensor(3, 4),))


@long
def test_fused_attention_and_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
    attention = layer.self_attn
    heads = (8, 2, attention.in_proj_weight, attention.in_proj_bias, *attention.out_proj.parameters())
    rest = [each for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for each in part.parameters()]

    def function(x, hidden):
        encoded = torch._transformer_encoder_layer_fwd(x, *heads, True, False, 1e-5, *rest, hidden, 1)
        return encoded, torch._native_multi_head_attention(x, x, x, *heads, hidden, True, True, 1)

    agrees(function, (tensor(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [1]])))


def test_a_grouped_product_by_offsets():
    weights, x = torch.randint(-3, 4, (3, 16, 24)).bfloat16(), torch.randint(-3, 4, (9, 16)).float()
    ends = torch.tensor([2, 2, 9]).int()
    program = exported(lambda x, ends: torch._grouped_mm(x.bfloat16(), weights, ends).float(), x, ends)
    vm = machine(program)
    # The second group is empty, and the last two rows belong to none.
    expected = torch.cat([x[:2] @ weights[0].float(), x[2:7] @ weights[2].float(), torch.zeros(2, 24)])
    assert_same(vm(x.numpy(), torch.tensor([2, 2, 7]).int().numpy()), expected.numpy())
    with pytest.raises(ShapeError, match="the offsets must rise"):
        vm(x.numpy(), torch.tensor([3, 2, 7]).int().numpy())
