"""Each pass, as IR text before and after."""

import functools

import numpy as np

from dynvm.compiler.emitting.storage import plan_storage
from dynvm.compiler.passes.counting import separate_counts
from dynvm.compiler.passes.entry_checks import hoist_checks
from dynvm.compiler.passes.folding import fold_constants
from dynvm.compiler.passes.fusion import fuse
from dynvm.compiler.passes.reads import gather_reads
from dynvm.compiler.passes.selection import select_kernels
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from dynvm.compiler.passes.tails import sink_result_checks
from dynvm.cpu.detection import host
from dynvm.targets.cpu.target import RULES, evaluate_on_host
from tests.compiler.texts import parsed, rewrites
from tests.support import assert_same, machine, model, noise, oracle


def test_checks_on_input_sizes_move_to_the_entry_and_settle_types():
    rewrites(
        hoist_checks,
        """
        def main(x: float32[n], k: int64[()]):
            define(n)
            y: float32[n] = Map(x, function='neg')
            Read(k, define=(count,))
            Check(condition=(count <= 9), message=message('too many'))
            Check(condition=(n == 4), message=message('not four'))
            return {'y': y}
        """,
        """
        def main(x: float32[n], k: int64[()]):
            define(n)
            Read(k, define=(count,))
            Check(condition=(count <= 9), message=message('too many'))
            Check(condition=(n == 4), message=message('not four'))
            four: float32[4] = Reshape(x, extents=(4,))
            y: float32[4] = Map(four, function='neg')
            return {'y': y}
        """,
    )


def test_a_check_in_a_branch_stays_there_and_keeps_the_branch_alive():
    text = """
        def main(x: float32[n, m]):
            define(n, m)
            with If(condition=(n == 1)):
                def block():
                    Check(condition=(m == 4), message=message('not four'))
                    return
                def block():
                    return
            return {'y': x}
        """
    rewrites(hoist_checks, text, text)
    rewrites(remove_dead_code, text, text)


def test_dead_code_goes_but_checks_and_what_they_read_stay():
    rewrites(
        remove_dead_code,
        """
        def main(x: float32[n], k: int64[()]):
            define(n)
            unused: float32[n] = Map(x, function='neg')
            nor_this: float32[n] = Map(unused, function='exp')
            size: int64[()] = Map(k, function='abs')
            Read(size, define=(count,))
            Check(condition=(count <= n), message=message('too many'))
            return {'y': x}
        """,
        """
        def main(x: float32[n], k: int64[()]):
            define(n)
            size: int64[()] = Map(k, function='abs')
            Read(size, define=(count,))
            Check(condition=(count <= n), message=message('too many'))
            return {'y': x}
        """,
    )


def test_equal_nodes_are_computed_once():
    rewrites(
        eliminate_common_subexpressions,
        """
        def main(x: float32[4]):
            a: float32[4] = Map(x, function='exp')
            b: float32[4] = Map(x, function='exp')
            c: float32[4] = Map(x, function='log')
            y: float32[4] = Map(b, c, function='add')
            return {'a': a, 'y': y}
        """,
        """
        def main(x: float32[4]):
            a: float32[4] = Map(x, function='exp')
            c: float32[4] = Map(x, function='log')
            y: float32[4] = Map(a, c, function='add')
            return {'a': a, 'y': y}
        """,
    )


def test_argwhere_counts_and_then_fills():
    rewrites(
        separate_counts,
        """
        def main(x: bool[n]):
            define(n)
            y: int64[found, 1] = ArgWhere(x, by_axis=False, define=(at_most(found, n),))
            return {'y': y}
        """,
        """
        def main(x: bool[n]):
            define(n)
            mask: int64[(n + 63) // 64]
            starts: int64[(n + 4095) // 4096]
            count: int64[()]
            mask, starts, count = MarkNonzero(x)
            Read(count, define=(at_most(found, n),))
            y: int64[found, 1] = FillIndices(mask, starts, source=(n,), extents=(found, 1), by_axis=False)
            return {'y': y}
        """,
    )


def test_a_kernel_that_reports_its_count_fills_to_the_bound():
    rewrites(
        separate_counts,
        """
        def main(b: float32[1, 9, 4], s: float32[1, 1, 9], t: float32[()]):
            y: int64[kept, 3] = NonMaxSuppression(b, s, t, t, limit=5, filtered=True, define=(at_most(kept, 5),))
            return {'y': y}
        """,
        """
        def main(b: float32[1, 9, 4], s: float32[1, 1, 9], t: float32[()]):
            room: int64[5, 3]
            count: int64[()]
            room, count = NonMaxSuppression(b, s, t, t, limit=5, filtered=True)
            Read(count, define=(at_most(kept, 5),))
            y: int64[kept, 3] = Window(room, starts=(0, 0), steps=(1, 1), extents=(kept, 3))
            return {'y': y}
        """,
    )


def test_constant_weights_are_packed_for_the_tuned_product():
    rewrites(
        functools.partial(select_kernels, rules=RULES, machine=host()),
        """
        def main(x: float32[n, 1]):
            define(n)
            w: float32[1, 2] = Constant(array=array(float32[1, 2], (1.0, 2.0)))
            y: float32[n, 2] = MatMul(x, w)
            return {'y': y}
        """,
        """
        def main(x: float32[n, 1]):
            define(n)
            w: float32[1, 2] = Constant(array=array(float32[1, 2], (1.0, 2.0)))
            panels: float32[1, 1, 2] = PackPanels(w, width=2)
            y: float32[n, 2] = PackedMatMul(x, panels, tile=Tile(height=8, width=2, lanes=2), columns=2)
            return {'y': y}
        """,
    )


def test_constants_fold_unless_they_would_grow_much():
    rewrites(
        lambda function: remove_dead_code(fold_constants(function, evaluate_on_host)),
        """
        def main():
            w: float32[2] = Constant(array=array(float32[2], (4.0, 9.0)))
            root: float32[2] = Map(w, function='sqrt')
            small: float32[2] = Map(root, function='neg')
            large: float32[1000000, 2] = Expand(small, extents=(1000000, 2))
            return {'y': large}
        """,
        """
        def main():
            small: float32[2] = Constant(array=array(float32[2], (-2.0, -3.0)))
            large: float32[1000000, 2] = Expand(small, extents=(1000000, 2))
            return {'y': large}
        """,
    )


def test_a_chain_fuses_up_to_a_result_and_a_view_needs_no_kernel():
    rewrites(
        fuse,
        """
        def main(x: float32[2, 3]):
            a: float32[2, 3] = Map(x, function='exp')
            b: float32[2, 3] = Map(a, function='log')
            c: float32[2, 1] = Reduce(b, combine='add', axes=(1,))
            flat: float32[6] = Reshape(a, extents=(6,))
            return {'c': c, 'flat': flat}
        """,
        """
        def main(x: float32[2, 3]):
            a: float32[2, 3]
            with Fused(x) as [a]:
                def block(p: float32[2, 3]):
                    q: float32[2, 3] = Map(p, function='exp')
                    return q
            c: float32[2, 1]
            with Fused(a) as [c]:
                def block(r: float32[2, 3]):
                    s: float32[2, 3] = Map(r, function='log')
                    t: float32[2, 1] = Reduce(s, combine='add', axes=(1,))
                    return t
            flat: float32[6] = Reshape(a, extents=(6,))
            return {'c': c, 'flat': flat}
        """,
    )


def test_a_row_that_two_loops_read_is_staged():
    rewrites(
        fuse,
        """
        def main(x: float32[2, 3]):
            a: float32[2, 3] = Map(x, function='exp')
            total: float32[2, 1] = Reduce(a, combine='add', axes=(1,))
            y: float32[2, 3] = Map(a, total, function='div')
            return {'y': y}
        """,
        """
        def main(x: float32[2, 3]):
            y: float32[2, 3]
            with Fused(x) as [y]:
                def block(p: float32[2, 3]):
                    a: float32[2, 3] = Map(p, function='exp')
                    row: float32[2, 3] = Stage(a)
                    total: float32[2, 1] = Reduce(row, combine='add', axes=(1,))
                    share: float32[2, 3] = Map(row, total, function='div')
                    return share
            return {'y': y}
        """,
    )


def reuses(text):
    return {new.name: old.name for new, old in plan_storage(fuse(parsed(text)).body).reuses.items()}


def test_storage_of_the_same_symbolic_size_is_taken_over():
    assert reuses("""
        def main(x: float32[n, 4], z: float32[n, 4]):
            define(n)
            a: float32[n, 4]
            ai: int64[n, 4]
            a, ai = TopK(x, k=4)
            b: float32[n, 4]
            bi: int64[n, 4]
            b, bi = TopK(a, k=4)
            c: float32[n, 4] = CumSum(b, axis=0)
            return {'c': c, 'bi': bi}
        """) == {"bi": "ai", "c": "a"}


def test_a_kernel_overwrites_only_an_operand_that_it_reads_in_place():
    text = """
        def main(x: float32[4, 4]):
            a: float32[4, 4] = CumSum(x, axis=0)
            b: float32[%s] = %s
            c: float32[4, 4] = Map(a, b, function='sub')
            return {'c': c%s}
        """
    assert reuses(text % ("4, 4", "Map(a, function='neg')", "")) == {"c": "a"}
    assert reuses(text % ("4, 1", "Reduce(a, combine='max', axes=(1,))", "")) == {"c": "a"}
    assert reuses(text % ("4, 4", "Map(a, function='neg')", ", 'a': a")) == {}
    assert reuses(text % ("4, 4", "Transpose(a, order=(1, 0))", "")) == {}
    assert reuses(text % ("1, 4", "Window(a, starts=(0, 0), steps=(1, 1), extents=(1, 4))", "")) == {}


def test_a_row_is_not_overwritten_where_each_element_reduces_it_again():
    proto = model(
        """g (float[5, 40] a, float[5, 40, 16] z) => (float[5, 40] y) {
            x = CumSum(a, one)  total = ReduceSum(x, last)  rest = Sub(x, total)
            own = ReduceSum<keepdims = 0>(z, last)  y = Add(rest, own) }""",
        one=np.int64(1),
        last=[-1],
    )
    feed = {"a": noise(5, 40), "z": noise(5, 40, 16)}
    assert_same(machine(proto).run(feed), oracle(proto)(feed))


def test_a_scatter_updates_in_place_only_what_nothing_else_needs():
    text = """
        def main(x: float32[9], at: int64[2], new: float32[2]):
            a: float32[9] = ScatterAlong(x, at, new, axis=0)
            b: float32[9] = ScatterAlong(a, at, new, axis=0)
            return {'b': b%s}
        """
    assert reuses(text % "") == {"b": "a"}
    assert reuses(text % ", 'a': a") == {}


def test_a_value_that_is_read_at_two_indices_is_stored():
    rewrites(
        fuse,
        """
        def main(x: float32[3, 3]):
            a: float32[3, 3] = Map(x, function='exp')
            turned: float32[3, 3] = Transpose(a, order=(1, 0))
            y: float32[3, 3] = Map(a, turned, function='add')
            return {'y': y}
        """,
        """
        def main(x: float32[3, 3]):
            a: float32[3, 3]
            with Fused(x) as [a]:
                def block(p: float32[3, 3]):
                    q: float32[3, 3] = Map(p, function='exp')
                    return q
            y: float32[3, 3]
            with Fused(a) as [y]:
                def block(r: float32[3, 3]):
                    turned: float32[3, 3] = Transpose(r, order=(1, 0))
                    total: float32[3, 3] = Map(r, turned, function='add')
                    return total
            return {'y': y}
        """,
    )


def test_reads_are_put_off_so_that_they_share_one_wait():
    rewrites(
        gather_reads,
        """
        def main(k: int64[()]):
            a: int64[()] = Map(k, function='abs')
            Read(a, define=(first,))
            Check(condition=(first <= 9), message=message('too many'))
            b: int64[()] = Map(k, function='neg')
            Read(b, define=(second,))
            return {'b': b}
        """,
        """
        def main(k: int64[()]):
            a: int64[()] = Map(k, function='abs')
            b: int64[()] = Map(k, function='neg')
            Reads(a, b, origins=('', ''), define=(first, second))
            Check(condition=(first <= 9), message=message('too many'))
            return {'b': b}
        """,
    )


def test_checks_on_a_routines_result_sink_into_the_branches_that_need_them():
    text = """
        def main(x: float32[n], four: float32[4]):
            define(n)
            f: FunctionType(params=(), result=BoxType(dtype=float32, extents=(4,)))
            with MakeClosure(name='f') as [f]:
                def block(own: FunctionType(params=(), result=BoxType(dtype=float32, extents=(4,)))):
                    y: float32[m]
                    with If(condition=(n <= 9), define=(m,)) as [y]:
                        def block():
                            %s
                            return x
                        def block():
                            return four
                    %s
                    return y
            return {'f': f}
        """
    check = "Check(condition=({} == 4), message=message('not four'))"
    rewrites(sink_result_checks, text % ("", check.format("m")), text % (check.format("n"), ""))
