"""A mixture of experts that is spelled out expert by expert, and the grouped product that runs it."""

import numpy as np
import onnx
import pytest

import dynvm
from dynvm import lang as dv
from dynvm.bytecode.executable import program_of
from tests.support import assert_same, machine, model, noise, oracle, single_node

EXPERTS, WIDTH, HIDDEN = 3, 5, 20

BRANCH = """
    mine# = Equal(chosen, number#)  found# = NonZero(mine#)  places# = Transpose(found#)
    token# = Slice(places#, zero, one, one)  rows# = GatherND(x, token#)
    raw# = MatMul(rows#, up#)  both# = Add(raw#, bias#)  gate#, value# = Split<axis = 1, num_outputs = 2>(both#)
    active# = {activation}  hidden# = Mul(active#, value#)  part# = MatMul(hidden#, down#)
    share# = GatherND(shares, places#)  column# = Unsqueeze(share#, one)  scaled# = Mul(part#, column#)
    total{after} = ScatterND<reduction = "add">(total#, token#, scaled#)"""


def mixture(activations):
    weights = {"zero": [0], "one": [1]}
    body = ""
    for expert, activation in enumerate(activations):
        body += BRANCH.format(activation=activation, after=expert + 1).replace("#", str(expert))
        shapes = {"up": (WIDTH, 2 * HIDDEN), "bias": (2 * HIDDEN,), "down": (HIDDEN, WIDTH)}
        weights |= {f"{name}{expert}": noise(*shape, seed=expert) for name, shape in shapes.items()}
        weights[f"number{expert}"] = np.int64(expert)
    inputs = f"float[n, {WIDTH}] x, int64[n, 2] chosen, float[n, 2] shares, float[n, {WIDTH}] total0"
    return model(f"g ({inputs}) => (float[n, {WIDTH}] total{len(activations)}) {{ {body} }}", **weights)


@pytest.mark.parametrize(
    "activations, grouped",
    [
        (["Tanh(gate#)"] * EXPERTS, True),
        (["Tanh(gate#)", "Tanh(gate#)", "Sigmoid(gate#)"], True),
        (["Tanh(gate#)", "Tanh(value#)"], False),
        (["Softmax<axis = 0>(gate#)"] * 2, False),  # It mixes the rows of one expert.
    ],
)
def test_alike_experts_run_as_one(activations, grouped):
    proto = mixture(activations)
    executable = dynvm.compile(proto)
    assert any("grouped" in kernel.title for kernel in program_of(executable).kernels) == grouped
    vm, expected = dynvm.VirtualMachine(executable), oracle(proto)
    for tokens in 20, 300:
        # Some choices name no expert, and some tokens choose one twice.
        chosen = noise(tokens, 2, dtype=np.int64) % (EXPERTS + 2) - 1
        feed = {"x": noise(tokens, WIDTH), "chosen": chosen, "shares": noise(tokens, 2)}
        feed["total0"] = noise(tokens, WIDTH, seed=1)
        assert_same(vm.run(feed), expected(feed))
    assert_same(vm.run(feed | {"chosen": np.full_like(chosen, -1)}), [feed["total0"]], 0)


@dv.operator
class LessRowNumber:
    def shape(self, x):
        return x.shape

    def compute(self, index, x):
        return x[index] - index[0]


def test_a_formula_that_uses_its_index_counts_the_rows_of_its_own_expert():
    executable = dynvm.compile(mixture(["local.Less(gate#)"] * 2), operators={"local.Less": LessRowNumber})
    spelled_out = """Sub(gate#, row#)  zeros# = Sub(gate#, gate#)  ones# = Exp(zeros#)
        row# = CumSum<exclusive = 1>(ones#, number0)"""
    feed = {"x": noise(9, WIDTH), "chosen": noise(9, 2, dtype=np.int64) % 2, "shares": noise(9, 2)}
    feed["total0"] = noise(9, WIDTH, seed=1)
    assert_same(dynvm.VirtualMachine(executable).run(feed), oracle(mixture([spelled_out] * 2))(feed))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_groups_of_every_size(dtype):
    weights = (noise(4, 7, 50, dtype=np.int8) // 4).astype(dtype)
    example = [np.zeros((1, 7), dtype), weights, np.zeros((1, 2), np.int64)]
    proto, feed = single_node("GroupedMatMul", example, opset=onnx.defs.onnx_opset_version(), fixed=[1])
    vm = machine(proto)
    for tokens in [*range(20), 129, 400]:
        x = (noise(tokens, 7, dtype=np.int8) // 4).astype(dtype)
        chosen = np.minimum(noise(tokens, 2, dtype=np.uint8), 3).astype(np.int64)  # The last matrix has most rows.
        assert_same(vm.run(feed([x, None, chosen])), [np.einsum("td,tpdw->tpw", x, weights[chosen])], 0)
