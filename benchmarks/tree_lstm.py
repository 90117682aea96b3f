"""Times the Tree-LSTM of `examples/` beside the same recursion in PyTorch eager, in microseconds for each node.

    python -m benchmarks.tree_lstm

dynvm's time includes taking in the tree as Python objects. PyTorch gets its leaves as tensors beforehand, runs in
inference mode, and is given the faster of one thread and two.
"""

import statistics
from typing import Any

import torch

import dynvm
from benchmarks.compare import THREADS, TURNS, check, turn
from examples import tree_lstm as model

LEAF, LEAF_BIAS, JOIN, JOIN_BIAS = map(torch.from_numpy, (model.LEAF, model.LEAF_BIAS, model.JOIN, model.JOIN_BIAS))


def as_tensors(tree: Any) -> Any:
    if isinstance(tree, model.Leaf):
        return torch.from_numpy(tree.word)[None]
    return as_tensors(tree.left), as_tensors(tree.right)


def encode(tree: Any) -> Any:
    if type(tree) is tuple:
        (h_left, c_left), (h_right, c_right) = encode(tree[0]), encode(tree[1])
        gates = torch.addmm(JOIN_BIAS, torch.cat([h_left, h_right], 1), JOIN)
        enter, leave, update, keep_left, keep_right = gates.chunk(5, 1)
        memory = enter.sigmoid() * update.tanh() + keep_left.sigmoid() * c_left + keep_right.sigmoid() * c_right
    else:
        enter, leave, update = torch.addmm(LEAF_BIAS, tree, LEAF).chunk(3, 1)
        memory = enter.sigmoid() * update.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def peer_turn(tree: Any, threads: int) -> float:
    torch.set_num_threads(threads)
    return turn(encode, tree)


@torch.inference_mode()
def main() -> None:
    vm = dynvm.VirtualMachine(dynvm.compile(model.encode), threads=THREADS)
    print("| leaves | dynvm | PyTorch | ratio |\n| ---: | ---: | ---: | ---: |")
    for leaves in 10, 30, 60:
        tree = model.random_tree(leaves)
        tensors = as_tensors(tree)
        check(vm(tree), [x[0].numpy() for x in encode(tensors)], 1e-5)
        turns = [(turn(vm, tree), peer_turn(tensors, 1), peer_turn(tensors, THREADS)) for _ in range(TURNS)]
        ours, *theirs = (1e6 * statistics.median(column) / (2 * leaves - 1) for column in zip(*turns))
        print(f"| {leaves} | {ours:.1f} | {min(theirs):.1f} | {min(theirs) / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
