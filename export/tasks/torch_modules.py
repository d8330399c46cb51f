"""Adapt torchvision's and Hugging Face's detectors to output the boxes and scores of all anchors. Imports torch."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import ModelError
from ..options import RESIZE_OPTIONS
from ..passes.normalize import Classifier
from .hints import LayoutHints
from .postprocessing import Postprocessing

_UNUSED_LABELS = ("__background__", "N/A")  # COCO's IDs have gaps
_DETR_SIZE = (800, 800)


class AdaptedModule(NamedTuple):
    """The module to export, the model options that its source specifies, and what is known of its layout."""

    module: torch.nn.Module
    source_options: dict[str, Any]
    hints: LayoutHints


def adapt_module(module: Any, source_options: Mapping[str, Any], options: Mapping[str, Any]) -> AdaptedModule:
    """Return `module` in a form that can be exported. `options` are the user's, and `module` is not modified."""
    source_options = {name: value for name, value in source_options.items() if value is not None}
    if _is_torchvision_detector(module):
        return _adapt_torchvision_detector(module, source_options, options)
    if any(base.__name__.endswith("ForObjectDetection") for base in type(module).__mro__):
        return _adapt_transformers_detector(module, source_options, options)
    if getattr(getattr(module, "config", None), "problem_type", None) == "regression":
        source_options["task"] = "regression"
    return AdaptedModule(module, source_options, LayoutHints(options.get("labels", source_options.get("labels"))))


def list_stored_options(model: Classifier, source_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options to store with `model`. A crop would hide objects and pixels from a dense task."""
    is_cropped = model.postprocessing is not None and source_options.get("resize", "crop") == "crop"
    excluded = RESIZE_OPTIONS if is_cropped else ()
    uncropped = {name: value for name, value in source_options.items() if name not in excluded}
    return {**model.defaults, "head": model.head, **uncropped, "task": model.task}


class _DenseDetector(torch.nn.Module):
    """Has the submodules of `detector` under their own names, and outputs the classes at `class_indices`."""

    def __init__(self, detector: Any, class_indices: Sequence[int]) -> None:
        super().__init__()
        for name, child in detector.named_children():
            self.add_module(name, child)
        self._detectors, self._class_indices = [detector], list(class_indices)  # a list, to register nothing twice

    def format_outputs(self, boxes: torch.Tensor, scores: torch.Tensor) -> dict[str, torch.Tensor]:
        is_complete = len(self._class_indices) == scores.shape[2]
        return {"boxes": boxes, "scores": scores if is_complete else scores[:, :, self._class_indices]}


def _finish_adaptation(
    detector: _DenseDetector, source_options: dict[str, Any], postprocessing: Postprocessing
) -> AdaptedModule:
    hints = LayoutHints(postprocessing=postprocessing, decoder=lambda _, tensors: (tensors["boxes"], tensors["scores"]))
    return AdaptedModule(detector, source_options | {"task": "detection", "interpolation": "bilinear"}, hints)


def _select_classes(labels: Sequence[str] | None, indices: range) -> tuple[list[int], list[str]]:
    """Return those of `indices` that have a real label, and their labels, by default the indices themselves."""
    if labels is None or len(labels) != indices.stop:
        return list(indices), list(map(str, indices))
    selected = [index for index in indices if labels[index] not in _UNUSED_LABELS]
    return selected, [labels[index] for index in selected]


def _is_torchvision_detector(module: torch.nn.Module) -> bool:
    detection = sys.modules.get("torchvision.models.detection")
    if detection is not None and isinstance(module, detection.generalized_rcnn.GeneralizedRCNN):
        raise ModelError(
            f"{type(module).__name__} is a two-stage detector, whose candidate boxes depend on the image. Only "
            "one-stage detectors can be audited, such as RetinaNet, FCOS and SSD."
        )
    return detection is not None and isinstance(module, detection.RetinaNet | detection.FCOS | detection.ssd.SSD)


class _TorchvisionDetector(_DenseDetector):
    def __init__(self, detector: Any, class_indices: Sequence[int], anchors: torch.Tensor, is_softmax: bool) -> None:
        super().__init__(detector, class_indices)
        self._is_softmax = is_softmax
        self.register_buffer("anchors", anchors, persistent=False)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        detector = self._detectors[0]
        outputs = detector.head(list(detector.backbone(images).values()))
        logits, codes, anchors = outputs["cls_logits"], outputs["bbox_regression"], self.get_buffer("anchors")
        scores = logits.softmax(dim=2) if self._is_softmax else logits.sigmoid()
        if "bbox_ctrness" in outputs:  # FCOS
            scores = (scores * outputs["bbox_ctrness"].sigmoid()).sqrt()
            return self.format_outputs(detector.box_coder.decode(codes, anchors), scores)
        codes, sizes = codes / codes.new_tensor(detector.box_coder.weights), anchors[:, 2:] - anchors[:, :2]
        centers = anchors[:, :2] + sizes * (codes[:, :, :2] + 0.5)
        half_sizes = codes[:, :, 2:].clamp(max=detector.box_coder.bbox_xform_clip).exp() * sizes / 2
        return self.format_outputs(torch.cat([centers - half_sizes, centers + half_sizes], dim=2), scores)


def _adapt_torchvision_detector(
    module: Any, source_options: dict[str, Any], options: Mapping[str, Any]
) -> AdaptedModule:
    from torchvision.models.detection.image_list import ImageList
    from torchvision.models.detection.ssd import SSD

    from ..importers.wrappers import use_eval_mode

    transform = module.transform
    size = tuple(options.get("size") or (transform.fixed_size or [transform.min_size[-1]] * 2)[::-1])
    images = next(module.parameters()).new_zeros(1, 3, *size)
    with use_eval_mode(module), torch.no_grad():
        features = list(module.backbone(images).values())
        (anchors,) = module.anchor_generator(ImageList(images, [size]), features)
        output_count = module.head(features)["cls_logits"].shape[2]
    is_softmax = isinstance(module, SSD)  # whose class 0 is the background
    class_indices, labels = _select_classes(source_options.get("labels"), range(is_softmax, output_count))
    preprocessing = {"size": size, "scale": 1 / 255, "mean": transform.image_mean, "std": transform.image_std}
    preprocessing |= {"resize": "stretch" if transform.fixed_size else "border", "labels": labels}
    detector = _TorchvisionDetector(module, class_indices, anchors, is_softmax)
    return _finish_adaptation(detector, preprocessing, Postprocessing(None, module.nms_thresh, is_multilabel=True))


class _TransformersDetector(_DenseDetector):
    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        detector = self._detectors[0]
        outputs = detector(pixel_values=images)
        has_background = outputs.logits.shape[2] > detector.config.num_labels
        scores = outputs.logits.softmax(dim=2) if has_background else outputs.logits.sigmoid()
        boxes = outputs.pred_boxes * outputs.pred_boxes.new_tensor([images.shape[3], images.shape[2]] * 2)
        centers, half_sizes = boxes[:, :, :2], boxes[:, :, 2:] / 2
        return self.format_outputs(torch.cat([centers - half_sizes, centers + half_sizes], dim=2), scores)


def _adapt_transformers_detector(
    module: Any, source_options: dict[str, Any], options: Mapping[str, Any]
) -> AdaptedModule:
    class_indices, labels = _select_classes(source_options.get("labels"), range(module.config.num_labels))
    source_options = {"size": _DETR_SIZE} | source_options | {"resize": "stretch", "labels": labels}
    return _finish_adaptation(_TransformersDetector(module, class_indices), source_options, Postprocessing())


def read_detector_processor_options(name: str) -> dict[str, Any]:
    """Return the normalization of the Hugging Face detector `name`, and a fixed size near its processor's."""
    from transformers import AutoImageProcessor

    try:
        processor: Any = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError, ValueError:
        return {}
    sides = dict(processor.size)
    options = {"size": (sides["height"], sides["width"]) if sides.get("height") else sides.get("shortest_edge")}
    options |= {"scale": processor.rescale_factor if processor.do_rescale else 1}
    return options | ({"mean": processor.image_mean, "std": processor.image_std} if processor.do_normalize else {})
