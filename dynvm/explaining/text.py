"""An explanation as text. Rows that say the same are one, and long lists are folded."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from dynvm.explaining.units import in_bytes

_WIDEST = 200


def render(found: Any, rows: int | None) -> str:
    lines: list[str] = []

    def section(title: str, items: Sequence[str], empty: str = "") -> None:
        shown = items if rows is None or len(items) <= rows + 1 else items[:rows]
        if shown or empty:
            lines.extend([title, *(f"  {line}" for item in shown or [empty] for line in map(cut, item.split("\n")))])
            lines.extend([f"  ... and {len(items) - len(shown):,} more"] * (len(shown) < len(items)))

    def cut(line: str) -> str:
        return line if rows is None or len(line) <= _WIDEST else f"{line[: _WIDEST - 3]}..."

    def few(items: Sequence[str], most: int) -> str:
        more = 0 if rows is None else max(len(items) - most, 0)
        return ", ".join(items[: len(items) - more]) + f" and {more:,} more" * (more > 0)

    def placed(text: str, nodes: Sequence[str], word: str) -> str:
        return text + f"\n  {word} {few(nodes, 1)}" * any(nodes)

    def grouped(pairs: Iterable[tuple[str, str]]) -> list[str]:
        nodes = defaultdict[str, dict[str, None]](dict)
        for text, node in pairs:
            nodes[text][node] = None
        return [placed(text, list(own), "at") for text, own in nodes.items()]

    section("inputs", [port.text for port in found.inputs], "none")
    section("outputs", [port.text for port in found.outputs])
    section("sizes", [f"{size.name}: {few(size.places, 3)}" for size in found.sizes])
    needs = [placed(each.text, each.nodes, "for") for each in found.constraints]
    section("the inputs must satisfy, as is checked on entry", needs, "nothing beyond their types")
    section("indices in the inputs", [placed(each.text, each.nodes, "for") for each in found.indices])
    counts = [
        f"{each.name}{f' <= {each.bound}' if each.bound else ', with no bound'}, at {each.node}"
        for each in found.data_sizes
    ]
    section("sizes that the data or control flow decides", counts, "none")
    for in_kernel, title in (False, "checks left in the bytecode"), (True, "checks left in kernels"):
        own = (each for each in found.checks if each.in_kernel == in_kernel)
        section(
            title,
            grouped(
                (f"{c.condition}, or else: " * (c.condition not in (None, "true")) + c.message, c.node) for c in own
            ),
            "none",
        )
    waits = [
        f"to read {few(each.reads, 4)}, {each.when}\n  at {each.node}" if each.reads else "at the end"
        for each in found.synchronisations
    ]
    section(f"synchronisations with the GPU ({len(waits)})", waits)
    section("working memory", [_memory(found.memory, found.target)])
    return "\n".join(lines)


def _memory(memory: Any, target: str) -> str:
    given = [f"{name} = {value}" for name, value in memory.sizes.items()]
    given += [f"{memory.threads} thread{'s' * (memory.threads > 1)}"] * (target == "cpu")
    setting = f", for {', '.join(given)}" * bool(given)
    if memory.unbounded:
        hint = "\n  hint: give sizes with --size NAME=N, or inputs" * memory.unbounded.endswith("not given")
        return f"no bound{setting}: {memory.unbounded}{hint}"
    peak = f"at most {in_bytes(memory.peak)}{setting}" + f"\n  at {memory.at}" * bool(memory.at)
    return f"{peak}\nbesides the inputs and {in_bytes(memory.weights)} of weights"
