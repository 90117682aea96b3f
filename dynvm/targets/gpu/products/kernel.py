"""One kernel for a product of any size. Its sizes may be known only on the device, so it chooses its way itself."""

from typing import Any

from dynvm.hybrid.gpu import WARP, blocks, shared, threads
from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.sizes import Shape, Size, product
from dynvm.targets.gpu.products.few_rows import SIDE, multiply_patches, patches_for
from dynvm.targets.gpu.products.operands import OperandLoader
from dynvm.targets.gpu.products.tile import multiply_tile, tiling_for

# A patch takes a shuffle for each multiplication, and reads its operands again for every 8 rows. That is cheaper than
# a tile while there would be only one row of tiles, with fewer blocks than a quarter of a large GPU's multiprocessors.
_FEW_ROWS, _FEW_RESULTS = 32, 1 << 16


def _suits_patches(shape: Shape) -> Size:
    """Whether tiles would be mostly empty, or too few to occupy the GPU."""
    _, rows, columns = shape
    if sizes.provably_le(columns, 2 * SIDE):
        return 1
    most = min(max(_FEW_RESULTS // columns, SIDE), _FEW_ROWS) if isinstance(columns, int) else SIDE
    return sizes.less_equal(rows, most)


def _choice(operand: OperandLoader, shape: Shape, may_vary: bool) -> Size:
    """1 for patches and 0 for tiles. Patches need shuffles that cost little, which OpenCL lacks."""
    suits = _suits_patches(shape) if operand.arithmetic.has_intrinsics else 0
    return suits if may_vary or isinstance(suits, int) else 0


@script
def multiply(left: OperandLoader, right: OperandLoader, out: Any, may_vary: bool = True) -> None:
    """Fill `out[stack, rows, columns]`. Unless it `may_vary`, only one way is compiled, which takes half the time."""
    tiling, in_patches = tiling_for(left, right, out), _choice(left, out.shape, may_vary)
    patches = patches_for(right, out.shape, tiling.threads // WARP)
    for block in blocks(sizes.select(in_patches, patches.blocks(out.shape), product(tiling.grid(out.shape)))):
        for thread in threads(tiling.threads):
            room = shared((patches.room if sizes.provably_le(1, in_patches) else tiling.room,), left.arithmetic.word)
            if in_patches:
                multiply_patches(left, right, out, patches, room, block, thread)
            else:
                multiply_tile(left, right, out, tiling, room, block, thread)
