"""Draws a fused function, as DOT. Every text goes through `escaped`, and boxes are named by number alone."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence

from dynvm.cli.graphviz import escaped
from dynvm.compiler.emitting.notes import symbols_in_shapes
from dynvm.compiler.lowering.kernel_specs import kernel_title
from dynvm.compiler.passes.folding import foldable_nodes
from dynvm.compiler.passes.reads import sources_of
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from dynvm.explaining.units import in_bytes
from dynvm.ir import graph, sizes
from dynvm.ir.graph import Block, Function, Node, TensorType, Value, all_nodes, sizes_in, symbols_used
from dynvm.ir.names import Names
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.primitive import Primitive

# The colour of each kind of box's line, and of its heading.
_PORT, _KERNEL, _DATA = ("#2f7d4f", "#d9f2e1"), ("#3b6ea8", "#dbe9f9"), ("#c2570c", "#ffe2c2")
_FREE, _CONTROL = ("#6f7983", "#eef0f3"), ("#7450b0", "#e9e0f8")
_KEY = {"input, output": _PORT, "kernel": _KERNEL, "depends on data": _DATA, "no kernel": _FREE, "control": _CONTROL}
_FAINT = "#66707a"
_LONGEST_NAME, _LONGEST_SIZE, _LONGEST_FORMULA = 48, 24, 100  # letters
_FARTHEST = 20  # boxes that an edge may pass, unless it is its value's first
_HEAVIEST = 200  # terms of a size that is written out at all
_ORIGIN = re.compile(r'[a-z ]+ ("(?:[^"\\]|\\.)*") \((.*?)\)')
_STYLE = """\
graph [fontname="Helvetica", fontsize=11, labelloc=t, nodesep=0.3, ranksep=0.22, pad=0.2, newrank=true];
node [fontname="Helvetica", fontsize=11, shape=plain];
edge [fontname="Helvetica", fontsize=9, color="#66707a", fontcolor="#39424b", arrowsize=0.7];"""


def draw(source: Function, function: Function, title: str) -> str:
    """`function` is what the passes made of `source`."""
    picture, body = _Picture(function, _absorbed(source, function)), function.body
    for param in body.params:
        picture.sources[param] = picture.box(_PORT, param.name)
    picture.block(body)
    for name, result in zip(function.output_names, body.results):
        picture.edge(result, picture.box(_PORT, name))
    lines = [_STYLE, f"label=<{picture.heading(title)}>;", *picture.boxes, *picture.edges]
    return "digraph model {\n" + "\n".join(lines) + "\n}\n"


def _absorbed(source: Function, function: Function) -> dict[str, list[str]]:
    """By origin, the nodes that a later one took over without a trace, as attention does its softmax."""
    drawn = {node.origin for node in all_nodes(function.body) if node.inputs}
    source = remove_dead_code(eliminate_common_subexpressions(source))
    folded, readers, found = set(foldable_nodes(source)), dict[Value, str](), dict[str, list[str]]()
    for node in reversed(list(all_nodes(source.body))):
        heir = node.origin if node.origin in drawn else next(filter(None, map(readers.get, node.outputs)), None)
        if heir and node.inputs and isinstance(node.op, Primitive) and node not in folded:
            readers.update(dict.fromkeys(node.inputs, heir))
            if heir != node.origin:
                found.setdefault(heir, []).insert(0, node.origin)
    return found


class _Picture:
    def __init__(self, function: Function, absorbed: dict[str, list[str]]) -> None:
        self.absorbed = absorbed
        self.boxes: list[str] = []
        self.edges: list[str] = []  # apart from the boxes, since an edge inside a frame would draw its ends in
        self.sources: dict[Value, str] = {}  # the box that gives each value, if it is not a constant
        self.linked: set[Value] = set()  # those that have an edge
        self.captions: dict[str, str] = {}  # how to refer to each box from afar
        self.deciders: dict[Symbol, list[str]] = {}  # the boxes that find each size that the inputs' shapes do not tell
        self.formulas: dict[str, str] = {}  # by the name that stands for each
        self.terms: dict[str, str] = {}  # those of them that end in a bracket, which later ones can use by name
        self.numbers, self.names = itertools.count(), Names(sizes.FUNCTIONS)
        for symbol in function.body.defines:
            self.text(symbol)
        self.in_shapes = symbols_in_shapes(function.body)
        reads = (node for node in all_nodes(function.body) if isinstance(node.op, graph.Read))
        sources = (source for read in reads for source in sources_of(read))
        self.dependent = {source.origin for source in sources if not self.in_shapes.isdisjoint(source.symbols)}

    def block(self, block: Block) -> None:
        for node in block.nodes:
            match node.op:
                case graph.Constant() | graph.Check() | graph.Iterate():
                    pass
                case graph.Define(size):
                    self.deciders[node.defines[0]] = self.deciding(sizes.symbols_of([size]))
                    if node.defines[0] in self.in_shapes:
                        self.formulas[self.text(node.defines[0])] = self.text(size)
                case _ if graph.applies(node, graph.If):
                    self.branch(node)
                case _ if graph.applies(node, graph.Loop):
                    self.loop(node)
                case _:
                    self.gives(node, self.takes(node, self.step(node)))

    def step(self, node: Node) -> str:
        if isinstance(node.op, graph.Fused):
            members = node.blocks[0].nodes
            origins = [member.origin for member in members if member.inputs] or [node.origin]
            origins = [each for origin in origins for each in (*self.absorbed.pop(origin, ()), origin)]
            weights = sum(int(value.nbytes) for value in node.inputs if value not in self.sources)
            note = f"weights {in_bytes(weights)}" if weights else ""
            return self.box(_KERNEL, kernel_title(members), origins, note)
        if isinstance(node.op, graph.Read):
            return self.box(_DATA, f"read {', '.join(map(self.bounded, node.defines))}")
        title = "view" if isinstance(node.op, Primitive) else type(node.op).__name__.lower()
        return self.box(_FREE, " ".join([title, *map(self.text, node.defines)]), [node.origin])

    def branch(self, node: Node[graph.If]) -> None:
        self.open_frame("")
        head = self.box(_CONTROL, f"if {self.size(node.op.condition)}", [node.origin])
        self.depends(head, sizes.symbols_of([node.op.condition]))
        end = self.box(_CONTROL, "end if")
        for word, block in zip(("then", "else"), node.blocks):
            first, before = len(self.boxes), len(self.captions)
            self.open_frame(word)
            self.block(block)
            own = list(self.captions)[before:]
            if own:
                self.boxes.append("}")
            else:
                del self.boxes[first:]
            self.edges.append(f'{head} -> {(own or [end])[0]} [style=dotted, color="{_CONTROL[0]}", label=" {word}"];')
            for result in block.results:
                self.edge(result, end)
        self.boxes.append("}")
        self.gives(node, end)

    def loop(self, node: Node[graph.Loop]) -> None:
        (block,) = node.blocks
        limit = node.op.limit
        self.open_frame("")
        bound = "" if isinstance(limit, int) and limit >= sizes.MAX_DIM else f" < {self.size(limit)}"
        head = self.box(_CONTROL, f"loop over {self.text(block.defines[0])}{bound}", [node.origin])
        for value in node.inputs:
            self.edge(value, head)
        self.depends(head, sizes.symbols_of(sizes_in(node.op)))
        self.sources.update(dict.fromkeys(block.params, head))
        self.deciders.update({symbol: [head] for symbol in block.defines})
        self.block(block)
        last = block.nodes[-1].op
        assert isinstance(last, graph.Iterate)
        condition = last.condition
        end = self.box(_CONTROL, "repeat" if condition == 1 else f"repeat if {self.size(condition)}")
        for result in block.results:
            self.edge(result, end)
        self.depends(end, sizes.symbols_of([condition]))
        self.edges.append(f'{head} -> {end} [dir=back, style=dotted, color="{_CONTROL[0]}"];')
        self.boxes.append("}")
        self.gives(node, end)

    def open_frame(self, label: str) -> None:
        style = f'style="rounded,filled"; color="{_CONTROL[0]}"; fillcolor="{_CONTROL[0]}0c"; fontcolor="{_CONTROL[0]}"'
        self.boxes.append(f'subgraph cluster_{next(self.numbers)} {{ {style}; labeljust=l; label="{label}";')

    # Edges

    def takes(self, node: Node, box: str) -> str:
        for value in dict.fromkeys(node.inputs):
            self.edge(value, box)
        carried = sizes.symbols_of(sizes_in(tuple(value.type for value in node.inputs)))
        self.depends(box, symbols_used(node) - carried)
        return box

    def gives(self, node: Node, box: str) -> None:
        self.sources.update(dict.fromkeys(node.outputs, box))
        self.deciders.update({symbol: [box] for symbol in node.defines})

    def edge(self, value: Value, box: str) -> None:
        if value in self.sources:
            kind = value.type
            shown = f"{kind.dtype}[{', '.join(map(self.size, kind.shape))}]" if isinstance(kind, TensorType) else kind
            source = self.sources[value]
            if value in self.linked and int(box[1:]) - int(source[1:]) > _FARTHEST:
                # Else a mask that every layer reads would fill the page with lines, and take minutes to lay out.
                caption, source = self.captions[source], f"{source}_{box}_{len(self.edges)}"
                self.boxes.append(f"{source} [label=<{_font(f'from {caption}', _PORT[0], 9)}>];")
            self.linked.add(value)
            self.edges.append(f"{source} -> {box} [label=<{escaped(f' {shown} ')}>];")

    def depends(self, box: str, symbols: Iterable[Symbol]) -> None:
        self.edges += [f'{source} -> {box} [style=dashed, color="{_DATA[0]}"];' for source in self.deciding(symbols)]

    def deciding(self, symbols: Iterable[Symbol]) -> list[str]:
        return sorted({box for symbol in symbols for box in self.deciders.get(symbol, ())})

    # Sizes

    def text(self, size: Size) -> str:
        if sizes.weight(size) > _HEAVIEST:
            return "too long to show"
        return sizes.format_size(size, lambda symbol: self.names(symbol, symbol.name))

    def size(self, size: Size) -> str:
        """Its text, or if that is long, a name that the heading defines."""
        text = self.text(size)
        if isinstance(size, int | Symbol) or (len(text) <= _LONGEST_SIZE and sizes.weight(size) <= _HEAVIEST):
            return text
        if (name := self.names(size, "s")) not in self.formulas:
            for known, formula in self.terms.items():
                text = text.replace(formula, known)
            self.formulas[name] = text
            if isinstance(size, sizes.Apply) and sizes.weight(size) <= _HEAVIEST:
                self.terms[name] = text
        return name

    def bounded(self, symbol: Symbol) -> str:
        has_bound = symbol in self.in_shapes and not (isinstance(symbol.upper, int) and symbol.upper >= sizes.MAX_DIM)
        return self.text(symbol) + (f" ≤ {self.size(symbol.upper)}" if has_bound else "")

    # Labels

    def box(self, colours: tuple[str, str], title: str, origins: Sequence[str] = (), note: str = "") -> str:
        """Add a box with a row for each of the model's nodes, and give its name."""
        (line, fill), name = colours, title  # a box goes by the name of its last node
        rows = [f'<td colspan="2" bgcolor="{fill}" cellpadding="4">{_font(title[:_LONGEST_FORMULA], line)}</td>']
        for origin in filter(None, dict.fromkeys(origins)):
            match = _ORIGIN.match(origin)
            kind, name = (match[2], json.loads(match[1])) if match else ("", origin)
            cell = f'<td align="left" bgcolor="{_DATA[1] if origin in self.dependent else "white"}">'
            name = name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}"
            rows.append(f"{cell}<b>{escaped(kind)}</b> </td>{cell}{_font(name, _FAINT, 9)}</td>")
        rows += [f'<td colspan="2" align="right" bgcolor="white">{_font(note, _FAINT, 8)}</td>'] * bool(note)
        box, frame = f"n{next(self.numbers)}", f'border="1" color="{line}" cellpadding="2" cellspacing="0"'
        self.boxes.append(f"{box} [label=<{_table(rows, frame)}>];")
        self.captions[box] = name
        return box

    def heading(self, title: str) -> str:
        key = "".join(f'<td bgcolor="{fill}">{_font(text, line, 9)}</td>' for text, (line, fill) in _KEY.items())
        rows = [f"<td>{_font(title, 'black', 14)}</td>", "<td>" + _table([key], 'border="0" cellpadding="3"') + "</td>"]
        for name, formula in self.formulas.items():
            shown = formula if len(formula) <= _LONGEST_FORMULA else f"{formula[:_LONGEST_FORMULA]}…"
            rows.append(f'<td align="left">{_font(f"{name} = {shown}", _FAINT, 9)}</td>')
        return _table(rows, 'border="0" cellspacing="0"')


def _font(text: str, colour: str, points: int = 11) -> str:
    return f'<font color="{colour}" point-size="{points}">{escaped(text)}</font>'


def _table(rows: list[str], style: str) -> str:
    return f'<table cellborder="0" {style}>{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'
