"""Products with block-quantised weights in float32.

The zero point is taken off each level before it is multiplied, so a weight of zero adds exactly nothing.
"""

from dynvm.hybrid.intrinsics import allocate, const_range, fma, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import float32, uint8, uint32
from dynvm.ir.exprs import Expr
from dynvm.ir.sizes import Size
from dynvm.ops.primitive import operator
from dynvm.targets.cpu.block_products.kernel import PanelProduct
from dynvm.targets.cpu.block_products.panels import Panel
from dynvm.targets.cpu.operands import Rows

_FRACTION_BITS = 23  # of a float32
_EXPONENT_BIAS = 127
_EXPONENT = 0xFF << _FRACTION_BITS
# A word is shifted by multiples of this many bits, which brings each level into a float's fraction.
_SHIFT = 16
# Each vector of a single row has this many partial sums, so that multiply-adds overlap. More would spill.
_CHAINS = 2


@operator
class FloatPanelProduct(PanelProduct):
    @property
    def title(self) -> str:
        return "block_quantised_mat_mul"

    def centred(self, panel: Panel, run: Size, number: Size, k: int, j: Size) -> Expr:
        """`level - zero` for the level `k` of one word of a run, exactly, in about two instructions.

        With every bit of the exponent set, one mask keeps the level where it lies, and the exponent at which that
        place is worth 1. That is the level as a float, plus a power of two which comes off with the zero point.
        """
        form = self.format
        position = form.position(k)
        assert isinstance(position, int)
        place = position % _SHIFT
        word = exprs.cast(panel.words[run, number, j], uint32) >> position - place
        power = _FRACTION_BITS - place
        mask = (_EXPONENT_BIAS + power) << _FRACTION_BITS | ((1 << form.weights.bits) - 1) << place
        raised = exprs.bitcast((word | _EXPONENT) & mask, float32)
        if panel.zeros is None:
            return raised - (2.0**power + form.weights.middle)
        if form.zero is uint8:
            return raised - (panel.zeros[run, j] + 2.0**power)
        return raised - 2.0**power - panel.zeros[run, j]  # Their sum would lose the zero point's fraction.

    @script
    def prepare_rows(self, matrix: KernelTensor) -> KernelTensor:
        """A copy, padded with zeros to whole blocks."""
        count, depth = matrix.shape
        padded_depth = self.format.runs * self.format.run
        rows = allocate((count, padded_depth), float32)
        for i in parallel(count):
            for k in vectorize(depth):
                rows[i, k] = matrix[i, k]
            for k in vectorize(depth, padded_depth):
                rows[i, k] = 0
        return rows

    @script
    def multiply_row(
        self,
        rows: KernelTensor,
        row: Size,
        packed: KernelTensor,
        number: Size,
        sums: KernelTensor,
        first: Size,
        stop: Size,
    ) -> None:
        form, columns = self.format, self.tile.vector_columns
        panel = form.panel(packed, number)
        partial = allocate((_CHAINS, form.width), float32)
        for lane in vectorize(self.tile.lanes):
            for column in columns:
                sums[0, column + lane] = 0
            for run in range(first, stop):
                form.prefetch_run(packed, number, run, form.streaming.distance, self.tile.cache_line)
                for chain in const_range(_CHAINS):
                    for column in columns:
                        partial[chain, column + lane] = 0
                for word in range(form.words_in_run):
                    for n, k in enumerate(self.order):
                        x = rows[row, run * form.run + word * form.levels_in_word + k]
                        for column in columns:
                            j = column + lane
                            chain = n % _CHAINS
                            partial[chain, j] = fma(x, self.centred(panel, run, word, k, j), partial[chain, j])
                for column in columns:
                    j = column + lane
                    total = sum(partial[chain, j] for chain in const_range(_CHAINS))
                    sums[0, j] = fma(total, panel.scales[run, j], sums[0, j])

    @property
    def order(self) -> tuple[int, ...]:
        """The levels of a word as they lie, so that one shift is done with before the next is made."""
        return tuple(sorted(range(self.format.levels_in_word), key=self.format.position))

    @script
    def unpack_panel(self, packed: KernelTensor, number: Size) -> KernelTensor:
        form = self.format
        panel = form.panel(packed, number)
        weights = allocate((form.runs * form.run, form.width), float32)
        for run in range(form.runs):
            form.prefetch_run(packed, number, run, form.panel_bytes, self.tile.cache_line)
            for column in range(0, form.width, self.tile.lanes):
                for lane in vectorize(self.tile.lanes):
                    j = column + lane
                    scale = panel.scales[run, j]
                    for word in range(form.words_in_run):
                        values = tuple(self.centred(panel, run, word, k, j) * scale for k in self.order)
                        for k, value in zip(self.order, values):
                            weights[run * form.run + word * form.levels_in_word + k, j] = value
        return weights

    @script
    def multiply_tile(
        self, rows: KernelTensor, start: Size, stop: Size, weights: KernelTensor, sums: KernelTensor
    ) -> None:
        self.tile.compute_tile(Rows(rows), weights, sums, start, stop)
