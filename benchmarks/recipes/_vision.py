"""What the detection recipes share: weights with healthy activations, export, and photos far from any tie."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
import skimage.data
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

PHOTOS = "astronaut", "coffee", "chelsea"
# A detector rounds each side down after scaling the shorter one. With a power of two there, the products are exact.
SIZES = (256, 256), (256, 301), (598, 512)

torch.manual_seed(0)
torch.set_grad_enabled(False)


def photo(rng: np.random.Generator, name: str, height: int, width: int) -> torch.Tensor:
    """A random crop of a sample photo, at a standard contrast, with some grain so that no two patches are alike."""
    pixels = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) / 255
    top, bottom, left, right = rng.integers(1, 40, 4)
    crop = nn.functional.interpolate(pixels[None, :, top:-bottom, left:-right], (height, width), mode="bilinear")[0]
    crop = (crop - crop.mean((1, 2), keepdim=True)) / crop.std() + 0.15 * torch.randn_like(crop)
    return (0.45 + 0.2 * crop).clamp(0, 1).contiguous()


def freeze(model: torch.nn.Module) -> torch.nn.Module:
    """Use the frozen batch norms that torchvision gives a detector when it loads trained weights."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(child.num_features))
    return model


def calibrate(
    model: torch.nn.Module, images: list[torch.Tensor], heads: dict[str, tuple[float, float]]
) -> list[dict[str, torch.Tensor]]:
    """Scale each layer to unit spread on `images`, or to the (mean, spread) that `heads` gives for part of its name."""
    names, hooks = {layer: name for name, layer in model.named_modules()}, {}
    branch_ends = {
        [each for each in block.modules() if hasattr(each, "running_var")][-1]
        for block in names
        if getattr(block, "use_res_connect", False) or hasattr(block, "bn3")
    }

    def fit(layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        hooks[layer].remove()
        channels = output.transpose(0, 1).flatten(1)
        mean, spread = next((pair for part, pair in heads.items() if part in names[layer]), (0, 1))
        centre = channels.mean(1) if layer.bias is not None and channels.shape[1] > 8 else torch.zeros(len(channels))
        scale = spread / (channels - centre[:, None]).std()
        if hasattr(layer, "running_var"):  # small branches and few dead units keep rounding errors from growing
            mean, scale = (0, scale / 4) if layer in branch_ends else (1, scale)
        layer.weight *= scale
        if layer.bias is not None:
            layer.bias.copy_((layer.bias - centre) * scale + mean)
        return layer.forward(*inputs)

    for layer in names:
        if getattr(layer, "groups", 1) > 1:
            layer.weight.abs_()  # depthwise filters that smooth do not amplify rounding errors
        if isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.BatchNorm2d, FrozenBatchNorm2d)):
            hooks[layer] = layer.register_forward_hook(fit)
    return model.eval()(images)


def agree(some: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> bool:
    """Shapes and integers are equal, and floats differ by under 5e-4 of the largest."""
    return all(
        a.shape == b.shape and np.abs(a - b).max() <= (5e-4 * np.abs(b).max() if b.dtype.kind == "f" else 0)
        for a, b in zip(some, others, strict=True)
    )


def write_detector(model: torch.nn.Module, heads: dict[str, tuple[float, float]], usual: int) -> None:
    """Export `model` with a score threshold that leaves about `usual` detections in each photo."""
    rng = np.random.default_rng(0)
    images = [photo(rng, name, *size) for name, size in zip(PHOTOS, SIZES)]
    found = calibrate(model, images, heads)
    last_stage = getattr(model, "roi_heads", model)
    last_stage.score_thresh = round(float(np.mean([each["scores"][usual] for each in found])), 3)
    most = last_stage.detections_per_img
    outputs = list(found[0])
    axes = {"image": {1: "height", 2: "width"}} | {name: {0: "detections"} for name in outputs}
    if "masks" in axes:
        axes["masks"] |= {2: "height", 3: "width"}
    torch.onnx.export(
        model,
        ([images[1]],),
        "model.onnx",
        dynamo=False,
        opset_version=17,
        input_names=["image"],
        output_names=outputs,
        dynamic_axes=axes,
    )
    session, counts = onnxruntime.InferenceSession("model.onnx"), []

    def run(image: torch.Tensor) -> list[np.ndarray]:
        return session.run(None, {"image": image.numpy()})

    def steady(image: torch.Tensor) -> bool:
        expected = run(image)
        scores = expected[outputs.index("scores")]
        return (
            usual / 3 <= len(scores) < most
            and len(scores) not in counts
            and -np.diff(scores, append=last_stage.score_thresh).max() > 1e-4
            and all(agree(run(image * (1 + 1e-5 * torch.randn_like(image))), expected) for _ in range(4))
            and agree([each.numpy() for each in model([image])[0].values()], expected)
        )

    for index, size in enumerate(SIZES):
        image = next(filter(steady, (photo(rng, PHOTOS[(index + turn) % 3], *size) for turn in range(100))))
        counts.append(len(run(image)[0]))
        np.savez(f"feed_{index}.npz", image=image.numpy())
