"""A PyTorch module whose sizes depend on its data, run through `torch.compile` and from a saved file.

It drops the points of a cloud that are out of range, groups the others by the cell of a grid, and sums each cell's
features. Neither count is known until the points are. It needs `pip install '.[torch]'`.
"""

import tempfile
from pathlib import Path

import torch

import dynvm


class Voxels(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Linear(3, 16)

    def forward(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        near = points[(points.abs() < 2).all(1)]
        place = (near + 2).long()
        cells, slot = torch.unique(place[:, 0] * 8 + place[:, 1], return_inverse=True)
        return cells, near.new_zeros(cells.shape[0], 16).index_add(0, slot, self.embed(near).relu())


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    module = Voxels().eval()
    fast = torch.compile(module, backend="dynvm", dynamic=True)

    program = torch.export.export(module, (torch.randn(9, 3),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "voxels.dvm"
        dynvm.compile(program).save(path)
        vm = dynvm.VirtualMachine(dynvm.load(path))  # From here on, `vm` needs no PyTorch.

    for count in 2, 10, 1000:
        points = torch.randn(count, 3)
        expected = module(points)
        for actual in fast(points), tuple(map(torch.from_numpy, vm(points.numpy()))):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        print(f"{count:5} points -> {len(expected[0]):2} cells, as PyTorch finds")


if __name__ == "__main__":
    main()
