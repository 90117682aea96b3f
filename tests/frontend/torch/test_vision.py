"""torchvision's operators."""

import pytest

torch = pytest.importorskip("torch")
ops = pytest.importorskip("torchvision.ops")

from tests.frontend.torch.comparing import agrees, tensor  # noqa: E402


def boxes(count):
    """On a coarse grid, so that overlaps tie with the threshold. Some end before they start."""
    starts, extents = (tensor(count, 4) * 2).round().split(2, 1)
    return torch.cat([starts + 4, starts + extents + 8], 1)


def regions(count):
    return torch.cat([(torch.arange(count) % 2)[:, None], boxes(count) * 1.3], 1)


@pytest.mark.parametrize("threshold", [0.3, 0.5])
def test_suppression(threshold):
    cases = ((boxes(count), tensor(count).round()) for count in (20, 300, 1, 0))
    agrees(lambda found, scores: ops.nms(found, scores, threshold), *cases)


def test_suppression_by_class():
    cases = ((boxes(count), tensor(count), torch.arange(count) % 3) for count in (20, 300))
    agrees(lambda found, scores, classes: ops.batched_nms(found, scores, classes, 0.4), *cases)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, rois: ops.roi_align(x, rois, (3, 2), 0.8),
        lambda x, rois: ops.roi_align(x, rois, 2, sampling_ratio=2, aligned=True),
        lambda x, rois: ops.roi_pool(x, rois, (3, 2), 0.8),
    ],
)
def test_regions(pool):
    agrees(pool, *((tensor(2, 3, side, 12), regions(count)) for side, count in [(10, 7), (15, 40), (6, 0)]))


def test_deformable_convolution():
    def function(x, offset, weight, mask):
        """The views fix the channels, from which the numbers of groups follow."""
        x, offset, weight = x.view(2, 4, 7, 6), offset.view(2, 24, 4, 5), weight.view(6, 2, 3, 2)
        return ops.deform_conv2d(x, offset, weight, stride=(2, 1), padding=(1, 0), mask=mask)

    agrees(function, (tensor(2, 4, 7, 6), tensor(2, 24, 4, 5), tensor(6, 2, 3, 2), tensor(2, 12, 4, 5)))
