"""The GPUs' passes, as IR text before and after."""

import textwrap

import attrs

from dynvm.compiler.passes.fusion import fuse
from dynvm.compiler.passes.layers import merge_layers, reshape_before_layers
from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.gpu.machines import CudaGpu
from dynvm.ir.dtypes import bfloat16, float16
from dynvm.ir.graph_text import format_function
from dynvm.targets.cuda.launching.blas import offer_products_to_blas
from dynvm.targets.cuda.launching.counts import keep_counts_on_device
from dynvm.targets.cuda.launching.grouping import group_launches
from dynvm.targets.cuda.rounding import round_operands
from tests.compiler.texts import parsed, rewrites
from tests.targets.selecting import names

FLOATS = "arithmetic=Arithmetic(operand=float32, sums=float32, has_intrinsics=True, shared_bytes=49152)"

TWO_LAYERS = f"""
    def main(x: float32[3, 1]):
        wq: float32[2, 1] = Constant(array=array(float32[2, 1], (1.0, 2.0)))
        wk: float32[1, 1] = Constant(array=array(float32[1, 1], (3.0,)))
        q: float32[3, 2] = DenseProduct(x, wq, {FLOATS}, transposed=True)
        k: float32[3, 1] = DenseProduct(x, wk, {FLOATS}, transposed=True)
        y: float32[2, 3] = Transpose(q, order=(1, 0))
        z: float32[1, 3] = Transpose(k, order=(1, 0))
        return {{'y': y, 'z': z}}
    """


def test_layers_with_one_input_become_one_product():
    rewrites(
        lambda function: remove_dead_code(merge_layers(function)),
        TWO_LAYERS,
        f"""
        def main(x: float32[3, 1]):
            wq: float32[2, 1] = Constant(array=array(float32[2, 1], (1.0, 2.0)))
            wk: float32[1, 1] = Constant(array=array(float32[1, 1], (3.0,)))
            w: float32[3, 1] = Concat(wq, wk, axis=0)
            both: float32[3, 3] = DenseProduct(x, w, {FLOATS}, transposed=True)
            q: float32[3, 2] = Window(both, starts=(0, 0), steps=(1, 1), extents=(3, 2))
            k: float32[3, 1] = Window(both, starts=(0, 2), steps=(1, 1), extents=(3, 1))
            y: float32[2, 3] = Transpose(q, order=(1, 0))
            z: float32[1, 3] = Transpose(k, order=(1, 0))
            return {{'y': y, 'z': z}}
        """,
    )


def test_a_layer_whose_result_is_returned_is_not_merged():
    text = TWO_LAYERS.replace("'z': z", "'z': z, 'k': k")
    rewrites(merge_layers, text, text)


def test_a_reshape_moves_before_its_layer():
    rewrites(
        lambda function: remove_dead_code(reshape_before_layers(function)),
        f"""
        def main(x: float32[6, 1]):
            w: float32[2, 1] = Constant(array=array(float32[2, 1], (1.0, 2.0)))
            flat: float32[6, 2] = DenseProduct(x, w, {FLOATS}, transposed=True)
            stacked: float32[2, 3, 2] = Reshape(flat, extents=(2, 3, 2))
            y: float32[2, 3, 2] = Map(stacked, function='exp')
            return {{'y': y}}
        """,
        f"""
        def main(x: float32[6, 1]):
            w: float32[2, 1] = Constant(array=array(float32[2, 1], (1.0, 2.0)))
            rows: float32[2, 3, 1] = Reshape(x, extents=(2, 3, 1))
            stacked: float32[2, 3, 2] = DenseProduct(rows, w, {FLOATS}, transposed=True)
            y: float32[2, 3, 2] = Map(stacked, function='exp')
            return {{'y': y}}
        """,
    )


# Rounding


def rounding_to(half):
    return lambda function: round_operands(attrs.evolve(function, in_halves={"product": half}), CudaGpu())


BOUNDED_BY_UNBOUNDED = """
    def main(a: float32[8, 4], b: float32[4, 2]):
        t: float32[8, 4] = Map(a, function='tanh')
        y: float32[8, 2] = MatMul(t, b, at='product')
        return {'y': y}
    """


def test_operands_that_fit_are_just_rounded():
    rewrites(
        rounding_to(bfloat16),
        BOUNDED_BY_UNBOUNDED,
        """
        def main(a: float32[8, 4], b: float32[4, 2]):
            t: float32[8, 4] = Map(a, function='tanh')
            narrow_t: bfloat16[8, 4] = Encode(t, to=bfloat16)
            wide_t: float32[8, 4] = Decode(narrow_t, source=bfloat16)
            narrow_b: bfloat16[4, 2] = Encode(b, to=bfloat16)
            wide_b: float32[4, 2] = Decode(narrow_b, source=bfloat16)
            y: float32[8, 2] = MatMul(wide_t, wide_b)
            return {'y': y}
        """,
    )


def test_only_the_operand_that_may_overflow_float16_is_scaled():
    result = rounding_to(float16)(parsed(BOUNDED_BY_UNBOUNDED))
    assert names(result).startswith("Map Encode Decode Map")
    assert names(result).endswith("Map Encode Decode MatMul Map")
    assert result.body.nodes[-1].inputs[1].shape == (1, 2)  # There is a factor for each column of `b`.


def test_a_product_declared_in_float32_is_not_rounded():
    text = BOUNDED_BY_UNBOUNDED.replace("'product'", "'another'")
    rewrites(rounding_to(float16), text, text)


# The passes after fusion. Their nodes are printed but not parsed, so the text after is compared as it stands.


def launches_as(step, before, after):
    result = step(remove_dead_code(fuse(parsed(before), stage=False)))
    assert format_function(result, origins=False).strip() == textwrap.dedent(after).strip()


def keeps_launches(step, text):
    fused = remove_dead_code(fuse(parsed(text), stage=False))
    assert format_function(step(fused)) == format_function(fused)


TWO_KERNELS = """
    def main(a: float32[n], b: float32[m]):
        define(n, m)
        y: float32[n] = Map(a, function='exp')
        z: float32[m] = Map(b, function='exp')
        return {'y': y, 'z': z}
    """


def test_independent_nodes_with_one_kernel_are_grouped():
    launches_as(
        group_launches,
        TWO_KERNELS,
        """
        def main(a: float32[n], b: float32[m]):
            define(n, m)
            y: float32[n]
            z: float32[m]
            with Group() as [y, z]:
                def block():
                    y: float32[n]
                    with Fused(a) as [y]:
                        def block(a_1: float32[n]):
                            y_1: float32[n] = Map(a_1, function='exp')
                            return y_1
                    z: float32[m]
                    with Fused(b) as [z]:
                        def block(b_1: float32[m]):
                            z_1: float32[m] = Map(b_1, function='exp')
                            return z_1
                    return y, z
            return {'y': y, 'z': z}
        """,
    )


def test_kernels_that_differ_or_depend_on_each_other_are_not_grouped():
    keeps_launches(group_launches, TWO_KERNELS.replace("b, function='exp'", "b, function='log'"))
    keeps_launches(group_launches, TWO_KERNELS.replace("z: float32[m] = Map(b", "z: float32[n] = Map(y"))


COUNTED = """
    def main(x: float32[n], k: int64[()]):
        define(n)
        count: int64[()] = Map(k, function='abs')
        Read(count, define=(at_most(m, n),))
        head: float32[m] = Window(x, starts=(0,), steps=(1,), extents=(m,))
        y: float32[m] = Map(head, function='exp')
        return {'y': y}
    """


def test_a_bounded_count_is_read_only_after_the_kernel_that_uses_it():
    counts = "counts=((m, least_m, most_m, waited, ''),)"
    affordable = "affordable=min(1 - (16777217 <= n), 1 - (spare <= 4 * min(16777216, n)))"
    symbols = "define=(at_most(m, n), least_m, most_m, at_most(waited, 1))"
    launches_as(
        keep_counts_on_device,
        COUNTED,
        f"""
        def main(x: float32[n], k: int64[()]):
            define(n)
            count: int64[()]
            with Fused(k) as [count]:
                def block(k_1: int64[()]):
                    count_1: int64[()] = Map(k_1, function='abs')
                    return count_1
            Setting(number=1, define=(spare,))
            Estimate(count, {counts}, spans=((0, n),), {affordable}, checks=(), {symbols})
            y: float32[m]
            with Counted(x, count, {counts}, offsets=(0,)) as [y]:
                def block(x_1: float32[n]):
                    head: float32[m] = Window(x_1, starts=(0,), steps=(1,), extents=(m,))
                    y_1: float32[m] = Map(head, function='exp')
                    return y_1
            Settle(count, {counts}, checks=())
            return {{'y': y}}
        """,
    )


def test_a_count_that_the_caller_gives_is_read_at_once():
    keeps_launches(keep_counts_on_device, COUNTED.replace("Read(count", "Read(k"))


PRODUCT = f"""
    def main(a: float32[n, 64], b: float32[64, 64]):
        define(n)
        p: float32[n, 64] = DenseProduct(a, b, {FLOATS}, transposed=False)
        y: float32[n, 64] = Map(p, function='exp')
        return {{'y': y}}
    """


def test_a_product_that_may_be_large_is_offered_to_the_library():
    launches_as(
        offer_products_to_blas,
        PRODUCT,
        f"""
        def main(a: float32[n, 64], b: float32[64, 64]):
            define(n)
            Setting(number=0, define=(at_most(has_blas, 1),))
            y: float32[n, 64]
            with Either(condition=min(has_blas, (134217728 <= 4096 * select((33 <= n), n, 0)))) as [y]:
                def block():
                    p: float32[n, 64]
                    with Fused(a, b) as [p]:
                        def block(a_1: float32[n, 64], b_1: float32[64, 64]):
                            p_1: float32[n, 64] = LibraryProduct(a_1, b_1, dimensions=(1, n, 64, 64), transposed=False)
                            return p_1
                    y_1: float32[n, 64]
                    with Fused(p) as [y_1]:
                        def block(p_2: float32[n, 64]):
                            y_2: float32[n, 64] = Map(p_2, function='exp')
                            return y_2
                    return y_1
                def block():
                    y_3: float32[n, 64]
                    with Fused(a, b) as [y_3]:
                        def block(a_2: float32[n, 64], b_2: float32[64, 64]):
                            p_3: float32[n, 64] = DenseProduct(a_2, b_2, {FLOATS}, transposed=False)
                            y_4: float32[n, 64] = Map(p_3, function='exp')
                            return y_4
                    return y_3
            return {{'y': y}}
        """,
    )


def test_a_product_that_is_always_small_is_not():
    keeps_launches(offer_products_to_blas, PRODUCT.replace("define(n)", "define(at_most(n, 100))"))
