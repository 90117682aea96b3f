"""An explanation as text. Rows that say the same are one, and long lists are folded."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dynvm.explaining.findings import Findings, RunTimeCheck
from dynvm.explaining.sizing import Memory
from dynvm.explaining.units import in_bytes

_WIDEST = 200


def render(found: Findings, rows: int | None) -> str:
    lines: list[str] = []

    def section(title: str, items: Sequence[str], empty: str = "") -> None:
        shown = items if rows is None or len(items) <= rows + 1 else items[:rows]
        if shown or empty:
            lines.extend([title, *(f"  {line}" for item in shown or [empty] for line in map(cut, item.split("\n")))])
        if len(shown) < len(items):
            lines.append(f"  ... and {len(items) - len(shown):,} more")

    def cut(line: str) -> str:
        return line if rows is None or len(line) <= _WIDEST else f"{line[: _WIDEST - 3]}..."

    def few(items: Sequence[str], most: int) -> str:
        more = 0 if rows is None else max(len(items) - most, 0)
        return ", ".join(items[: len(items) - more]) + (f" and {more:,} more" if more else "")

    def placed(text: str, nodes: Sequence[str], word: str) -> str:
        return f"{text}\n  {word} {few(nodes, 1)}" if any(nodes) else text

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
        section(title, grouped((_check(check), check.node) for check in own), "none")
    waits = [
        f"to read {few(each.reads, 4)}, {each.when}\n  at {each.node}" if each.reads else "at the end"
        for each in found.synchronisations
    ]
    section(f"synchronisations with the GPU ({len(waits)})", waits)
    section("working memory", [_memory(found.memory, found.target)])
    return "\n".join(lines)


def _check(check: RunTimeCheck) -> str:
    return check.message if check.condition in (None, "true") else f"{check.condition}, or else: {check.message}"


def _memory(memory: Memory, target: str) -> str:
    given = [f"{name} = {value}" for name, value in memory.sizes.items()]
    if target == "cpu":
        given.append("1 thread" if memory.threads == 1 else f"{memory.threads} threads")
    setting = f", for {', '.join(given)}" if given else ""
    if memory.peak is None:
        lines = [f"no bound{setting}: {memory.unbounded}"]
        if str(memory.unbounded).endswith("not given"):
            lines.append("  hint: give sizes with --size NAME=N, or inputs")
        return "\n".join(lines)
    lines = [f"at most {in_bytes(memory.peak)}{setting}"]
    if memory.at:
        lines.append(f"  at {memory.at}")
    lines.append(f"besides the inputs and {in_bytes(memory.weights)} of weights")
    return "\n".join(lines)
