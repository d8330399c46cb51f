"""Sentences on how well a model of any task does, and on where it fails."""

from ..results.evaluation import ClassPerformance, ErrorSlice, Performance
from ..results.result import StoredResult
from .findings import format_concept_name
from .shares import format_interval

# A class whose whole interval lies below this gets a warning. Half is already good for a detector or a segmenter.
_MAX_LOW_RECALL, _MAX_LOW_SCORE = 0.8, 0.5

# By kind of error: the sentence on a slice's rate, and the plural noun of its units.
_SLICE_PHRASES = {
    "errors": ("The model is wrong on {}", "images"),
    "misses": ("The model misses {}", "objects"),
    "false_detections": ("There is no such object at {}", "detections"),
    "poor_masks": ("The model's IoU is under 0.5 for {}", "true masks"),
}


def describe_performance(performance: Performance) -> str:
    """Return a sentence on the task's main metric, and one on the weakest class."""
    images = f"{performance.image_count:,} images"
    if performance.mean_absolute_error is not None:
        interval = " ({:.3g} to {:.3g})".format(*performance.score_interval) if performance.score_interval else ""
        text = f"On {images}, the mean absolute error is {performance.mean_absolute_error:.3g}{interval}."
        worst = max(performance.classes, key=lambda item: item.mean_absolute_error or 0)
        return text + f" It is largest for {worst.label}, at {worst.mean_absolute_error:.3g}." * (
            len(performance.classes) > 1
        )
    interval = format_interval(*(performance.score_interval or performance.accuracy_interval or (None, None)))
    if performance.task == "detection":
        score = f"{performance.mean_average_precision:.1%}{interval}"
        text = f"On {images}, the mean average precision at an IoU of 0.5 is {score}."
    elif performance.task == "segmentation":
        text = f"On {images}, the mean IoU is {performance.mean_iou:.1%}{interval}."
    else:
        predicate = "gets every label right" if performance.task == "multilabel" else "is right"
        text = f"The model {predicate} on {performance.accuracy:.1%} of {images}{interval}."
    classes = performance.full_classes
    weakest = min(classes, key=lambda item: sum(get_main_score(item)), default=None)
    if weakest is None or (score := get_main_score(weakest)[0]) == 1:
        return text
    subject = f"Its weakest class is {weakest.label}" if len(classes) > 1 else f"The class is {weakest.label}"
    return f"{text} {subject}, {'at' if weakest.score_interval else 'of which it finds'} {score:.0%}."


def get_main_score(item: ClassPerformance) -> tuple[float, float]:
    """Return the average precision, the IoU or else the recall of `item`, and the upper end of its interval."""
    score = next((value for value in (item.average_precision, item.iou, item.recall) if value is not None), 1)
    return score, 1 if item.recall is None else (item.score_interval or item.recall_interval or (0, 1))[1]


def describe_low_score(item: ClassPerformance, performance: Performance) -> str | None:
    """Return a sentence on `item` if its score is low enough for a warning."""
    score, upper_bound = get_main_score(item)
    if upper_bound >= (_MAX_LOW_SCORE if item.score_interval else _MAX_LOW_RECALL):
        return None
    if item.iou is not None:
        return f"The model's IoU is only {score:.0%} for {item.label}, over {item.image_count:,} images."
    if item.average_precision is not None:
        return (
            f"The model's average precision is only {score:.0%} for {item.label}. "
            f"It finds {item.recall:.0%} of the {item.object_count:,} objects."
        )
    text = f"The model finds only {score:.0%} of the {item.image_count:,} images of {item.label}"
    confusions = (pair for pair in performance.confusion.get(item.label, {}).items() if pair[0] != item.label)
    return next((f"{text}, and takes {count:,} of them for {name}." for name, count in confusions), f"{text}.")


def describe_slice(error_slice: ErrorSlice, result: StoredResult) -> str:
    """Return a sentence on `error_slice`, and one on the first concept that it lacks."""
    classes = result.ace.classes if result.ace else ()
    lacking = next((c for item in classes for c in item.concepts if c.name in error_slice.lacks), None)
    name = lacking and format_concept_name(lacking.name, lacking.words)
    description = f"that lack {name}" if lacking and error_slice.source == "concept" else error_slice.description
    text = _describe_error_rate(error_slice, description, result.performance.task if result.performance else "")
    contrasts = ("show", error_slice.words), ("lack", error_slice.other_words)
    if phrases := [f"{verb} “{words[0]}”" for verb, words in contrasts if words]:
        text += f" Unlike the others, they perhaps {' and '.join(phrases)}."
    if lacking is None:
        return text
    lead = f"{lacking.name} brings" if error_slice.source == "concept" else f"They lack {name}, which brings"
    return f"{text} {lead} {lacking.share:.0%} of the evidence for the class."


def _describe_error_rate(item: ErrorSlice, description: str, task: str) -> str:
    of_label = f" of {item.label}" if item.label else ""
    if item.mean_absolute_error is not None:
        return (
            f"The mean absolute error{of_label} is {item.mean_absolute_error:.3g} on the {item.image_count:,} images "
            f"{description}, against {item.other_mean_absolute_error:.3g} on the others."
        )
    if item.error_kind == "false_positives":
        return (
            f"Among images {description}, the model reports {item.label or 'a class'} in {item.error_rate:.0%} of the "
            f"{item.unit_count:,} cases where it is absent, against {item.other_error_rate:.0%} in the others."
        )
    template, noun = _SLICE_PHRASES[item.error_kind]
    noun = {"multilabel": "labels", "classification": "images"}.get(task, noun)
    describes_image = noun != "images" and (item.rule is not None or item.source == "column")
    units = f"the {item.unit_count:,} {noun}{of_label} {'in images ' * describes_image}{description}"
    return f"{template.format(f'{item.error_rate:.0%} of {units}')}, against {item.other_error_rate:.0%} of the others."
