"""The public `Model` class: an image model on a device."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack, cast

import numpy as np

from ...export import Layer, ModelOptions, Task, load_network
from ...export.errors import InputError, ModelError
from ...export.files import get_default_cache_dir
from ..data.datasets import Dataset, is_dataset, is_tensor
from ..data.decoding import DecodedImage, WindowValidator, decode_image
from ..data.image_record import ImageLike, ImageRecord, is_single_image
from ..data.image_sources import list_images
from ..data.windows import ValueRange, Window, parse_window
from ..targets import Target
from .batching import SHORT_CALL_THRESHOLD, Batch, Outputs
from .dense_outputs import DEFAULT_MAX_DETECTIONS, DEFAULT_MIN_SCORE, Detections, decode_detections, decode_mask
from .device import resolve_device
from .device_array import DeviceArray
from .quantization import parse_precision
from .runner import Runner
from .saliency import compute_saliency
from .threads import map_parallel

ImageInputs = ImageLike | Iterable[ImageLike] | Dataset
ClassSelector = int | str | Sequence[int | str] | np.ndarray | None


class Model(Runner):
    """An image classifier, detector, segmenter or regressor with its hidden layers and gradients. Thread-safe.

    Parameters
    ----------
    source
        An ``.onnx`` file, ``timm:NAME``, ``torchvision:NAME``, ``hf:NAME`` or a torch module.
    device
        ``auto``, ``cpu``, ``cuda`` or ``cuda:N``. The `device` attribute holds the resolved device.
    precision
        ``auto``, ``fp32``, ``int8`` on a CPU or ``fp16`` on a GPU. On a CPU, int8 applies only to the
        examples of ACE and TCAV, and ``auto`` selects it if it is faster and agrees with fp32. On a GPU,
        ``auto`` and ``fp16`` run each graph in float16 if that agrees with the CPU, and otherwise in TF32 or
        float32.
    window
        The values of a 16-bit or DICOM image that map to black and white, or ``stretch`` for each image's
        minimum and maximum. Defaults to the window that the file declares.
    cache_dir
        The directory for cached exports of hub models. With None, nothing is written.
    target_type
        A subclass of `Target`, to explain another quantity than the log-odds of a class.
    **options
        Settings that `source` doesn't declare: `scale`, `mean`, `std`, `size`, `labels`, `task` and so on.
    """

    def __init__(
        self,
        source: Any,
        *,
        device: str = "auto",
        precision: str = "auto",
        window: ValueRange | str | None = None,
        cache_dir: str | os.PathLike[str] | Literal[True] | None = True,
        target_type: type[Target] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        self.window: Window = parse_window(window)
        resolved_device = resolve_device(device)
        self.precision = parse_precision(precision, resolved_device)
        is_reduced = resolved_device.is_cuda and self.precision != "fp32"
        resolved_device = replace(resolved_device, tf32=is_reduced, float16=is_reduced)
        cache_directory = get_default_cache_dir() if cache_dir is True else cache_dir
        network = load_network(source, cache_dir=None if cache_directory is None else Path(cache_directory), **options)
        super().__init__(network, resolved_device, target_type)

    def __repr__(self) -> str:
        return f"Model({self.network.source!r}, device='{self.device}')"

    @property
    def identity(self) -> dict[str, object]:
        """The values that determine predictions and class names, independent of file paths and device."""
        network = self.network
        return {
            "weights": network.sha256,
            "preprocessing": self.preprocessing,
            "labels": hashlib.sha256(ascii((network.labels, network.synsets)).encode()).hexdigest(),
            "head": network.head,
            "output": network.options.get("output") or "",
            "window": str(self.window),
            "target": self.target_type.__name__,
        }

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of `identity`, for cache keys."""
        return hashlib.sha256(ascii(self.identity).encode()).hexdigest()

    def predict(self, photos: ImageInputs) -> np.ndarray:
        """Return the logits of `photos`, shape (image_count, class_count).

        They are a regressor's outputs, a detector's largest log-odds of each class, and a segmenter's
        log-mean-exp of each class's log-odds over the pixels.
        """
        return self._collect_output(photos, "logits")

    def detect(
        self, photos: ImageInputs, *, min_score: float = DEFAULT_MIN_SCORE, max_count: int = DEFAULT_MAX_DETECTIONS
    ) -> list[Detections]:
        """Return up to `max_count` detections with at least `min_score` for each of `photos`, in its own pixels."""
        if not 0 <= min_score <= 1 or max_count < 1:
            raise InputError(f"`min_score` must be in 0..1 and `max_count` positive, not {min_score} and {max_count}.")
        return [
            decode_detections(
                outputs["dense_logits"], outputs["boxes"], self.network.postprocessing, min_score, max_count
            ).to_original(image.placement, image.size)
            for image, outputs in self._stream_dense_outputs(photos, "detection")
        ]

    def segment(self, photos: ImageInputs) -> list[np.ndarray]:
        """Return the class index of each pixel for each of `photos`, shape (height, width) at its own size.

        A multi-label segmenter's masks are boolean, shape (class_count, height, width).
        """
        size = self.preprocessing.size
        return [
            decode_mask(outputs["dense_logits"], self.network.postprocessing, size, image.placement, image.size)
            for image, outputs in self._stream_dense_outputs(photos, "segmentation")
        ]

    def activations(self, photos: ImageInputs, layer: str | None = None) -> np.ndarray:
        """Return the output of `layer` for each image in `photos`, in the tensor's own layout."""
        return self._collect_output(photos, f"activation:{self.network.resolve_layer(layer).name}")

    def gradients(self, photos: ImageInputs, layer: str | None = None, target: ClassSelector = None) -> np.ndarray:
        """Return the gradient of `target`'s logit with respect to `layer`, in the tensor's own layout.

        `target` is one class, or one per image, by name or index. It defaults to the predicted class.
        """
        layer_name = self.check_gradient(self.network.resolve_layer(layer)).layer
        return self._collect_output(photos, f"gradient:{layer_name}", target)

    def saliency(
        self,
        photos: ImageInputs,
        layer: str | None = None,
        target: ClassSelector = None,
        method: str | None = None,
        *,
        steps: int | None = None,
        seed: int = 0,
    ) -> np.ndarray:
        """Return the saliency of `target`'s logit at `layer`, in the tensor's own layout.

        `method` is as in `hint`. `steps` is the number of intervals of integrated gradients (32), or of
        SmoothGrad's noise samples (16).
        """
        resolved_layer = self.network.resolve_layer(layer)
        self.check_gradient(resolved_layer)
        pixels, targets = self._prepare_inputs(photos, target)
        maps = compute_saliency(self, pixels, [resolved_layer], targets, method, steps=steps, seed=seed)
        return _stack_rows((layer_maps[resolved_layer.name] for layer_maps in maps), len(targets))

    def resolve_layers(self, names: str | Iterable[str] | None = None) -> list[Layer]:
        """Return the layers in `names` in network order, or the default layer if `names` is empty."""
        requested_names = [names] if isinstance(names, str) else list(names or ()) or [None]
        selected = {layer.name: layer for layer in map(self.network.resolve_layer, requested_names)}
        order = {layer.name: index for index, layer in enumerate(self.network.layers)}
        return sorted(selected.values(), key=lambda layer: (order.get(layer.name, len(order)), layer.name))

    def decode_image(self, record: ImageRecord) -> DecodedImage:
        """Decode `record` with this model's preprocessing and window."""
        return decode_image(record, self.preprocessing, self.window)

    def _stream_dense_outputs(self, images: ImageInputs, task: Task) -> Iterator[tuple[DecodedImage, Outputs]]:
        """Yield each of `images`, decoded, with its dense outputs. The model's task must be `task`."""
        if self.task != task:
            raise ModelError(f"This needs a model for {task}, but the model's task is {self.task}.")
        records = _list_records(images)
        stream = self.stream_outputs(
            self._decode_images(records),
            self.network.dense_outputs,
            lambda image: image.pixels,
            quick_start=len(records) < SHORT_CALL_THRESHOLD,
        )
        for image, outputs in stream:
            if np.isnan(outputs["dense_logits"]).any():
                raise ModelError("The model's logits are not numbers. Check its weights, `scale` and `std`.")
            yield image, outputs

    def _decode_images(self, records: list[ImageRecord]) -> Iterator[DecodedImage]:
        return WindowValidator().validate_images(map_parallel(self.decode_image, records))

    def _collect_output(self, images: ImageInputs, output_name: str, target: ClassSelector = None) -> np.ndarray:
        """Return the output `output_name` as one array, with a row for each of `images`."""
        pixels, targets = self._prepare_inputs(images, target)
        is_short_call = len(targets) < SHORT_CALL_THRESHOLD
        batcher = self.get_batcher([output_name], quick_start=is_short_call, small_batch=is_short_call)
        lock = threading.Lock()
        collected: list[np.ndarray] = []

        def store_batch(batch: Batch[tuple[int, np.ndarray]]) -> Batch[tuple[int, np.ndarray]]:
            rows, start = batch.outputs[output_name], batch.items[0][0]
            with lock:
                collected[:] = collected or [np.empty((len(targets), *rows.shape[1:]), rows.dtype)]
            collected[0][start : start + len(rows)] = rows
            return Batch([], {}, {})

        collate_by_copy = batcher.create_collator(lambda item: item[1])

        def collate_items(items: list[tuple[int, np.ndarray]], length: int) -> np.ndarray | DeviceArray:
            if isinstance(pixels, np.ndarray) and length == len(items):
                return pixels[items[0][0] : items[0][0] + length]
            return collate_by_copy(items, length)

        for _ in batcher.run_batches(
            enumerate(pixels), collate_items, lambda item: targets[item[0]], postprocess=store_batch
        ):
            pass
        return collected[0]

    def _prepare_inputs(self, images: ImageInputs, target: Any) -> tuple[Iterable[np.ndarray], list[int]]:
        """Return each image's pixels and target index. A preprocessed batch is returned without a copy."""
        size = self.preprocessing.size
        fills_input = self.preprocessing.compute_image_box(size) == (0, 0, size[1], size[0])

        def is_preprocessed(source: object, shape: tuple[int, ...] = (*size, 3)) -> bool:
            return fills_input and isinstance(source, np.ndarray) and (source.dtype, source.shape) == (np.uint8, shape)

        if isinstance(images, np.ndarray) and images.size and is_preprocessed(images, (*images.shape[:1], *size, 3)):
            return images, self._resolve_targets(target, len(images))
        records = _list_records(images)
        targets = self._resolve_targets(target, len(records))
        if all(is_preprocessed(record.source) for record in records):
            return (cast(np.ndarray, record.source) for record in records), targets
        return (image.pixels for image in self._decode_images(records)), targets

    def _resolve_targets(self, target: Any, image_count: int) -> list[int]:
        """Return one class index per image, where -1 means the predicted class."""
        target = target.tolist() if is_tensor(target) else target
        if target is None:
            return [-1] * image_count
        if np.ndim(target) == 0:
            return [self.classes.resolve_index(target)] * image_count
        targets = [self.classes.resolve_index(class_key) for class_key in target]
        if len(targets) != image_count:
            raise InputError(f"There are {len(targets)} targets for {image_count} images.")
        return targets


def _list_records(images: ImageInputs) -> list[ImageRecord]:
    if is_dataset(images):
        records = list_images(images, None, lambda *_: None)
    else:
        sources: Any = [images] if is_single_image(images) or not isinstance(images, Iterable) else images
        records = [ImageRecord.from_source(source, index) for index, source in enumerate(sources)]
    if not records:
        raise InputError("No images were given.")
    return records


def _stack_rows(rows: Iterator[np.ndarray], row_count: int) -> np.ndarray:
    """Stack `rows` into a preallocated array, with half the peak memory of `np.stack`."""
    first_row = next(rows)
    stack = np.empty((row_count, *first_row.shape), first_row.dtype)
    stack[0] = first_row
    for index, row in enumerate(rows, start=1):
        stack[index] = row
    return stack
