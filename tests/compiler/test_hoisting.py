"""What leaves a loop: as IR text before and after, and on loops as exporters spell them, beside ONNX Runtime."""

import functools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dynvm
from dynvm.compiler.passes.entry_checks import hoist_checks
from dynvm.compiler.passes.hoisting import hoist_from_loops
from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.ir.graph import Loop, all_nodes
from dynvm.ops.matmul import MatMul
from tests.compiler.texts import rewrites
from tests.support import assert_same, machine, model, noise, oracle


def hoist(function):
    return remove_dead_code(hoist_from_loops(function))


def test_what_no_iteration_changes_leaves_the_loop_unless_it_can_fail():
    rewrites(
        hoist,
        """
        def main(x: float32[4], table: float32[9], at: int64[4]):
            y: float32[4]
            with Loop(x, limit=3, sizes=(), define=(trips,)) as [y]:
                def block(state: float32[4]):
                    define(at_most(counter, 2))
                    factor: float32[4] = Map(x, function='exp')
                    picked: float32[4] = Take(table, at, axis=0)
                    scaled: float32[4] = Map(state, factor, function='mul')
                    following: float32[4] = Map(scaled, picked, function='add')
                    Iterate(condition=1, sizes=())
                    return following
            return {'y': y}
        """,
        """
        def main(x: float32[4], table: float32[9], at: int64[4]):
            factor: float32[4] = Map(x, function='exp')
            y: float32[4]
            with Loop(x, limit=3, sizes=(), define=(trips,)) as [y]:
                def block(state: float32[4]):
                    define(at_most(counter, 2))
                    picked: float32[4] = Take(table, at, axis=0)
                    scaled: float32[4] = Map(state, factor, function='mul')
                    following: float32[4] = Map(scaled, picked, function='add')
                    Iterate(condition=1, sizes=())
                    return following
            return {'y': y}
        """,
    )


def test_what_may_rest_on_a_check_stays_behind_it():
    text = """
        def main(x: float32[n], first: float32[4], other: float32[k]):
            define(n, k)
            y: float32[4]
            with Loop(first, limit=k, sizes=(), define=(trips,)) as [y]:
                def block(state: float32[4]):
                    define(at_most(counter, k - 1))
                    Check(condition=(n == 4), message=message('not four'))
                    four: float32[4] = Reshape(x, extents=(4,))
                    factor: float32[4] = Map(four, function='exp')
                    following: float32[4] = Map(state, factor, function='mul')
                    Iterate(condition=1, sizes=())
                    return following
            return {'y': y}
        """
    rewrites(hoist, text, text)


def test_the_product_of_each_row_becomes_one_product_of_the_rows_that_are_visited():
    rewrites(
        hoist,
        """
        def main(x: float32[n, 2], w: float32[2, 3], other: float32[k]):
            define(n, k)
            y: float32[k, 3]
            with Loop(limit=k, sizes=(), define=(trips,)) as [y]:
                def block():
                    define(at_most(counter, k - 1))
                    Check(condition=(counter + 1 <= n), message=message('too few rows'))
                    row: float32[1, 2] = Window(x, starts=(counter, 0), steps=(1, 1), extents=(1, 2))
                    part: float32[1, 3] = MatMul(row, w)
                    Iterate(condition=1, sizes=())
                    return part
            return {'y': y}
        """,
        """
        def main(x: float32[n, 2], w: float32[2, 3], other: float32[k]):
            define(n, k)
            visited: float32[min(n, k), 2] = Window(x, starts=(0, 0), steps=(1, 1), extents=(min(n, k), 2))
            rows: float32[min(n, k), 1, 2] = Reshape(visited, extents=(min(n, k), 1, 2))
            parts: float32[min(n, k), 1, 3] = MatMul(rows, w)
            y: float32[k, 3]
            with Loop(limit=k, sizes=(), define=(trips,)) as [y]:
                def block():
                    define(at_most(counter, k - 1))
                    Check(condition=(counter + 1 <= n), message=message('too few rows'))
                    own: float32[1, 1, 3] = Window(parts, starts=(counter, 0, 0), steps=(1, 1, 1), extents=(1, 1, 3))
                    part: float32[1, 3] = Reshape(own, extents=(1, 3))
                    Iterate(condition=1, sizes=())
                    return part
            return {'y': y}
        """,
    )


# The trip count, the nodes that give the position `t`, those that give `row`, and those that give `again`.
ROW, ALWAYS = "row = Gather(x, t)", "again = Identity(going)"
LOOPS = {
    "every_row": ("length", "t = Identity(i)", ROW, ALWAYS),
    "input_count": ("n", "t = Identity(i)", ROW, ALWAYS),
    "least_of_two": ("shorter", "t = Identity(i)", ROW, ALWAYS),
    "offset": ("n", "t = Add(i, two)", ROW, ALWAYS),
    "every_other": ("n", "t = Mul(i, two)", ROW, ALWAYS),
    "backwards": ("length", "after = Sub(length, i) t = Sub(after, one)", ROW, ALWAYS),
    "carried_position": ("n", "t = Identity(position)", ROW, ALWAYS),
    "batch_first": ("n", "t = Identity(i)", "row = Gather<axis = 1>(by_batch, t)", ALWAYS),
    "while": ("huge", "t = Identity(position)", ROW, "again = Less(next_position, length)"),
}
KEPT_INSIDE = {
    "ended_by_data": ("n", "t = Identity(i)", ROW, "most = ReduceMax<keepdims = 0>(next_h) again = Less(most, limit)"),
    "position_from_data": ("n", "t = Gather(order, i)", ROW, ALWAYS),
}


def looping(count, position, row, again, width="5"):
    graph = f"""
        g (float[steps, batch, {width}] x, int64 n, float[batch, 3] first, int64[k] order) => (float[batch, 3] last) {{
            shape = Shape(x)
            length = Gather(shape, zero)
            shorter = Min(length, n)
            by_batch = Transpose<perm = [1, 0, 2]>(x)
            starts = Less(zero, {count.replace("huge", "length")})
            last, end = Loop({count}, starts, first, zero) <body = body (
                int64 i, bool going, float[batch, 3] h, int64 position
            ) => (bool again, float[batch, 3] next_h, int64 next_position) {{
                {position}
                {row}
                projected = MatMul(row, w)
                recurrent = MatMul(h, u)
                both = Add(projected, recurrent)
                next_h = Tanh(both)
                next_position = Add(position, one)
                {again}
            }}>
        }}"""
    integers = {name: np.int64(value) for name, value in {"zero": 0, "one": 1, "two": 2, "huge": 2**63 - 1}.items()}
    return model(graph, w=noise(5, 3), u=noise(3, 3), limit=np.float32(0.99), **integers)


def products_inside(proto):
    function = hoist(remove_dead_code(hoist_checks(import_onnx(proto))))
    loops = [node for node in all_nodes(function.body) if isinstance(node.op, Loop)]
    return sum(node.op == MatMul() for loop in loops for node in all_nodes(loop.blocks[0]))


@pytest.mark.parametrize("width", ["5", "width"])
@pytest.mark.parametrize("name", LOOPS)
def test_only_the_recurrent_product_stays_in_the_loop(name, width):
    assert products_inside(looping(*LOOPS[name], width)) == 1


@pytest.mark.parametrize("name", KEPT_INSIDE)
def test_a_product_stays_if_the_loop_may_need_few_of_its_rows(name):
    assert products_inside(looping(*KEPT_INSIDE[name])) == 2


@functools.cache
def engines(name):
    proto = looping(*LOOPS[name], "width")
    return machine(proto), oracle(proto)


@pytest.mark.parametrize("name", LOOPS)
@given(steps=st.integers(0, 9), n=st.integers(-1, 10), batch=st.integers(1, 3), width=st.sampled_from([5, 5, 5, 4]))
@example(steps=0, n=0, batch=1, width=4)
@example(steps=3, n=0, batch=1, width=4)
@example(steps=3, n=1 << 40, batch=1, width=5)
def test_a_batched_product_gives_the_loops_result_and_fails_only_where_the_loop_does(name, steps, n, batch, width):
    vm, expected = engines(name)
    feed = {"x": noise(steps, batch, width), "n": np.array(n), "first": noise(batch, 3), "order": np.arange(3)}
    try:
        wanted = expected(feed)
    except Exception:  # ONNX Runtime's errors have no other base.
        with pytest.raises(dynvm.ShapeError, match=r"out of range|cannot multiply"):
            vm.run(feed)
    else:
        assert_same(vm.run(feed), wanted)
