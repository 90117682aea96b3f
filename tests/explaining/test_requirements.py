import itertools
import random
import re

import numpy as np
import pytest

import dynvm
from dynvm import lang as dv
from dynvm.bytecode import opcodes
from dynvm.bytecode.requirements import as_words
from dynvm.bytecode.solving import solve
from dynvm.ir import sizes
from dynvm.vm.observing import Observer
from tests.support import model, noise

POSITIONS = """g (float[batch, length] x, float[batch, length] y) => (float[batch, length] z) {
    zero = Constant<value_ints = [0]>()  n = Shape<start = 1>(x)  at = Slice(table, zero, n)
    s = Add(x, y)  z = Add(s, at)
}"""
PYRAMID = """g (float[1, 1, h] x) => (float[1, 1, ?] z) {
    low = MaxPool<kernel_shape = [1], strides = [4]>(x)  up = Resize(low, , scales)  z = Add(x, up)
}"""


def random_condition(rng, x):
    def term(depth):
        if not depth:
            return rng.choice([x, x, x + rng.randrange(9), rng.randrange(70)])
        a, b, by = term(depth - 1), term(depth - 1), rng.choice([2, 3, 4])
        return rng.choice([a // by, a % by, a // by * by, a + b, a - b, sizes.minimum(a, b), sizes.maximum(a, b), a])

    def comparison():
        return rng.choice([sizes.equal, sizes.less, lambda a, b: 1 - sizes.equal(a, b)])(term(2), term(1))

    return rng.choice([sizes.minimum, sizes.maximum])(comparison(), comparison())


def holds(text, **values):
    """What the text says, read as Python."""
    for lo, hi in re.findall(r"(\d+)\.\.(\d+)", text):
        text = re.sub(rf"\b{lo}\.\.{hi}\b", f"*range({lo}, {hi} + 1)", text)
    return not text.startswith("no value") and eval(text or "True", {"true": True, "false": False, **values})


def test_solutions_and_words_agree_with_enumeration():
    solved = 0
    for seed in range(150):
        x = sizes.Symbol("x", -20 * (seed % 5 == 0))
        condition = random_condition(random.Random(seed), x)
        solution = solve([condition], x)
        solved += solution is not None
        texts = [as_words(condition), *([solution.text(x)] if solution else [])]
        for value in itertools.chain(range(x.lo, 150), range(10**6, 10**6 + 24)):
            expected = sizes.substitute(condition, {x: value})
            assert [holds(text, x=value) for text in texts] == [expected] * len(texts), (condition, texts, value)
    assert solved > 135


def test_a_limit_is_stated_and_checked_in_the_models_terms():
    executable = dynvm.compile(model(POSITIONS, table=noise(512)))
    found, vm = dynvm.explain(executable), dynvm.VirtualMachine(executable)
    assert [each.text for each in found.constraints] == ["length <= 512"]
    assert found.outputs[0].shape == ("batch", "length")
    with pytest.raises(dynvm.ShapeError, match="hint: the inputs must satisfy length <= 512, but length is 513"):
        vm(noise(1, 513), noise(1, 513))
    with pytest.raises(dynvm.ShapeError, match="hint: length is 5 in 'x' but 7 in 'y'"):
        vm(noise(1, 5), noise(1, 7))
    with pytest.raises(dynvm.ShapeError, match="must satisfy length <= 512, but length is 600"):
        dynvm.explain(executable, sizes={"length": 600})


def test_the_stated_remainders_are_those_that_run():
    executable = dynvm.compile(model(PYRAMID, scales=np.float32([1, 1, 4])))
    (stated,), vm = dynvm.explain(executable).constraints, dynvm.VirtualMachine(executable)
    assert stated.text == "h == 1 or (h >= 4 and h % 4 == 0)"
    for h in range(20):
        assert (Observer(vm).run({"x": noise(1, 1, h)}).error is None) == holds(stated.text, h=h)


def test_an_integer_input_is_checked_before_any_kernel():
    text = "g (float[n] x, int64[1] k) => (float[?] v) { y = Softmax(x)  v, i = TopK(y, k) }"
    executable = dynvm.compile(model(text))
    assert [each.text for each in dynvm.explain(executable).constraints] == ["k >= 0", "k <= n"]
    seen = Observer(dynvm.VirtualMachine(executable), [opcodes.INVOKE]).run({"x": noise(3), "k": [4]})
    assert not seen.events
    assert "hint: the inputs must satisfy k <= n, but n is 3 and k is 4" in str(seen.error)


def test_the_dims_of_a_python_model_are_its_terms():
    n, short = dv.dim("n"), dv.dim("short", min=1, max=4)

    @dv.function
    def f(x: dv.float32[n, n], y: dv.float32[2 * n], z: dv.float32[short], u: dv.float32[None], v: dv.float32[None]):
        return x.sum() + y.sum() + z.sum(), dv.concatenate([u, v])

    found = dynvm.explain(dynvm.compile(f))
    assert [each.text for each in found.constraints] == ["1 <= short <= 4", "y_0 == 2 * n"]
    assert [each.shape for each in found.inputs[::3]] == [("n", "n"), ("size",)]
    assert found.outputs[1].shape == ("size + size_1",)
