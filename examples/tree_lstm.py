"""A recursive Tree-LSTM, compiled once and run on trees of any shape.

The cell is the binary one of Tai, Socher and Manning (2015), with words at the leaves only.
"""

import numpy as np

import dynvm
from dynvm import lang as dv

INPUT, HIDDEN = 300, 150
rng = np.random.default_rng(0)
LEAF, LEAF_BIAS, JOIN, JOIN_BIAS = (
    rng.normal(0, 0.05, shape).astype(np.float32)
    for shape in [(INPUT, 3 * HIDDEN), 3 * HIDDEN, (2 * HIDDEN, 5 * HIDDEN), 5 * HIDDEN]
)


class Tree(dv.Record):
    pass


class Leaf(Tree):
    word: dv.float32[INPUT]


class Node(Tree):
    left: Tree
    right: Tree


@dv.function
def encode(tree: Tree) -> tuple[dv.float32[HIDDEN], dv.float32[HIDDEN]]:
    """The hidden state and the memory."""
    match tree:
        case Leaf(word):
            enter, leave, update = (word @ LEAF + LEAF_BIAS).reshape(3, HIDDEN)
            kept = 0
        case Node(left, right):
            (h_left, c_left), (h_right, c_right) = encode(left), encode(right)
            gates = dv.concatenate([h_left, h_right]) @ JOIN + JOIN_BIAS
            enter, leave, update, keep_left, keep_right = gates.reshape(5, HIDDEN)
            kept = dv.sigmoid(keep_left) * c_left + dv.sigmoid(keep_right) * c_right
    memory = dv.sigmoid(enter) * dv.tanh(update) + kept
    return dv.sigmoid(leave) * dv.tanh(memory), memory


def random_tree(leaves):
    if leaves == 1:
        return Leaf(rng.standard_normal(INPUT, np.float32))
    left = rng.integers(1, leaves)
    return Node(random_tree(left), random_tree(leaves - left))


def with_numpy(tree):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    if isinstance(tree, Leaf):
        gates, kept = (tree.word @ LEAF + LEAF_BIAS).reshape(3, HIDDEN), 0
    else:
        hidden, memories = zip(with_numpy(tree.left), with_numpy(tree.right))
        gates = (np.concatenate(hidden) @ JOIN + JOIN_BIAS).reshape(5, HIDDEN)
        kept = (sigmoid(gates[3:]) * memories).sum(0)
    memory = sigmoid(gates[0]) * np.tanh(gates[2]) + kept
    return sigmoid(gates[1]) * np.tanh(memory), memory


if __name__ == "__main__":
    vm = dynvm.VirtualMachine(dynvm.compile(encode))
    for leaves in 1, 2, 10, 60:
        tree = random_tree(leaves)
        hidden, memory = vm(tree)
        np.testing.assert_allclose((hidden, memory), with_numpy(tree), atol=1e-5)
        print(f"{leaves:3} leaves: the hidden state starts {hidden[:3].round(4)}, as with NumPy")
