"""Which kernels the GPUs' rules choose for a small IR text."""

import pytest

from dynvm.compiler.passes.selection import select_kernels
from dynvm.ir.dtypes import bfloat16, float16, float32, int8, int32, int64
from dynvm.targets.cuda.target import CudaTarget
from dynvm.targets.gpu.products.choosing import select_products
from dynvm.targets.opencl.target import OpenCLTarget
from tests.compiler.texts import parsed
from tests.targets.selecting import names, one_node, operators

CUDA, OPENCL = CudaTarget(), OpenCLTarget()


def selected(function, target=CUDA):
    with_products = select_products(function, target.machine, target.product_selector)
    return select_kernels(with_products, target.rules, target.machine)


def test_only_constant_weights_are_transposed():
    def product(right):
        inputs = ["x: float32[n, 8]", f"{right}: float32[8, 4]"]
        return selected(one_node(inputs, ["y: float32[n, 4]"], f"MatMul(x, {right})"))

    assert names(product("w")) == "Transpose DenseProduct"
    assert operators(product("w"))[-1].transposed
    assert names(product("b")) == "DenseProduct"
    assert not operators(product("b"))[-1].transposed


@pytest.mark.parametrize(("groups", "expected"), [(1, "Transpose ImplicitConv"), (8, "Conv")])
def test_a_convolution_is_a_product_unless_it_is_depthwise(groups, expected):
    inputs = ["x: float32[n, 9, 8]", f"w: float32[3, {8 // groups}, 8]"]
    call = f"Conv(x, w, strides=(1,), dilations=(1,), before=(0,), extents=(7,), groups={groups})"
    assert names(selected(one_node(inputs, ["y: float32[n, 7, 8]"], call))) == expected


@pytest.mark.parametrize(
    ("target", "left", "right", "operand"),
    [
        (CUDA, float16, float16, float16),
        (CUDA, bfloat16, bfloat16, bfloat16),
        (CUDA, float16, bfloat16, float32),
        (OPENCL, float16, float16, float32),
    ],
)
def test_tensor_cores_take_operands_of_one_narrow_type(target, left, right, operand):
    given = parsed(f"""
        def main(a: {left}[64, 32], b: {right}[32, 16]):
            wide_a: float32[64, 32] = Decode(a, source={left})
            wide_b: float32[32, 16] = Decode(b, source={right})
            y: float32[64, 16] = MatMul(wide_a, wide_b)
            return {{'y': y}}
        """)
    *widening, product = operators(selected(given, target))
    assert product.arithmetic.operand is operand
    assert len(widening) == (2 if operand is float32 else 0)


def test_cuda_multiplies_bytes_as_they_are():
    given = one_node(["a: uint8[n, 32]", "b: int8[32, 16]"], ["y: int32[n, 16]"], "ByteMatMul(a, b)")
    assert names(selected(given)) == "BlockMatMul"
    assert operators(selected(given))[0].arithmetic.operand is int8


@pytest.mark.parametrize(("target", "kernel"), [(CUDA, "NibbleMatMul"), (OPENCL, "DenseProduct")])
def test_cuda_keeps_weights_of_four_bits_packed(target, kernel):
    given = parsed("""
        def main(x: float32[3, 64]):
            levels: uint8[8, 32] = Constant(array=array(uint8[8, 32]))
            scales: float32[8, 2] = Constant(array=array(float32[8, 2]))
            c: float32[8, 64] = DequantiseBlocks(levels, scales, format=BlockFormat(64, 32, 4, float32))
            w: float32[64, 8] = Transpose(c, order=(1, 0))
            y: float32[3, 8] = MatMul(x, w)
            return {'y': y}
        """)
    assert names(selected(given, target)).split()[-1] == kernel


@pytest.mark.parametrize(
    ("target", "dtype", "expected"),
    [
        (CUDA, "float16", "NativeEncode NativeDecode"),
        (CUDA, "bfloat16", "NativeEncode Decode"),
        (OPENCL, "float16", "Encode Decode"),
    ],
)
def test_cuda_converts_halves_with_its_own_instructions(target, dtype, expected):
    given = parsed(f"""
        def main(x: float32[8]):
            narrow: {dtype}[8] = Encode(x, to={dtype})
            y: float32[8] = Decode(narrow, source={dtype})
            return {{'y': y}}
        """)
    assert names(selected(given, target)) == expected


@pytest.mark.parametrize(
    ("rows", "length", "expected"), [(2, "n", "ReduceChunks FinishReduce"), (2, 1000, "Reduce"), (100, "n", "Reduce")]
)
def test_a_few_long_rows_are_reduced_in_chunks(rows, length, expected):
    given = one_node(
        [f"x: float32[{rows}, {length}]"], [f"y: float32[{rows}, 1]"], "Reduce(x, combine='add', axes=(1,))"
    )
    assert names(selected(given)) == expected


@pytest.mark.parametrize(("parts", "expected"), [(24, "Concat"), (30, "Concat Concat FinishConcat")])
def test_a_concat_of_many_parts_is_done_in_stages(parts, expected):
    given = one_node(["x: float32[2]"], [f"y: float32[{2 * parts}]"], f"Concat({'x, ' * parts}axis=0)")
    assert names(selected(given)) == expected


@pytest.mark.parametrize(
    ("scan", "length", "expected"),
    [("CumSum", 4, "SumChunks"), ("CumSum", "n", "SumChunks SumChunks AddCarries"), ("CumProd", "n", "MultiplyLines")],
)
def test_only_a_long_running_sum_needs_carries(scan, length, expected):
    call = f"{scan}(x, axis=0, exclusive=False, reverse=False)"
    assert names(selected(one_node([f"x: float32[{length}]"], [f"y: float32[{length}]"], call))) == expected


def top_k(length, k):
    outputs = [f"best: float32[1, {k}]", f"places: int64[1, {k}]"]
    return selected(one_node([f"x: float32[1, {length}]"], outputs, f"TopK(x, k={k}, largest=True)"))


def test_a_short_row_is_ranked_in_one_launch_and_a_long_one_is_sorted():
    assert names(top_k(100, 5)) == "PlaceRanked"
    assert names(top_k(4000, 4000)) == "SortTiles PlaceRanked"
    assert names(top_k(60000, 60000)) == "SortTiles MergeRuns PlaceRanked"


def test_rows_are_ordered_by_sorting_tiles():
    given = one_node(["x: float32[100, 2]"], ["order: int64[100]"], "OrderRows(x)")
    assert names(selected(given)) == "SortTiles PlaceRows"


@pytest.mark.parametrize(("length", "scans_apart"), [(4096, False), (40960, True)])
def test_one_block_scans_its_own_counts_of_nonzeros(length, scans_apart):
    given = parsed(f"""
        def main(x: float32[{length}]):
            mask: int64[{length // 64}]
            starts: int64[{length // 4096}]
            total: int64[()]
            mask, starts, total = MarkNonzero(x)
            Read(total, define=(at_most(found, {length}),))
            y: int64[1, found] = FillIndices(mask, starts, source=({length},), extents=(1, found), by_axis=True)
            return {{'y': y}}
        """)
    kernels = [name for name in names(selected(given)).split() if name not in ("Window", "Reshape", "Read")]
    assert kernels == (["MarkChunks", "ScanCounts", "FillChunks"] if scans_apart else ["MarkChunks", "FillChunks"])


@pytest.mark.parametrize(("classes", "is_listed"), [(1, False), (2, True)])
def test_suppression_gathers_its_picks_only_from_several_classes(classes, is_listed):
    inputs = ["boxes: float32[1, 50, 4]", f"scores: float32[1, {classes}, 50]", "limit: float32[()]"]
    outputs = [f"picks: int64[{5 * classes}, 3]", "count: int64[()]"]
    call = "NonMaxSuppression(boxes, scores, limit, limit, limit=5, filtered=False, centred=False)"
    kernels = names(selected(one_node(inputs, outputs, call))).split()
    assert kernels[:2] == ["PlaceRanked", "SweepBoxes"]
    assert ("ListBoxes" in kernels) == is_listed


def scatter(updates, dtype="float32", combine="set"):
    inputs = [f"x: {dtype}[9]", f"at: int64[{updates}]", f"new: {dtype}[{updates}]"]
    return one_node(inputs, [f"y: {dtype}[9]"], f"ScatterAlong(x, at, new, axis=0, combine={combine!r})")


@pytest.mark.parametrize(
    ("updates", "dtype", "combine", "expected"),
    [
        (1, "float32", "set", "ApplyUpdates"),
        (100, "float32", "set", "ClaimSlots ApplyUpdates"),
        ("n", "float32", "set", "ClaimSlots SettleClaims ApplyUpdates"),
        ("n", "float32", "add", "ApplyUpdates"),
        ("n", "int8", "add", "Cast Cast ApplyUpdates Cast"),
    ],
)
def test_a_scatter_settles_which_update_wins_only_if_they_may_collide(updates, dtype, combine, expected):
    assert names(selected(scatter(updates, dtype, combine))) == expected


def test_bools_are_added_by_their_maximum():
    assert operators(selected(scatter("n", "bool", "add")))[2].of.combine == "max"


@pytest.mark.parametrize(("target", "numbers"), [(CUDA, int64), (OPENCL, int32)])
def test_claims_are_as_wide_as_the_machines_atomics(target, numbers):
    assert operators(selected(scatter("n"), target))[0].numbers is numbers
