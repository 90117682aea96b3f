"""Converters for what ONNX Runtime's optimiser writes into diffusion models. Only its GPU providers run these."""

from dynvm.frontend.onnx.registry import converts_extension, one_of
from dynvm.ops import activations, normalisation, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor
from dynvm.ops.gelu import gelu
from dynvm.ops.operands import plus, positive, ranked, shaped, stretchable, widened


@converts_extension("com.microsoft.BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return ew.add(plus(x, bias), shaped(skip, "skip", *x.shape))


@converts_extension("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    half = ranked(x, "the input", 3)[2] // 2
    value, gate = views.split(plus(x, bias), 2, [half, half])
    return activations.gated(gelu, gate, value)


@converts_extension("com.microsoft.GroupNorm")
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    """An `activation` of 1 is SiLU. `gamma` and `beta` may be wider than `x`."""
    ranked(x, "the input", 4)
    (wide,) = widened(views.move_axis(x, 3, 1) if channels_last else x)

    def by_channel(vector: Tensor, what: str) -> Tensor:
        return views.unsqueeze(ew.cast(shaped(vector, what, wide.shape[1]), wide.dtype), [1, 2])

    grouped = normalisation.in_groups(wide, positive(groups, "groups"))
    normal = views.with_shape(normalisation.standardise(grouped, [2], epsilon), wide.shape)
    y = ew.add(ew.multiply(normal, by_channel(gamma, "gamma")), by_channel(beta, "beta"))
    if one_of(activation, "activation", 0, 1):
        y = activations.silu(y)
    return ew.cast(views.move_axis(y, 1, 3) if channels_last else y, x.dtype)


@converts_extension("com.microsoft.SkipGroupNorm")
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    ranked(x, "the input", 4)
    image_axes = [1, 2] if channels_last else [2, 3]
    if len(ranked(skip, "skip", 2, 4)) == 2:
        skip = views.unsqueeze(skip, image_axes)
    total = ew.add(x, stretchable(skip, "skip", *x.shape))
    if bias is not None:
        channels = x.shape[3 if channels_last else 1]
        total = ew.add(total, views.unsqueeze(shaped(bias, "the bias", channels), [0, *image_axes]))
    y = group_norm(
        total, gamma, beta, activation=activation, groups=groups, channels_last=channels_last, epsilon=epsilon
    )
    return [y, total]
