"""Converters for the fused operators that ONNX Runtime's optimiser writes. They mean what they mean on its CPU."""

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.registry import converts_extension, one_of
from dynvm.ir.dtypes import float32, int32
from dynvm.ops import activations, indexing, normalisation, reductions, views
from dynvm.ops import elementwise as ew
from dynvm.ops.block_weights import block_quantised_matmul, stored_weights
from dynvm.ops.builder import Tensor
from dynvm.ops.creation import full, positions
from dynvm.ops.gelu import gelu
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import plus, ranked, shaped, stretchable, widened
from dynvm.ops.quantisation import per_tensor


@converts_extension("com.microsoft.Gelu")
def plain_gelu(x: Tensor) -> Tensor:
    return ew.cast(gelu(*widened(x)), x.dtype)


@converts_extension("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return ew.cast(gelu(plus(*widened(x, bias))), x.dtype)


@converts_extension("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ew.cast(gelu(plus(*widened(x, bias)), approximate=True), x.dtype)


@converts_extension("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha)


@converts_extension("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    if (transBatchA or transBatchB) and not a.ndim == b.ndim >= 3:
        raise ShapeError(f"to transpose batches, {list(a.shape)} and {list(b.shape)} need the same rank, at least 3")

    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = views.move_axis(x, 0, -2) if batch else x
        return views.move_axis(x, -1, -2) if matrix and x.ndim > 1 else x

    left, right = widened(a, b)
    product = matmul(arranged(left, transBatchA, transA), arranged(right, transBatchB, transB))
    return ew.cast(product if alpha == 1 else ew.multiply(product, alpha), a.dtype)


@converts_extension("com.microsoft.TransposeMatMul")
def transpose_matmul(a: Tensor, b: Tensor, *, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    return fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB)


@converts_extension("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(matmul(x, weights), bias)


@converts_extension("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` is the narrowest type that `a` may be rounded to. Only 4, which means int8, is made use of."""
    one_of(weight_prepacked, "weight_prepacked", 0)
    one_of(bits, "bits", 2, 4, 8)
    if block_size < 16 or block_size.bit_count() != 1:
        raise ModelError(f"block_size is {block_size}, but must be a power of two from 16")
    weights = stored_weights(b, scales, zeros, K, N, block_size, bits)
    return block_quantised_matmul(a, weights, bias, g_idx, rough=accuracy_level == 4)


def _normalised(total: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    normal = normalisation.standardise(total, [-1], epsilon)
    return plus(ew.multiply(normal, shaped(gamma, "gamma", total.shape[-1])), beta, "beta")


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return plus(ew.add(x, views.expand(stretchable(skip, "skip", *ranked(x, "the input", 2, 3)), x.shape)), bias)


@converts_extension("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    wide, skip, gamma, beta, bias = widened(x, skip, gamma, beta, bias)
    total = _with_skip(wide, skip, bias)
    y = _normalised(total, gamma, beta, epsilon)
    mean, inverse = normalisation.statistics(total, [-1], epsilon)
    return [ew.cast(y, x.dtype), ew.cast(mean, float32), ew.cast(inverse, float32), ew.cast(total, x.dtype)]


@converts_extension("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    wide, skip, gamma, bias = widened(x, skip, gamma, bias)
    total = _with_skip(wide, skip, bias)
    inverse = normalisation.inverse_root_mean_square(total, [-1], epsilon)
    y = ew.multiply(normalisation.rms_normalise(total, [-1], epsilon), shaped(gamma, "gamma", x.shape[-1]))
    return [ew.cast(y, x.dtype), full(inverse.shape, 0, float32), ew.cast(inverse, float32), ew.cast(total, x.dtype)]


@converts_extension("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """`mask_index_type` only tells ONNX Runtime's shape inference whether there is a second output.

    A negative index counts from the end, as it did in the `Gather` that this node replaced.
    """
    one_of(mask_index_type, "mask_index_type", 0, 1)
    shape, width = ranked(ids, "input_ids", 2), ranked(words, "word_embedding", 2)[1]
    if bool(segment_ids) != bool(segments):
        raise ModelError("segment_ids and segment_embedding must be given together")

    def embedded(table: Tensor, what: str, chosen: Tensor) -> Tensor:
        table = shaped(table, f"{what}_embedding", None, width)
        chosen = stretchable(chosen, f"the {what} index", *shape)
        return widened(indexing.take(table, views.expand(chosen, shape), 0))[0]

    total = ew.add(embedded(words, "word", ids), embedded(places, "position", position_ids or positions(shape, 1)))
    if segments and segment_ids:
        total = ew.add(total, embedded(segments, "segment", segment_ids))
    gamma, beta = widened(gamma, beta)
    ones = ew.cast(ew.equal(shaped(mask, "mask", *shape), 1), int32) if mask else full(shape, 0, int32)
    y = ew.cast(_normalised(total, gamma, beta, epsilon), words.dtype)
    return [y, reductions.reduce("add", ones, [1], keep=False), ew.cast(total, words.dtype)]


@converts_extension("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    place_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero: Tensor,
    place_zero: Tensor,
    segment_zero: Tensor | None,
    gamma_zero: Tensor,
    beta_zero: Tensor,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """The compiler moves each gather ahead of its table's dequantising, so the tables stay in bytes."""
    if segments and not segment_scale:
        raise ModelError("segment_embedding needs its scale")
    y, lengths, _ = embed_layer_normalization(
        ids,
        segment_ids,
        per_tensor(words, word_scale, word_zero),
        per_tensor(places, place_scale, place_zero),
        segments and segment_scale and per_tensor(segments, segment_scale, segment_zero),
        per_tensor(gamma, gamma_scale, gamma_zero),
        per_tensor(beta, beta_scale, beta_zero),
        mask,
        epsilon=epsilon,
        mask_index_type=mask_index_type,
    )
    return [y, lengths]
