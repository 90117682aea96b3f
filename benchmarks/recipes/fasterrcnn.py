"""torchvision's Faster R-CNN on MobileNetV3 at 320 pixels: proposals, RoiAlign and two rounds of NMS."""

from _vision import freeze, write_detector
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
write_detector(freeze(model), {"rpn.head.bbox_pred": (0, 0.2), "cls_score": (0, 1.5)}, usual=25)
