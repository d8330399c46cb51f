"""Validation that the model's predictions agree with the labels, before any analysis starts."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from operator import attrgetter

import numpy as np

from ...export.errors import InputError, ModelError
from ..context.pipeline_context import PipelineContext
from ..data.image_record import ImageRecord
from ..data.splits import interleave
from ..metrics.intervals import compute_wilson_interval
from ..plurals import format_count

_OVERALL_SAMPLE_SIZE = 64
_MAX_OVERALL_SAMPLE_SIZE = 256  # read only before a run is stopped
_OVERALL_BATCH_SIZE = 16  # sampling stops after the first batch that shows accuracy clearly above chance
_CHANCE_MARGIN = 0.1  # fraction of the interval between chance accuracy and 1
_MAX_CLASS_SAMPLE_SIZE = 32
_MIN_CLASS_SAMPLE_SIZE = 10
_MIN_Z_SCORE = 2.33  # one-sided, at 1%
_MIN_CORRECT_COUNT = 3
_COMMANDS_WITH_LOGITS = ("audit", "ace")  # they open the optimized session anyway
_MANY_CLASSES_THRESHOLD = 64  # above it, a few inaccurate classes are normal and each check must be cheap


def stream_logits(
    context: PipelineContext, images: Iterable[ImageRecord], quick_start: bool = False
) -> Iterator[tuple[ImageRecord, np.ndarray]]:
    """Yield each readable image with its logits, shape (class_count,)."""
    model, decoded = context.model, context.images.decode_images(images)
    for image, outputs in model.stream_outputs(decoded, ["logits"], attrgetter("pixels"), quick_start=quick_start):
        if not np.isfinite(outputs["logits"]).all():
            raise ModelError("The model's logits aren't finite numbers. Check its weights, `scale` and `std`.")
        yield image.record, outputs["logits"]


class AccuracyCheck:
    """A sequential test of overall and per-class accuracy that evaluates as few images as possible."""

    def __init__(self, context: PipelineContext, images_by_class: dict[int, list[ImageRecord]]) -> None:
        self._context, self._images_by_class = context, images_by_class
        self._pending_images: dict[int, Iterator[ImageRecord]] = {}
        self._confusion: dict[int, Counter[int]] = defaultdict(Counter)  # [true class][predicted class]

    def run(self, classes: Collection[int]) -> None:
        """Raise `InputError` if accuracy is near chance or the label of one of `classes` (empty: all) is swapped."""
        accuracy, image_count, is_near_chance = self._estimate_overall_accuracy()
        chance = 1 / len(self._context.model.classes)
        if not is_near_chance:
            self._check_classes([index for index in classes or self._images_by_class if index in self._images_by_class])
            return
        worst_class = min(self._confusion, key=lambda index: (self._get_prediction_rate(index, index), index))
        raise InputError(
            f"The model is correct on {accuracy:.0%} of {image_count} labeled images, where guessing gives "
            f"{chance:.1%}, so its concepts would mean nothing. {self._format_confusion(worst_class)} "
            "The likely causes are wrong preprocessing (`scale`, `mean`, `std`, `channels`, `size`, `resize`) or "
            "labels in the wrong order (`labels`). If this accuracy is expected, pass `check_accuracy=False`."
        )

    def _estimate_overall_accuracy(self) -> tuple[float, int, bool]:
        """Return the balanced accuracy, the number of images evaluated, and whether it is near chance."""
        rng = self._context.create_rng("accuracy")
        classes = rng.permutation(list(self._images_by_class))[:_OVERALL_SAMPLE_SIZE].tolist()
        per_class_count = _MAX_OVERALL_SAMPLE_SIZE // len(classes)
        sample = interleave(islice(self._get_pending_images(index), per_class_count) for index in classes)
        chance = 1 / len(self._context.model.classes)
        min_accuracy = chance + _CHANCE_MARGIN * (1 - chance)
        accuracy, image_count = 0.0, 0
        while self._evaluate_images(islice(sample, _OVERALL_BATCH_SIZE)):
            if self._confusion:
                # Averaged over classes, so that always predicting the majority class scores at chance.
                accuracy = float(np.mean([self._get_prediction_rate(i, i) for i in self._confusion]))
                image_count = sum(counts.total() for counts in self._confusion.values())
                lower_bound = compute_wilson_interval(round(accuracy * image_count), image_count)[0]
                if (lower_bound if image_count < _OVERALL_SAMPLE_SIZE else accuracy) > min_accuracy:
                    break
        if not image_count:
            raise self._context.images.make_unreadable_error()
        return accuracy, image_count, accuracy <= min_accuracy and not self._is_biased_but_informative()

    def _is_biased_but_informative(self) -> bool:
        """Return whether one class is mostly correct, and the predictions depend on the labels as they should."""
        counts = np.array([[row[index] for index in self._confusion] for row in self._confusion.values()])
        sizes = np.array([row.total() for row in self._confusion.values()])
        rates = counts.sum(axis=0) / sizes.sum()  # the recalls of a model that ignores the image
        excess, variance = (counts.diagonal() / sizes - rates).sum(), (rates * (1 - rates) / sizes).sum()
        return excess > _MIN_Z_SCORE * np.sqrt(variance) and any(
            compute_wilson_interval(correct_count, size)[0] > 0.5
            for correct_count, size in zip(counts.diagonal().tolist(), sizes.tolist(), strict=True)
        )

    def _check_classes(self, classes: list[int]) -> None:
        """Raise `InputError` if one of `classes` is in a cycle of classes that are each mostly taken for the next."""
        min_correct_count = 1 if len(classes) > _MANY_CLASSES_THRESHOLD else _MIN_CORRECT_COUNT
        for class_index in self._find_suspect_classes(classes, min_correct_count):
            cycle, next_class = [class_index], self._find_majority_error(class_index)
            while next_class is not None and next_class not in cycle:
                cycle.append(next_class)
                next_class = self._find_majority_error(next_class)
            if next_class == class_index:
                raise InputError(
                    f"{' '.join(map(self._format_confusion, cycle[:3]))} The likely cause is labels or directories "
                    "that are swapped: check the order in `labels`. If this is expected, pass `check_accuracy=False`."
                )

    def _find_majority_error(self, class_index: int) -> int | None:
        """Return the other class that most images of `class_index` are taken for, or None."""
        if class_index not in self._images_by_class or not self._find_suspect_classes(
            [class_index], _MIN_CORRECT_COUNT
        ):
            return None
        confused_class = self._get_confused_class(class_index)
        return confused_class if self._get_prediction_rate(class_index, confused_class) > 0.5 else None

    def _find_suspect_classes(self, classes: list[int], min_correct_count: int) -> list[int]:
        """Return the `classes` that have enough images to test and are not their own modal prediction.

        A class is also suspect if fewer than `min_correct_count` of its sampled images are correct.
        """

        def is_suspect(class_index: int) -> bool:
            counts = self._confusion.get(class_index, Counter())
            return counts[class_index] < max([min_correct_count, *counts.values()])

        def get_sample_size(class_index: int) -> int:
            return self._confusion.get(class_index, Counter()).total()

        def get_next_batch(class_index: int) -> Iterator[ImageRecord]:
            remaining_count = max(_MAX_CLASS_SAMPLE_SIZE - get_sample_size(class_index), 0)
            return islice(self._get_pending_images(class_index), min(min_correct_count, remaining_count))

        classes = [index for index in classes if len(self._images_by_class[index]) >= _MIN_CLASS_SAMPLE_SIZE]
        while self._evaluate_images(image for index in classes if is_suspect(index) for image in get_next_batch(index)):
            pass
        return [index for index in classes if get_sample_size(index) >= _MIN_CLASS_SAMPLE_SIZE and is_suspect(index)]

    def _get_pending_images(self, class_index: int) -> Iterator[ImageRecord]:
        """Return the shared iterator over the class's shuffled images that have not been evaluated yet."""
        if class_index not in self._pending_images:
            images, class_count = self._images_by_class[class_index], len(self._images_by_class)
            sample = self._context.images.sample_unique_images(images, _MAX_CLASS_SAMPLE_SIZE, class_count)
            self._pending_images[class_index] = iter(sample)
        return self._pending_images[class_index]

    def _evaluate_images(self, images: Iterable[ImageRecord]) -> bool:
        """Add the predictions for `images` to the confusion matrix; return False if `images` is empty."""
        batch, context = list(images), self._context
        outputs = stream_logits(context, batch, quick_start=context.command not in _COMMANDS_WITH_LOGITS)
        for image, logits in context.track_items("checking accuracy", outputs, total=len(batch)) if batch else ():
            assert image.class_index is not None
            other_logits = np.where(np.isin(np.arange(len(logits)), list(image.class_indices)), -np.inf, logits)
            is_correct = context.model.get_target(image.class_index).is_correct(logits)
            self._confusion[image.class_index][image.class_index if is_correct else int(other_logits.argmax())] += 1
        return bool(batch)

    def _get_prediction_rate(self, true_class: int, predicted_class: int) -> float:
        return self._confusion[true_class][predicted_class] / self._confusion[true_class].total()

    def _get_confused_class(self, class_index: int) -> int:
        """Return the most frequent incorrect prediction for `class_index`, or itself if there is none."""
        counts = self._confusion[class_index]
        return max(sorted(counts), key=lambda predicted: (predicted != class_index, counts[predicted]))

    def _format_confusion(self, class_index: int) -> str:
        counts, confused_class = self._confusion[class_index], self._get_confused_class(class_index)
        get_name = self._context.model.classes.get_name
        return (
            f"Of {format_count(counts.total(), 'image')} labeled {get_name(class_index)!r}, the model is correct on "
            f"{counts[class_index]}, and classifies {counts[confused_class]} as {get_name(confused_class)!r}."
        )
