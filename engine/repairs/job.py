"""One repair, from labeled images to new last layers and their scores."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, compress, product

import numpy as np

from ...export.errors import InputError
from ...export.last_layer import LayerParameters
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..data.image_record import ImageRecord
from ..features.whole_images import WholeImagePass
from ..runtime.model import Model
from .cross_validation import Selection, TrainingSet, select_layers
from .evaluation import AFTER, BEFORE, GroupPredictions, Observations
from .examples import ClassifierExamples, ExampleSet
from .labeled_images import LabeledImages
from .sampling import HELD_OUT, assign_folds, sample_images
from .shortcuts import Counterfactual, EditableShortcut, Shortcut
from .task_examples import TaskExamples

_VARIANT_COUNT = 3  # counterfactuals of one image, at most
_MAX_COUNTERFACTUALS_PER_CLASS = 336  # for each shortcut
_TEST_BATCH_SIZE = 256


class RepairJob:
    """The repair of `shortcuts`, which read feature maps from `image_pass`, with the images of `source`.

    The constructor rejects a model that can't be refitted. Call `read_images`, then `refit_layers`.
    """

    images: list[DecodedImage]
    selection: Selection
    training_counterfactuals: list[Counterfactual]
    validation_counterfactuals: list[Counterfactual]

    def __init__(
        self, context: PipelineContext, shortcuts: Sequence[Shortcut], image_pass: WholeImagePass, source: LabeledImages
    ) -> None:
        self._context, self.shortcuts, self._image_pass, self.source = context, list(shortcuts), image_pass, source
        self.repaired_classes = sorted({index for shortcut in shortcuts for index in shortcut.class_indices})
        self.examples: ExampleSet
        if context.model.task == "classification":
            old_layers = tuple(layer.parameters for layer in context.model.network.find_last_layers())
            self.examples = ClassifierExamples(context, old_layers, self.repaired_classes)
        else:
            truth = source.dataset.ground_truth
            self.examples = TaskExamples.from_records(context, self.repaired_classes, source.records, truth)

    @property
    def editable_shortcuts(self) -> list[EditableShortcut]:
        return [shortcut for shortcut in self.shortcuts if isinstance(shortcut, EditableShortcut)]

    @property
    def last_layers(self) -> tuple[LayerParameters, LayerParameters]:
        """The old layers and the new, indexed by BEFORE and AFTER."""
        return self.examples.old_layers, self.selection.layers

    @property
    def training_images(self) -> list[DecodedImage]:
        return list(compress(self.images, self._folds != HELD_OUT))

    @property
    def validation_images(self) -> list[DecodedImage]:
        return list(compress(self.images, self._folds == HELD_OUT))

    def read_images(self) -> None:
        """Sample the images, find the shortcuts in them, and divide them into folds."""
        records = self.source.assign_classes(self.repaired_classes, self.source)
        sampled, added = sample_images(self._context, records, self.shortcuts)
        self.images, self._is_sampled = sampled + added, np.arange(len(sampled) + len(added)) < len(sampled)
        sampled_records = [image.record for image in self.images]
        self._image_pass.reserve_images(sampled_records)
        for shortcut in self.shortcuts:
            shortcut.fit(self.images)
        for cause in dict.fromkeys([shortcut.cause for shortcut in self.shortcuts if shortcut.cause]):
            cause.fit(self.images)
            self.shortcuts.append(cause)
        self._image_pass.clear_cache()
        self._has_shortcut = np.array([[item.presence[image] for image in self.images] for item in self.shortcuts])
        self._folds = assign_folds(self._context, sampled_records, self._has_shortcut, self.repaired_classes)
        self.examples = self.examples.read_images(self.images, self._has_shortcut, self.source.dataset.ground_truth)
        self._class_indices = np.array([record.class_index for record in sampled_records])
        pairs = zip(self.shortcuts, self._has_shortcut, strict=True)
        conflicts = [shortcut.find_conflicts(self._class_indices, presence) for shortcut, presence in pairs]
        self.is_conflicting: np.ndarray = np.any(conflicts, axis=0)

    def refit_layers(self) -> None:
        """Make the counterfactuals, choose a method by cross-validation, and fit the new layers."""
        rows, images = np.flatnonzero(self._folds != HELD_OUT), self.training_images
        edits = self.training_counterfactuals = [
            edit for shortcut in self.editable_shortcuts for edit in self._plan_training_edits(shortcut)
        ]
        index_by_image = {image: index for index, image in enumerate(images)}
        image_indices = np.array([*range(len(images)), *(index_by_image[edit.image] for edit in edits)])
        refitter = self.examples.select_rows(rows).create_refitter(edits, image_indices)
        shortcut_indices = np.array([self.shortcuts.index(edit.shortcut) for edit in edits], int)
        training_set = TrainingSet(
            refitter, self._has_shortcut[:, rows], self.is_conflicting[rows], shortcut_indices, self._folds[rows]
        )
        min_penalty = max((shortcut.min_penalty for shortcut in self.editable_shortcuts), default=0)
        self.selection = select_layers(self._context, training_set, min_penalty)

    def create_repaired_model(self) -> Model:
        """Return the model with the new layers."""
        model = self._context.model
        return model.with_network(model.network.copy_with_last_layers(self.selection.layers))

    def evaluate_real_images(self) -> GroupPredictions:
        """Evaluate all unedited images: the held-out ones with the new layers, and the others by cross-validation."""
        scores = np.zeros((2, len(self.images)))
        scores[BEFORE] = self.examples.score_layers(self.examples.old_layers)
        for fold, layers in (self.selection.fold_layers | {HELD_OUT: self.selection.layers}).items():
            rows = np.flatnonzero(self._folds == fold)
            scores[AFTER, rows] = self.examples.select_rows(rows).score_layers(layers)
        records = [image.record for image in self.images]
        return self._group_unedited(records, self._has_shortcut, scores, self._is_sampled)

    def evaluate_edited_images(self, real: GroupPredictions) -> GroupPredictions | None:
        """Evaluate the held-out images of `real` and their counterfactuals. Return None if no shortcut is editable."""
        rows, images = np.flatnonzero(self._folds == HELD_OUT), self.validation_images
        scores, observations, self.validation_counterfactuals = real.scores[:, rows], [], []
        for shortcut in self.editable_shortcuts:
            partners = shortcut.sample_partners(images, images, self._context.create_rng("partners", "checked"))
            edits = [Counterfactual(shortcut, *pair, None) for pair in zip(images, partners, strict=True)]
            self.validation_counterfactuals += edits
            both = np.hstack([scores, self._score_both(self.examples.select_rows(rows).apply_edits(edits))])
            presence = np.array([shortcut.presence[image] for image in images])
            observations.append(
                Observations(shortcut, np.tile(np.arange(len(rows)), 2), np.r_[presence, ~presence], both)
            )
        class_indices, is_sampled = real.class_indices[rows], np.ones(len(rows), bool)
        predictions = GroupPredictions(class_indices, real.group_ids[rows], scores, is_sampled, observations)
        return predictions if observations else None

    def evaluate_test_images(self, test: LabeledImages) -> GroupPredictions:
        """Evaluate the old layers and the new on `test`, except on images in a training image's group."""
        context, unseen_records, records = self._context, [], test.assign_classes(self.repaired_classes, self.source)
        # Reading `records` can merge groups, so they are read only after the fit, and the groups are looked up again.
        records = context.images.sample_unique_images(records)
        training_records = context.images.identify_images([image.record for image in self.training_images])
        training_ids = {record.group_id for record in training_records}
        for record in records:
            if record.group_id not in training_ids:
                unseen_records.append(record)
            else:
                context.images.skipped[record.name] = "the repair was fitted on it or on its group, so it can't test it"
        test_records, presence_batches, score_batches = [], [], []
        for batch in batched(context.images.decode_images(unseen_records), _TEST_BATCH_SIZE, strict=False):
            test_records += [image.record for image in batch]
            self._image_pass.reserve_images(image.record for image in batch)
            presence_batches.append([shortcut.detect_presence(batch) for shortcut in self.shortcuts])
            self._image_pass.clear_cache()
            examples = self.examples.read_images(batch, np.array(presence_batches[-1]), test.dataset.ground_truth)
            score_batches.append(self._score_both(examples))
        if not test_records:
            raise InputError(f"There are no test images to use.{context.images.format_skipped_note()}")
        has_shortcut, scores = np.hstack(presence_batches), np.hstack(score_batches)
        return self._group_unedited(test_records, has_shortcut, scores, np.ones(len(test_records), bool))

    def _plan_training_edits(self, shortcut: EditableShortcut) -> list[Counterfactual]:
        """Return the counterfactuals of the training images. Partners come from the image's own fold if possible."""
        edits, counts = [], defaultdict[int | None, int](int)
        for variant, fold in product(range(_VARIANT_COUNT), np.unique(self._folds[self._folds != HELD_OUT]).tolist()):
            images = list(compress(self.images, self._folds == fold))
            partners = shortcut.sample_partners(images, images, self._context.create_rng("partners", fold, variant))
            edits += [Counterfactual(shortcut, *pair, variant) for pair in zip(images, partners, strict=True)]
        index_by_image = {image: index for index, image in enumerate(self.images)}
        selected = []
        for edit in sorted(edits, key=lambda edit: (edit.variant, index_by_image[edit.image])):
            counts[edit.image.record.class_index] += 1
            if counts[edit.image.record.class_index] <= _MAX_COUNTERFACTUALS_PER_CLASS:
                selected.append(edit)
        return selected

    def _score_both(self, examples: ExampleSet) -> np.ndarray:
        return np.array([examples.score_layers(layers) for layers in self.last_layers])

    def _group_unedited(
        self, records: Sequence[ImageRecord], has_shortcut: np.ndarray, scores: np.ndarray, is_sampled: np.ndarray
    ) -> GroupPredictions:
        rows = np.arange(len(records))
        return GroupPredictions(
            np.array([record.class_index for record in records]),
            np.array([record.group_id for record in records]),
            scores,
            is_sampled,
            [
                Observations(item, rows, presence, scores)
                for item, presence in zip(self.shortcuts, has_shortcut, strict=True)
            ],
        )
