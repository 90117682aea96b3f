"""The CPU's kernel for attention, and the rule that puts it in the graph."""

from dynvm.compiler.padding.operators import PackedAttention
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.cpu.processor import Processor
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.graph import Node
from dynvm.ops.primitive import operator
from dynvm.targets.attention import as_stored, attention_site
from dynvm.targets.cpu.attention.chunks import attend_in_chunks, team_size
from dynvm.targets.cpu.attention.packed import CpuPackedAttention
from dynvm.targets.cpu.attention.panels import attend_in_panels
from dynvm.targets.cpu.attention.scoring import Scoring
from dynvm.targets.cpu.streaming import streaming_for
from dynvm.targets.cpu.tile import tile_for

# Fewer queries than this would leave most lanes of a panel idle. Chunks keep up for longer if heads share their keys.
_FEW_QUERIES = 4
_FEW_QUERIES_OF_A_TEAM = 8
# The tile is chosen as for a product with this many columns. A wider panel would idle on short sequences.
_PANEL_QUERIES = 32


@operator
class CpuAttention(Scoring):
    @property
    def title(self) -> str:
        return "attention"

    @script
    def kernel(self, *tensors: KernelTensor) -> None:
        inputs = self.broadcast(*tensors[:-1])
        out = self.untransposed(tensors[-1])
        team = team_size(self.extents, tensors[1].shape, tensors[2].shape)
        if self.extents[-2] < (_FEW_QUERIES if team == 1 else _FEW_QUERIES_OF_A_TEAM):
            attend_in_chunks(self, team, inputs, out)
        else:
            attend_in_panels(self, inputs, out)


def select_attention(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    site = attention_site(node, graph)
    if site is None:
        return None
    op = site.attention.op
    nodes = site.replacement()
    is_packed = isinstance(op, PackedAttention)
    operands = site.attention.inputs[:-2] if is_packed else site.attention.inputs
    inputs = [as_stored(x, graph, nodes) for x in operands]
    meaning = tuple(x.dtype for x in inputs), op.score, op.drops_nan, site.extents, site.order, site.result
    tile = tile_for(None, _PANEL_QUERIES, machine)
    scoring = *meaning, op.rounds_weights, op.sink, op.skips_hidden, tile, streaming_for(machine)
    if is_packed:
        spans = site.attention.inputs[-2]
        return site.finish(nodes, CpuPackedAttention(*scoring, op.extents), [*inputs, spans])
    return site.finish(nodes, CpuAttention(*scoring), inputs)
