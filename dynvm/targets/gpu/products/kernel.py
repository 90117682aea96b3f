"""One kernel for a product of any size. Its sizes may be known only on the device, so it chooses its way itself."""

from dynvm.gpu.machines import MULTIPROCESSORS
from dynvm.hybrid.gpu import WARP, blocks, shared, threads
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.sizes import Shape, Size, product
from dynvm.targets.gpu.products.few_rows import SIDE, multiply_patches, patches_for
from dynvm.targets.gpu.products.operands import Arithmetic, OperandLoader
from dynvm.targets.gpu.products.tile import multiply_tile, tiling_for

# A patch takes a shuffle for each multiplication, and reads its operands again for every 8 rows. That is estimated to
# be cheaper than a tile while there would be only one row of tiles, with blocks for a quarter of the multiprocessors.
_FEW_ROWS = 32  # the height of the least tile
_FEW_RESULTS = MULTIPROCESSORS // 4 * (32 * 64)


def _suits_patches(shape: Shape) -> Size:
    """Whether tiles would be mostly empty, or too few to occupy the GPU."""
    _, rows, columns = shape
    if sizes.provably_le(columns, 2 * SIDE):  # At least half of the narrowest tile would be empty.
        return 1
    if not isinstance(columns, int):
        return sizes.less_equal(rows, SIDE)
    most_rows = min(max(_FEW_RESULTS // columns, SIDE), _FEW_ROWS)
    return sizes.less_equal(rows, most_rows)


def _uses_patches(arithmetic: Arithmetic, shape: Shape, may_vary: bool) -> Size:
    """1 for patches and 0 for tiles. Patches need shuffles that cost little, which OpenCL lacks."""
    if not arithmetic.has_intrinsics:
        return 0
    suits = _suits_patches(shape)
    is_known_now = isinstance(suits, int)
    return suits if may_vary or is_known_now else 0


@script
def multiply(left: OperandLoader, right: OperandLoader, out: KernelTensor, may_vary: bool = True) -> None:
    """Fill `out[stack, rows, columns]`. Unless it `may_vary`, only one way is compiled, which takes half the time."""
    tiling = tiling_for(left, right, out)
    in_patches = _uses_patches(left.arithmetic, out.shape, may_vary)
    patches = patches_for(right, out.shape, tiling.threads // WARP)
    for block in blocks(sizes.select(in_patches, patches.blocks(out.shape), product(tiling.grid(out.shape)))):
        for thread in threads(tiling.threads):
            # A kernel that may go either way has the tile's shared memory, which is the larger.
            words = patches.shared_words if sizes.provably_le(1, in_patches) else tiling.shared_words
            smem = shared((words,), left.arithmetic.word)
            if in_patches:
                multiply_patches(left, right, out, patches, smem, block, thread)
            else:
                multiply_tile(left, right, out, tiling, smem, block, thread)
