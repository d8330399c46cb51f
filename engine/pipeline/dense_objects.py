"""The one object in each image that a detector's or segmenter's shares explain."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...export import Task
from ..context.run_context import RunContext
from ..data.annotation_objects import GroundTruth, rasterize_boxes, warp_to_input
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..runtime.batching import Outputs
from ..runtime.dense_outputs import compute_anchor_weights, compute_mask_weights, decode_class_mask, decode_detections
from ..visualization.objects import draw_mask_outlines


def read_class_mask(truth: GroundTruth, image: DecodedImage, class_index: int, task: Task) -> np.ndarray:
    """Return the union of the objects of `class_index` at the input size. An object without a mask is its box."""
    if task == "segmentation":
        return truth.read_input_class_map(image) == class_index
    objects, union = truth.read_objects(image), np.zeros(image.pixels.shape[:2], bool)
    for index in np.flatnonzero(objects.classes == class_index).tolist():
        if (mask := objects.rasterize_mask(index)) is None:
            union |= rasterize_boxes(objects.input_boxes[[index]].round(), union.shape)
        else:
            union |= warp_to_input(mask, image)
    return union


def compute_position_weights(
    context: RunContext, class_index: int, images: Sequence[DecodedImage], truth: GroundTruth | None
) -> dict[ImageRecord, np.ndarray]:
    """Return the weights of the anchors or pixels of each image's object, or nothing for a model without those.

    A detector's object is the largest one in `truth`, or else its best detection. A segmenter's is the class's
    mask in `truth`, or else its own.
    """
    model = context.model
    if not model.network.dense_outputs:
        return {}
    if truth is not None and model.task == "segmentation":
        masks = {image.record: read_class_mask(truth, image, class_index, model.task) for image in images}
        return {record: compute_mask_weights(mask, model.network.postprocessing) for record, mask in masks.items()}

    def compute_weights(image: DecodedImage, outputs: Outputs) -> np.ndarray:
        logits = outputs["dense_logits"][class_index]
        if model.task == "segmentation":
            return (logits > 0).astype(np.float32)
        box = outputs["boxes"][logits.argmax()]
        if truth is not None:
            objects = truth.read_objects(image)
            boxes = objects.input_boxes[(objects.classes == class_index) & ~objects.is_crowd]
            box = boxes[np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).argmax()] if len(boxes) else box
        return compute_anchor_weights(logits, outputs["boxes"], box)

    stream = model.stream_outputs(images, model.network.dense_outputs, operator.attrgetter("pixels"), quick_start=True)
    stream = context.track_items("matching objects", stream, model.classes.get_name(class_index), len(images))
    return {image.record: compute_weights(image, outputs) for image, outputs in stream}


def outline_prediction(context: RunContext, image: DecodedImage) -> DecodedImage:
    """Return `image` with a dense model's boxes or mask of its highest class outlined in white."""
    if not context.model.network.dense_outputs:
        return image
    ((_, outputs),) = context.model.stream_outputs([image.pixels], ["logits"], quick_start=True)
    (mask,) = predict_object_masks(context, int(outputs["logits"].argmax()), [image])
    return replace(image, pixels=draw_mask_outlines(image.pixels, mask, np.zeros_like(mask)))


def predict_object_masks(context: RunContext, class_index: int, images: Sequence[DecodedImage]) -> list[np.ndarray]:
    """Return where the model finds `class_index` in each of `images`, as boolean masks at the input size."""
    model, masks = context.model, []
    postprocessing, size = model.network.postprocessing, model.preprocessing.size
    pixels = (image.pixels for image in images)
    for _, outputs in model.stream_outputs(pixels, model.network.dense_outputs, quick_start=True):
        if model.task == "segmentation":
            masks.append(decode_class_mask(outputs["dense_logits"], postprocessing, size, class_index))
        else:
            detections = decode_detections(outputs["dense_logits"], outputs["boxes"], postprocessing)
            masks.append(rasterize_boxes(detections.boxes[detections.class_indices == class_index], size))
    return masks
