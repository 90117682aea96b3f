"""torchvision's SSDLite on MobileNetV3: a threshold and a TopK for each of 90 classes, then NMS."""

from _vision import write_detector
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

write_detector(ssdlite320_mobilenet_v3_large(weights_backbone=None), {}, usual=25)
