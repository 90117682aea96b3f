"""Keeps data-dependent sizes on the device, so that the host need not wait for them.

A read of a count that has a bound becomes an `Estimate`. From there on the count is *pending*: kernels load it, and the
host sizes their storage and grids by the bound. The first node for which the host needs it is preceded by a `Settle`,
which often comes only with the results, or never. Whether a bound is cheap enough is decided when the model runs.
"""

from typing import NamedTuple

import attrs

from dynvm.bytecode.opcodes import SPARE_BYTES
from dynvm.compiler.emitting.storage import updated_input
from dynvm.compiler.launch_nodes import Count, Counted, DeferredCheck, Estimate, Setting, Settle
from dynvm.compiler.passes.fusion import view_offset
from dynvm.compiler.passes.reads import Source, inputs_and_views, sources_of
from dynvm.ir import sizes
from dynvm.ir.graph import (
    Block,
    Call,
    Check,
    Function,
    Fused,
    If,
    Iterate,
    Node,
    Read,
    Value,
    applies,
    sizes_in,
    symbols_captured,
    symbols_used,
    values_used,
)
from dynvm.ir.sizes import Apply, Size, Symbol
from dynvm.ir.spans import Span, Spans

# Beyond this the host waits for a count, since even a byte for each element of the bound is estimated to be too much.
_LARGEST_BOUND = 1 << 24


def keep_counts_on_device(function: Function) -> Function:
    return attrs.evolve(function, body=_Planner(function.body, inputs_and_views(function.body)).planned())


@attrs.define(eq=False)
class _ReadSite:
    """One read, and what it would cost not to wait there."""

    read: Node
    counts: list[Count]
    spans: list[Span]
    checks: list[DeferredCheck]
    known: frozenset[Symbol]  # the block's own symbols that the host has by then
    worst_case: dict[Symbol, Span]  # of these counts, those that are pending there, and those that follow
    storage: list[Size] = attrs.Factory(list)  # the bytes of each tensor whose size depends on these counts

    def can_bound(self, symbols: frozenset[Symbol]) -> bool:
        """Whether the host has, at this read, a value or a worst case for each of `symbols`."""
        return symbols <= self.known.union(self.worst_case)


class _Pending(NamedTuple):
    """A count that only the device has."""

    bounds: Count
    tensor: Value  # which holds it
    site: _ReadSite


class _Planner:
    """For one block. Nested blocks find all the counts that they use settled."""

    def __init__(self, block: Block, given: set[Value]) -> None:
        self.block = block
        self.given = given  # the function's inputs and their views, which the host may be able to read without waiting
        self.done: list[Node | _ReadSite] = []
        self.pending: dict[Symbol, _Pending] = {}
        self.deferred: set[Node] = set()  # the checks that sites have taken over
        self.defined: set[Symbol] = set()  # by the nodes so far
        self.offsets: dict[Value, Size] = {}  # of views into their storage, in elements
        self.filled: set[Value] = set()  # by a kernel, so that each has all the storage of its bound
        self.needs = [self._symbols(node) for node in block.nodes]
        results = tuple(result.type for result in block.results)
        self.at_end = sizes.symbols_of([*sizes_in(results), *(self.offsets.get(each, 0) for each in block.results)])
        self.last_use: dict[Symbol, int] = {}  # the position of the last node that needs each symbol
        for position, (node, needed) in enumerate(zip(block.nodes, self.needs)):
            in_bounds = sizes.symbols_of(symbol.upper for symbol in node.defines)
            self.last_use.update(dict.fromkeys(needed | in_bounds, position))
        self.last_use.update(dict.fromkeys(self.at_end, len(block.nodes)))

    def _symbols(self, node: Node) -> frozenset[Symbol]:
        """Those that a node needs, with those in the offsets of its views. This also records a view's own offset."""
        if (offset := view_offset(node)) is not None:
            self.offsets[node.outputs[0]] = self.offsets.get(node.inputs[0], 0) + offset
        offsets = sizes.symbols_of(self.offsets.get(value, 0) for value in values_used(node))
        return symbols_used(node).union(offsets, *map(symbols_captured, node.blocks))

    def planned(self) -> Block:
        for position, node in enumerate(self.block.nodes):
            if node not in self.deferred:
                self._add(node, position)
                self.defined.update(node.defines)
        self._settle_if(self._must_end_settled(), len(self.block.nodes))
        nodes: list[Node] = []
        for item in self.done:
            nodes += _estimate(item) if isinstance(item, _ReadSite) else [item]
        return attrs.evolve(self.block, nodes=tuple(nodes))

    def _must_end_settled(self) -> bool:
        results_need_counts = not self.at_end.isdisjoint(self.pending)
        return results_need_counts or any(pending.site.checks for pending in self.pending.values())

    def _must_stay_last(self, node: Node) -> bool:
        """A wait after a call, or after a branch that ends in one, would keep that from being a tail call."""
        gives_results = node is self.block.nodes[-1] and node.outputs == self.block.results
        return isinstance(node.op, Iterate) or (gives_results and isinstance(node.op, Call | If))

    def _add(self, node: Node, position: int) -> None:
        needed = self.needs[position]
        is_affected = not needed.isdisjoint(self.pending)
        if view_offset(node) is not None:
            self.done.append(node)
        elif isinstance(node.op, Fused):
            self._settle_if(is_affected and not self._can_load(node, needed), position)
            self.done.append(node if needed.isdisjoint(self.pending) else self._counted(node, needed))
            self.filled.update(node.outputs)
        elif isinstance(node.op, Read) and node.inputs[0] not in self.given:
            self._settle_if(is_affected, position)
            if not self._defer(node, position):
                self._settle_if(True, position)  # The host waits here in any case.
                self.done.append(node)
        else:
            self._settle_if(is_affected or (self._must_stay_last(node) and self._must_end_settled()), position)
            blocks = tuple(_Planner(inner, self.given).planned() for inner in node.blocks)
            self.done.append(attrs.evolve(node, blocks=blocks))

    # Kernels

    def _can_load(self, node: Node, needed: frozenset[Symbol]) -> bool:
        """The cost of its outputs must be known at each site, and the host must be able to copy what it updates."""
        for site in self._sites(needed):
            in_outputs = sizes.symbols_of(output.nbytes for output in node.outputs)
            if not site.can_bound(in_outputs & self.defined):
                return False
        source = updated_input(node)
        if source is None or source in self.filled:
            return True
        return sizes.symbols_of([source.nbytes, self.offsets.get(source, 0)]).isdisjoint(self.pending)

    def _sites(self, symbols: frozenset[Symbol]) -> list[_ReadSite]:
        """The reads of those `symbols` that are pending, in order."""
        return list(dict.fromkeys(pending.site for symbol, pending in self.pending.items() if symbol in symbols))

    def _counted(self, node: Node, needed: frozenset[Symbol]) -> Node:
        """The kernel, loading the pending counts that it needs. Its outputs add to the cost of not waiting."""
        loaded = [pending for symbol, pending in self.pending.items() if symbol in needed]
        for output in node.outputs:
            for site in self._sites(sizes.symbols_of([output.nbytes])):
                site.storage.append(output.nbytes)
        offsets = tuple(self._pending_part(self.offsets.get(value, 0)) for value in node.inputs)
        op = Counted(tuple(pending.bounds for pending in loaded), offsets)
        return attrs.evolve(node, op=op, inputs=(*node.inputs, *(pending.tensor for pending in loaded)))

    def _pending_part(self, offset: Size) -> Size:
        """The terms of a view's offset that the host cannot add, and so the kernel must."""
        terms = (factor * sizes.product(monomial) for monomial, factor in sizes.terms_of(offset).items())
        return sum(term for term in terms if not sizes.symbols_of([term]).isdisjoint(self.pending))

    # Reads

    def _defer(self, read: Node, position: int) -> bool:
        """Make the read's counts pending, if all have bounds."""
        sources = list(sources_of(read))
        if any(len(source.symbols) != 1 for source in sources):
            return False
        ranges = [self._range(source, position) for source in sources]
        if any(isinstance(span.most, int) and span.most > _LARGEST_BOUND for span, _ in ranges):
            return False
        earlier = {symbol: Span(count.low, count.high) for symbol, (count, _, _) in self.pending.items()}
        waited = Symbol("waited", upper=1)
        host = Spans(earlier)
        site = _ReadSite(read, [], [], [], frozenset(self.defined), earlier)
        for (tensor, (symbol,), origin), (span, checks) in zip(sources, ranges):
            low = Symbol(f"least_{symbol.name}", 0, symbol.hi)
            high = Symbol(f"most_{symbol.name}", 0, symbol.hi)
            site.counts.append(Count(symbol, low, high, waited, origin))
            site.spans.append(Span(host.of(span.least).least, host.most(span.most)))
            site.checks += [DeferredCheck(check.op, check.origin) for check in checks]
            self.deferred.update(checks)
            # What is sized by this count may be part of the cost at the earlier reads too.
            for each in (*self._sites(frozenset(self.pending)), site):
                if each.can_bound(sizes.symbols_of(span) & self.defined):
                    most = Spans(each.worst_case, saturating=True).most(span.most)
                    each.worst_case[symbol] = Span(0, sizes.maximum(sizes.minimum(most, _LARGEST_BOUND), 0))
            self.pending[symbol] = _Pending(site.counts[-1], tensor, site)
        self.done.append(site)
        return True

    def _range(self, source: Source, position: int) -> tuple[Span, list[Node[Check]]]:
        """Where a count lies: by its operator's bound, or else by the checks that come before any use of it."""
        (symbol,) = source.symbols
        unbounded = Span(0, sizes.MAX_VALUE), list[Node[Check]]()
        if not isinstance(symbol.upper, int):
            return (Span(symbol.lo, symbol.upper), []) if symbol.lo >= 0 else unbounded
        span = Span(symbol.lo, symbol.upper)
        checks = list[Node[Check]]()
        for node, needed in zip(self.block.nodes[position + 1 :], self.needs[position + 1 :]):
            if symbol not in needed:
                continue
            # The check's other symbols must be the host's already, both to clamp by and to show in its message.
            others = needed - {symbol}
            is_known = others.isdisjoint(self.pending) and all(self._is_defined(each, position) for each in others)
            if not is_known or not applies(node, Check):
                break
            narrowed = _narrowed(span, symbol, node.op.condition)
            if narrowed is None:
                break
            span = narrowed
            checks.append(node)
        return (span, checks) if sizes.bounds(span.least)[0] >= 0 else unbounded

    def _is_defined(self, symbol: Symbol, position: int) -> bool:
        return all(symbol not in node.defines for node in self.block.nodes[position:])

    def _settle_if(self, condition: bool, position: int) -> None:
        """One wait serves for all the counts that are still of use."""
        if not condition:
            return
        last = self.done[-1] if self.done else None
        if isinstance(last, _ReadSite) and not last.checks and len(self._sites(frozenset(self.pending))) == 1:
            self.done[-1] = last.read  # Nothing came between, so the read stays as it was.
            self.pending = {}
        wanted = [
            pending
            for symbol, pending in self.pending.items()
            if self.last_use.get(symbol, -1) >= position or pending.site.checks
        ]
        self.pending = {}
        if wanted:
            counts, tensors, sites = zip(*wanted)
            checks = tuple(check for site in dict.fromkeys(sites) for check in site.checks)
            self.done.append(Node(Settle(counts, checks), tensors, origin=counts[0].origin))


def _narrowed(span: Span, symbol: Symbol, condition: Size) -> Span | None:
    """The part of `span` in which `condition` holds, if that only compares `symbol` with other sizes."""
    least, most = span
    for part in sizes.operands("min", condition):
        negated = 1 - part
        if isinstance(part, Apply) and part.function == "le":
            slack = part.args[1] - part.args[0]  # which is not negative where the part holds
        elif isinstance(negated, Apply) and negated.function == "le":
            slack = negated.args[0] - negated.args[1] - 1
        else:
            return None
        if symbol not in sizes.symbols_of([slack - symbol]):
            least = sizes.maximum(least, symbol - slack)
        elif symbol not in sizes.symbols_of([slack + symbol]):
            most = sizes.minimum(most, slack + symbol)
        else:
            return None
    return Span(least, most)


def _estimate(site: _ReadSite) -> list[Node]:
    """The nodes that take a read's place. They wait only if the worst case needs more memory than the VM can spare."""
    spare = Symbol("spare")
    worst = Spans(site.worst_case, saturating=True)
    cost = sum(map(worst.most, site.storage))
    fit = (sizes.minimum(sizes.less_equal(*span), sizes.less_equal(span.most, _LARGEST_BOUND)) for span in site.spans)
    affordable = sizes.minimum(sizes.less(cost, spare), *fit)
    op = Estimate(tuple(site.counts), tuple(site.spans), affordable, tuple(site.checks))
    symbols = (symbol for count in site.counts for symbol in (count.symbol, count.low, count.high))
    origin = site.read.origin
    return [
        Node(Setting(SPARE_BYTES), (), (), (spare,), origin=origin),
        Node(op, site.read.inputs, (), (*symbols, site.counts[0].waited), origin=origin),
    ]
