"""torchvision's Mask R-CNN on ResNet-50, with a Loop that pastes one mask for each detection."""

from _vision import freeze, write_detector
from torchvision.models.detection import maskrcnn_resnet50_fpn

model = maskrcnn_resnet50_fpn(
    weights_backbone=None,
    min_size=320,
    max_size=384,
    rpn_pre_nms_top_n_test=200,
    rpn_post_nms_top_n_test=50,
    box_detections_per_img=20,
)
# Boxes are cut to whole pixels for pasting, so they get small regressions, which rounding errors hardly move.
heads = {"rpn.head.bbox_pred": (0, 0.03), "bbox_pred": (0, 0.2), "cls_score": (0, 1.5), "mask_fcn_logits": (0, 0.5)}
write_detector(freeze(model), heads, usual=8)
