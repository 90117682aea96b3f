"""A program's kernels. Fused blocks that differ only in the names of their sizes share one."""

from typing import Any

from dynvm.bytecode.program import Kernel
from dynvm.compiler import progress
from dynvm.compiler.backends import AnyTarget
from dynvm.compiler.recipes import Recipe, Step, compile_recipe, parameter
from dynvm.compiler.workers import Workers
from dynvm.cpu.target import Target
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Value, map_sizes
from dynvm.ir.sizes import Shape, SizeExpr, Symbol


class KernelTable:
    def __init__(self, target: AnyTarget) -> None:
        self.target = target
        self._for_gpu: list[Kernel] = []
        self._numbers: dict[Recipe, tuple[int, Shape]] = {}

    def add(self, block: Block) -> tuple[int, Shape]:
        """The number of the kernel for `block`, and the sizes to pass it."""
        atoms: dict[SizeExpr, Symbol] = {}

        def stand_in(atom: SizeExpr) -> Symbol:
            return atoms.setdefault(atom, parameter(len(atoms), atom.lo >= 0))

        def abstract(item: Any) -> Any:
            return map_sizes(item, lambda size: sizes.map_atoms(size, stand_in))

        positions: dict[Value, int] = {param: position for position, param in enumerate(block.params)}
        params, steps = abstract(tuple(param.type for param in block.params)), []
        for node in block.nodes:
            inputs = tuple(positions[value] for value in node.inputs)
            steps.append(Step(abstract(node.op), inputs, abstract(tuple(value.type for value in node.outputs))))
            for output in node.outputs:
                positions[output] = len(positions)
        recipe = Recipe(params, tuple(steps), tuple(atoms.values()))
        if recipe not in self._numbers:
            derived: Shape = ()
            if not isinstance(self.target, Target):  # the launch needs sizes that only compiling it tells
                progress.report("compiling kernels", len(self._for_gpu))
                kernel, derived = compile_recipe(recipe, self.target)
                self._for_gpu.append(kernel)
            self._numbers[recipe] = len(self._numbers), derived
        number, derived = self._numbers[recipe]
        actual = dict(zip(atoms.values(), atoms))
        return number, (*atoms, *(sizes.substitute(size, actual) for size in derived))

    def finish(self, workers: Workers) -> tuple[Kernel, ...]:
        if isinstance(self.target, Target):
            return tuple(workers.compile_all(list(self._numbers), self.target))
        return tuple(self._for_gpu)
