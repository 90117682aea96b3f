"""Helps to test which kernels a small IR text gets."""

from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.ir.graph import all_nodes
from dynvm.ir.graph_verifier import verify_function
from tests.compiler.texts import parsed


def one_node(inputs, outputs, call):
    """A function of just `call`. Each input and output is as "x: float32[n]"; those named `w...` are constant zeros."""
    weights = [each for each in inputs if each.startswith("w")]
    params = [each for each in inputs if each not in weights]
    names = [each.partition(":")[0] for each in outputs]
    lines = [
        "define(n)",
        *(f"{each} = Constant(array=array({each.partition(': ')[2]}))" for each in weights),
        *outputs,
        f"{', '.join(names)}, = {call}",
        "return {" + ", ".join(f"{name!r}: {name}" for name in names) + "}",
    ]
    return parsed(f"def main({', '.join(['size: bool[n]', *params])}):\n    " + "\n    ".join(lines))


def operators(function):
    """Those that reach a result, in order, less the constants."""
    verify_function(function)
    return [node.op for node in all_nodes(remove_dead_code(function).body) if type(node.op).__name__ != "Constant"]


def names(function):
    return " ".join(type(op).__name__ for op in operators(function))
