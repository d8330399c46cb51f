"""Small marks on a minority of a class's images, found with the dictionary and tested by pasting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from ...export import Layer
from ..attribution.counterfactuals import paste_region
from ..attribution.logits import compute_logits
from ..concepts.examples import store_images
from ..context.pipeline_context import PipelineContext
from ..data.decoding import DecodedImage
from ..features.whole_images import WholeImagePass
from ..metrics.hypotheses import ALPHA
from ..results.evaluation import RareConcept, ThresholdRule
from ..visualization.thumbnails import add_thumbnail_row, outline_mask
from .patterns import PEAK_FRACTION, compute_mark_mask
from .survey import Survey

MIN_IMAGE_COUNT = 2  # that must show a mark
_MAX_CANDIDATE_COUNT = 3
_MIN_CONTRAST = 1.5  # of an entry's strongest peaks, over what the class and the other classes usually reach
_MIN_OVERLAP = 0.7  # the Jaccard index of the images of two entries that are parts of one mark
_MAX_AREA = 0.12
_MAX_OBJECT_COVERAGE = 0.25
_DONOR_COUNT = 6
_PASTE_COUNTS = 6, 12, 24  # a candidate stops at the first without an effect, and at the second without a flip
_MIN_EFFECT = 1.0  # in log-odds
_MIN_FLIP_RATE = 0.25
_MIN_RECALL_GAIN = 0.5


@dataclass(frozen=True)
class FoundMark:
    """`rows` index the survey's images that show the mark, the most typical first."""

    record: RareConcept
    class_index: int
    rows: np.ndarray


@dataclass(frozen=True)
class RareConceptFinder:
    """Finds the rare concepts of any class of `survey`. `image_pass` gives feature maps at `layer`."""

    context: PipelineContext
    survey: Survey
    image_pass: WholeImagePass
    layer: Layer
    normal_index: int | None = None
    """If given, marks of the other classes are pasted into this class's images only."""
    get_object_masks: Callable[[int, Sequence[DecodedImage]], Mapping[DecodedImage, np.ndarray]] = lambda *_: {}
    """Returns the ground truth of a class's images. A candidate that covers the object is no mark."""

    def find_concepts(self, class_index: int, class_name: str) -> list[FoundMark] | None:
        """Return the class's candidates that have an effect when pasted, or None if there are too few images."""
        survey, rng = self.survey, self.context.create_rng("rare concepts", class_index)
        in_class, peaks = survey.class_indices == class_index, np.hsplit(survey.concept_scores, 2)[1]
        class_rows, is_baseline = np.flatnonzero(in_class), self.context.model.get_target(class_index).is_baseline
        is_allowed = np.array([all(map(is_baseline, record.class_indices)) for record in survey.records])
        if self.normal_index not in (None, class_index):
            is_allowed &= survey.class_indices == self.normal_index
        baseline_rows = np.flatnonzero(is_allowed & (survey.predictions != class_index))
        if len(baseline_rows) < _PASTE_COUNTS[0] or len(class_rows) < 2 * MIN_IMAGE_COUNT:
            return None
        baselines, marks = [], []
        for entries, threshold in _list_candidates(peaks[class_rows], peaks[baseline_rows])[:_MAX_CANDIDATE_COUNT]:
            ranked = class_rows[np.argsort(-peaks[class_rows, entries[0]], kind="stable")]
            rows, other_rows = np.split(ranked, [np.count_nonzero(peaks[class_rows, entries[0]] >= threshold)])
            baselines = baselines or self._decode_rows(rng.permutation(baseline_rows)[: _PASTE_COUNTS[-1]])
            controls = self._decode_rows(rng.permutation(other_rows[len(other_rows) // 2 :])[:_DONOR_COUNT])
            if concept := self._test_entries(class_index, class_name, entries, threshold, rows, controls, baselines):
                concept.prevalence = len(rows) / len(class_rows)
                marks.append(FoundMark(concept, class_index, rows))
        marks.sort(key=lambda mark: -mark.record.effect)
        for number, mark in enumerate(marks, start=1):
            mark.record.name = f"{class_name}-rare-{number}"
        return marks

    def _test_entries(
        self,
        class_index: int,
        class_name: str,
        entries: list[int],
        threshold: float,
        rows: np.ndarray,
        controls: Sequence[DecodedImage],
        baselines: Sequence[DecodedImage],
    ) -> RareConcept | None:
        """Paste `entries` from the images at `rows`, and the same areas of `controls`, into `baselines`."""
        context, donors = self.context, self._decode_rows(self.survey.select_one_per_group(rows)[:_DONOR_COUNT])
        masks = [
            self._compute_mask(item.feature_maps[self.layer.name], entries)
            for item in self.image_pass.stream_features(donors)
        ]
        if (area := float(np.mean(masks))) > _MAX_AREA:
            return None
        objects = self.get_object_masks(class_index, donors)
        pairs = ((mask, objects.get(donor)) for donor, mask in zip(donors, masks, strict=True))
        coverages = [mask[is_object].mean() for mask, is_object in pairs if is_object is not None and is_object.any()]
        if coverages and np.mean(coverages) > _MAX_OBJECT_COVERAGE:
            return None

        def render_paste(index: int) -> np.ndarray:
            pair, is_control = divmod(index, 2)
            sources = controls if is_control else donors
            return paste_region(baselines[pair].pixels, sources[pair % len(sources)].pixels, masks[pair % len(masks)])

        target, stage = context.model.get_target(class_index), ("pasting rare concepts", class_name)
        # A mark that the model needs to recognize the class may be too weak to override another class's object.
        is_correct, in_class = ~self.survey.is_error, self.survey.class_indices == class_index
        in_class[rows] = False
        recall_gain = float(is_correct[rows].mean() - is_correct[in_class].mean())
        logits, effects, flip_rate = np.empty((0, len(context.model.classes))), np.empty(0), 0.0
        for count in sorted({min(count, len(baselines)) for count in _PASTE_COUNTS}):
            logits = np.concatenate(
                [logits, compute_logits(context, range(len(logits), 2 * count), render_paste, stage)]
            )
            effects = -np.diff(target.compute_score(logits).reshape(-1, 2)).ravel()
            with_mark, with_control = np.reshape([target.is_correct(row) for row in logits], (-1, 2)).T
            flip_rate = float(np.mean(with_mark & ~with_control))
            if count == _PASTE_COUNTS[0] and effects.mean() < _MIN_EFFECT:
                return None
            if count == _PASTE_COUNTS[1] and not flip_rate and recall_gain < _MIN_RECALL_GAIN:
                break
        margin = stdtrit(len(effects) - 1, 1 - ALPHA / 2) * effects.std(ddof=1) / np.sqrt(len(effects))
        changes_predictions = flip_rate >= _MIN_FLIP_RATE or recall_gain >= _MIN_RECALL_GAIN
        outlined = [outline_mask(donor.pixels, mask) for donor, mask in zip(donors, masks, strict=True)]
        key, thumbnails = f"rare/{class_index}/{entries[0]}", context.result.thumbnails
        context.result.arrays[f"{key}/masks"] = np.packbits(masks, axis=2)
        return RareConcept(
            name="",
            label=class_name,
            prevalence=0,
            area=area,
            effect=effects.mean(),
            effect_interval=(effects.mean() - margin, effects.mean() + margin),
            flip_rate=flip_rate,
            recall_gain=recall_gain,
            significant=bool(effects.mean() - margin > _MIN_EFFECT and changes_predictions),
            paths=[self.survey.records[row].name for row in rows],
            entries=entries,
            rule=ThresholdRule(column=len(self.survey.dictionary.entries) + entries[0], sign=1, threshold=threshold),
            picture=add_thumbnail_row(thumbnails, key, outlined),
            examples=store_images(thumbnails, donors),
            masks=f"{key}/masks",
            pasted_picture=add_thumbnail_row(
                thumbnails, f"{key}/pasted", map(render_paste, range(0, 2 * len(donors), 2))
            ),
        )

    def _compute_mask(self, feature_map: np.ndarray, entries: list[int]) -> np.ndarray:
        projections = self.survey.dictionary.project(feature_map)[entries]
        return compute_mark_mask(projections, self.layer, self.context.model.preprocessing.size)

    def _decode_rows(self, rows: np.ndarray) -> list[DecodedImage]:
        records = [self.survey.records[row] for row in rows]
        return self.context.images.decode_first_images(records, len(records), "", dict(self.image_pass.decoded_images))


def _list_candidates(class_peaks: np.ndarray, baseline_peaks: np.ndarray) -> list[tuple[list[int], float]]:
    """Return (entries, the first one's least peak in an image that shows it) for each mark, highest contrast first.

    Both arguments have shape (image_count, entry_count). Entries that peak in the same images are one mark.
    """
    strongest = np.sort(class_peaks, axis=0)[-MIN_IMAGE_COUNT:].mean(axis=0)
    usual = np.maximum(np.median(class_peaks, axis=0), np.quantile(baseline_peaks, 0.95, axis=0))
    contrasts = strongest / np.maximum(usual, 1e-6)
    thresholds = np.maximum(PEAK_FRACTION * strongest, (strongest + usual) / 2)
    shows_entry = class_peaks >= thresholds
    candidates: list[tuple[list[int], float]] = []
    for entry in np.argsort(-contrasts, kind="stable").tolist():
        if contrasts[entry] < _MIN_CONTRAST or (shows := shows_entry[:, entry]).sum() < MIN_IMAGE_COUNT:
            continue
        for entries, _ in candidates:
            shows_mark = shows_entry[:, entries[0]]
            if (shows & shows_mark).sum() >= _MIN_OVERLAP * (shows | shows_mark).sum():
                entries.append(entry)
                break
        else:
            candidates.append(([entry], float(thresholds[entry])))
    return candidates
