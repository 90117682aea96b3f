from collections.abc import Callable

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import dynvm
from dynvm import lang as dv
from dynvm.testing import feeds
from dynvm.testing.solving import Solver
from dynvm.testing.strategies import Space
from tests.support import model, noise

N = dv.dim("n")


def drawn(executable, examples=60, **options):
    """Feeds with their outputs. Any that is not valid raises."""
    vm, found = dynvm.VirtualMachine(executable), []
    vm = vm[options["entry"]] if "entry" in options else vm

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(feeds(executable, **options))
    def collect(feed):
        found.append((feed, vm.run(feed)))

    collect()
    return found


@pytest.fixture(scope="module")
def embed():
    graph = """g (int64[b, n] ids, float[b, m, 4] x, int64[1] k) => (float[?] y, float[?] top, int64[?] at)
    <int64[3] shape = {-1, 3, 4}> {
        e = Gather(table, ids)
        s = Concat<axis = 1>(e, x)
        y = Reshape(s, shape)
        top, at = TopK<axis = 1>(x, k)
    }"""
    return dynvm.compile(model(graph, table=noise(7, 4)))


def test_a_loaded_executable_gets_valid_inputs_of_awkward_sizes(embed, tmp_path):
    embed.save(tmp_path / "m.dvm")
    found = [feed for feed, _ in drawn(dynvm.load(tmp_path / "m.dvm"), 150)]
    assert {0, 1} <= {len(feed["x"]) for feed in found}
    assert {size for feed in found for size in feed["x"].shape} & {15, 17, 31, 33, 63, 65}
    assert {6, -7} <= {at for feed in found for at in np.unique(feed["ids"])}
    assert any(1 < feed["k"][0] < feed["x"].shape[1] for feed in found)


def test_inputs_sizes_and_values_can_be_pinned_or_bounded(embed):
    options = {"inputs": {"k": st.sampled_from([[2], [5]])}, "sizes": {"b": 2, "n": (3, 9)}}
    for feed, _ in drawn(embed, 25, values={"ids": (1, 2), "x": (0.25, 0.5)}, **options):
        assert feed["k"] in ([2], [5]) and len(feed["x"]) == 2 and 3 <= feed["ids"].shape[1] <= 9
        assert set(feed["ids"].flat) <= {1, 2} and 0.25 <= feed["x"].min() <= feed["x"].max() <= 0.5
    assert {feed["ids"].shape[0] for feed, _ in drawn(embed, 10, inputs={"x": noise(5, 2, 4)})} == {5}


def test_a_failure_shrinks_to_the_least_valid_sizes(embed):
    feed = find(feeds(embed), lambda feed: feed["ids"].shape[1] >= 4 and len(feed["ids"]) > 0)
    assert feed["ids"].size + feed["x"].shape[1] <= 6 and not feed["ids"].any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sizes": {"q": 1}}, "there is no size 'q'\n  hint: the sizes are 'b'"),
        ({"inputs": {"q": 1}}, "there is no input 'q'"),
        ({"sizes": {"n": (3, 1)}}, "must be an integer or a pair"),
        ({"sizes": {"n": -1}}, "leave no value for n"),
        ({"sizes": {"b": 1, "n": 1, "m": 1}}, "found no sizes"),
        ({"inputs": {"x": noise(3)}}, "input 'x' has shape"),
        ({"values": {"ids": (0.2, 0.4)}}, "has no value within"),
        ({"entry": "other"}, "there is no entry"),
    ],
)
def test_mistakes(embed, options, words):
    with pytest.raises(dynvm.DynvmError, match=words):
        feeds(embed, **options)


def test_data_is_steered_to_none_one_and_all_and_down_both_branches():
    @dv.function
    def above(x: dv.float32[N], floor: dv.float32[()]):
        return x[x > floor], dv.cond(x.min() > 3, lambda: x - x, lambda: x * 0 + 1)

    found = drawn(dynvm.compile(above), 120, sizes={"n": 50})
    assert {0, 1, 50} <= {len(kept) for _, (kept, _) in found}
    assert {side[0] for _, (_, side) in found} == {0, 1}


def test_sizes_fit_the_branch_that_they_choose():
    graph = """g (float[n] x, int64 rate) => (float[?] y)
    <int64 high = {16000}, int64[1] a = {300}, int64[1] b = {77}> {
        fast = Equal(rate, high)
        y = If(fast) <then_branch = t () => (float[?] p) { p = Reshape(x, a) },
                      else_branch = e () => (float[?] q) { q = Reshape(x, b) }>
    }"""
    assert {len(y) for _, (y,) in drawn(dynvm.compile(model(graph)))} == {77, 300}


class Tree(dv.Record):
    pass


class Node(Tree):
    left: Tree
    right: Tree


class Leaf(Tree):
    value: dv.float32[2]


def test_python_models_get_ints_lists_tuples_and_records():
    @dv.function
    def total(tree: Tree) -> dv.float32[2]:
        match tree:
            case Node(left, right):
                return total(left) + total(right)
            case Leaf(value):
                return value

    @dv.function
    def mixed(pair: tuple[dv.float32[N], dv.float32[N]], xs: list[dv.int32[None]], k: int, flag: bool):
        return pair[0] + pair[1], xs, dv.zeros((k, 2)), flag

    @dv.function
    def apply(f: Callable[[int], int]):
        return f(1)

    executable = dynvm.compile([total, mixed, apply])
    assert {type(feed["tree"]) for feed, _ in drawn(executable, 20)} == {Node, Leaf}
    found = [feed for feed, _ in drawn(executable, 40, entry="mixed")]
    assert {0, 1} <= {len(feed["xs"]) for feed in found} and {feed["flag"] for feed in found} == {False, True}
    with pytest.raises(dynvm.InputError, match="holds a function"):
        feeds(executable, entry="apply")


def test_the_cap_follows_the_cost_of_a_run():
    graph = "g (float[n, 2] x) => (float[?] y) { t = Transpose(x) y = %s }"
    cheap, dear = (Space(dynvm.compile(model(graph % y)), budget=1e7).caps["n"] for y in ("Neg(t)", "MatMul(x, t)"))
    assert cheap > 2 * dear > 100


def test_the_solver_goes_back_past_variables_that_do_not_matter():
    ranges = dict.fromkeys("abcdez", (0, 1 << 48))
    solver = Solver(ranges, ["min(a == 7 * z, 1 <= z)", "e == 9000"])
    assert solver.solve({"a": 20, "b": 5}, {}) == {"a": 21, "b": 5, "c": 1, "d": 1, "e": 9000, "z": 3}
    assert solver.solve({}, {"a": 20}) is None
